//! One decoding step for all replies: draft a tree for each, verify the forest, and commit what came true.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use eitri_device::{Part, Program};
use eitri_ir::step::{Output, Step};

use super::task::Running;
use super::{Forest, Scheduler};
use crate::draft::{Proposal, Round};
use crate::engine::Engine;
use crate::request::Listener;

impl<L: Listener> Scheduler<'_, L> {
    /// There is no forest if the device failed, or if the replies had to be set aside.
    pub(super) fn decode(&mut self) -> Option<Forest> {
        let count = loop {
            let count = self.choose_replies();
            if self.reserve_rounds(count) {
                break count;
            }
            self.set_youngest_aside();
        };
        if count == 0 {
            return None;
        }
        self.decoding_steps += 1;
        let (replies, sitting_out) = self.running.split_at_mut(count);
        let started = Instant::now();
        let result = self.engine.run_forest(replies);
        for one in sitting_out {
            one.task.owed = one.task.owed.saturating_sub(started.elapsed());
        }
        for one in replies {
            one.last_step = self.decoding_steps;
            if let Err(error) = &result {
                one.task.failure = Some(anyhow!("{error:#}"));
            }
        }
        result.ok()
    }

    /// Moves the replies for the next step to the front, and counts them. If the artifact's kernels cannot take
    /// them all, they take turns. A reply with a costly grammar sits out until the others have had as much time.
    fn choose_replies(&mut self) -> usize {
        let last_pass = self.turns.last_pass;
        let is_ready = |one: &Running<L>| one.is_decoding() && one.task.owed <= last_pass;
        if !self.running.iter().any(is_ready) {
            for one in &mut self.running {
                one.task.owed = Duration::ZERO;
            }
        }
        self.running.sort_by_key(|one| (!is_ready(one), one.last_step));
        let replies = self.running.iter().filter(|one| is_ready(one)).count();
        replies.min(self.engine.program.max_sequences())
    }

    /// Says whether each of the first `count` requests got the pages for a round.
    fn reserve_rounds(&mut self, count: usize) -> bool {
        for index in 0..count {
            let room = self.room_for(&self.running[index].task);
            let lease = &mut self.running[index].state.lease;
            if !self.engine.cache.can_reserve(lease, room) {
                return false;
            }
            self.engine.reserve(lease, room);
        }
        true
    }
}

impl Engine {
    fn run_forest<L: Listener>(&mut self, replies: &mut [Running<L>]) -> Result<Forest> {
        self.choose_outputs(replies.iter().any(|one| one.task.reply.needs_logits()));
        let context = self.model.context;
        let mut rounds: Vec<Round> = replies.iter_mut().map(|one| one.round(context)).collect();
        let drafting = self.verify(&mut rounds)?;

        let mut rows = 0;
        let mut accepted = Vec::with_capacity(replies.len());
        for (index, (one, tree)) in replies.iter_mut().zip(&self.steps).enumerate() {
            let len = one.task.tokens.len();
            accepted.push(one.accept(&self.program, tree, rows));
            self.drafter.learn(index, &mut one.task.cursor, &one.task.tokens[len..]);
            rows += tree.rows.len();
        }
        self.program.commit(&accepted)?;
        Ok(Forest { requests: replies.len(), rows, drafting })
    }

    /// Runs the model on the trees that the drafter proposes, and returns the time that proposing took.
    fn verify(&mut self, rounds: &mut [Round]) -> Result<Duration> {
        let clock = self.device.clock();
        let started = clock.now();
        let steps = &mut self.steps[..rounds.len()];
        let proposal = self.drafter.propose(rounds, steps)?;
        let drafting = clock.since(started);

        let parts: Vec<Part> =
            rounds.iter().zip(&*steps).map(|(round, step)| Part { sequence: round.sequence, step }).collect();
        match proposal {
            Proposal::InSteps => {
                self.program.run(&parts, &[], None)?;
                let rows = steps.iter().map(|step| step.rows.len()).sum();
                self.drafter.record_step(rows, clock.since(started) - drafting);
            }
            Proposal::OnDevice(links) => {
                self.program.run(&parts, &[], Some(links))?;
                for (row, &token) in
                    steps.iter_mut().flat_map(|step| &mut step.rows).zip(self.program.tokens())
                {
                    row.token = token;
                }
            }
        }
        Ok(drafting)
    }
}

impl<L: Listener> Running<L> {
    fn round(&mut self, context: usize) -> Round<'_> {
        Round {
            sequence: self.state.lease.sequence(),
            tokens: &self.task.tokens,
            room: context + 1 - self.task.tokens.len(),
            wanted: self.task.reply.wanted,
            stop_tokens: &self.task.reply.end_tokens,
            backlog: &mut self.state.backlog,
        }
    }

    /// Draws tokens as plain decoding would, down the tree for as long as it guessed them, and returns the last
    /// row of that path. Nothing after the reply's end is on it. The tree starts at `first_row` of its step.
    fn accept(&mut self, program: &Program, tree: &Step, first_row: usize) -> usize {
        let Self { task, state, .. } = self;
        task.outcome.decode_steps += 1;
        task.outcome.drafted_tokens += tree.rows.len() - 1;
        let mut row = 0;
        loop {
            state.lease.len += 1;
            state.backlog.hidden.extend(program.row(Output::Hidden, first_row + row));
            task.draw(program, first_row + row);
            let drawn = task.tokens.last();
            let guessed =
                tree.rows.iter().position(|child| child.parent == Some(row) && Some(&child.token) == drawn);
            match guessed {
                Some(child) if !task.is_over() => row = child,
                _ => return row,
            }
            task.outcome.accepted_tokens += 1;
        }
    }
}
