//! Generates replies, one at a time: resume from the cache, prefill the rest, then draft and verify.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use eitri_chat::Prompt;
use eitri_device::{Capacity, Device, Part, Program};
use eitri_ir::STEP;
use eitri_ir::step::{MAX_TREE_ROWS, Output, Snapshot, Step};

use crate::cache::{Cache, Lease, Restore};
use crate::draft::{Drafter, Proposal, Round, Strategy};
use crate::model::Model;
use crate::reply::Reply;
use crate::request::{Finish, Listener, Outcome, Request};

pub struct Engine {
    model: Arc<Model>,
    program: Program,
    drafter: Drafter,
    pub cache: Cache,
    keeps_prefixes: bool,
    /// The step that runs or last ran. Its storage is used again.
    step: Step,
    pub device: Device,
}

impl Engine {
    pub(crate) fn new(
        model: Arc<Model>,
        device: Device,
        capacity: Capacity,
        strategy: Strategy,
        keeps_prefixes: bool,
    ) -> Result<Self> {
        let program = device.program(STEP, capacity)?;
        let drafter = Drafter::new(&device, capacity, strategy)?;
        // The MTP layer needs a hidden vector to go on from, which only a snapshot keeps.
        let cache = Cache::new(capacity, program.has_slots() || drafter.mtp.is_some());
        Ok(Self { model, program, drafter, cache, keeps_prefixes, step: Step::default(), device })
    }

    pub fn generate(&mut self, request: &Request, listener: &mut dyn Listener) -> Result<Outcome> {
        let started = Instant::now();
        let Prompt { tokens, marks } = &request.prompt;
        self.model.check_prompt(tokens)?;
        let (mut lease, restore) = self.cache.begin(tokens, if self.keeps_prefixes { marks } else { &[] });
        listener.started(lease.tokens.len());

        let result = self.run(&mut lease, restore, request, listener, started);
        if result.is_ok() && self.keeps_prefixes {
            self.keep(lease)?;
        } else {
            self.cache.discard(lease);
        }
        result
    }

    /// Forgets all that is cached. After a panic in `generate`, that makes the engine sound again.
    pub fn reset(&mut self) {
        self.cache = self.cache.emptied();
    }

    fn run(
        &mut self,
        lease: &mut Lease,
        restore: Restore,
        request: &Request,
        listener: &mut dyn Listener,
        started: Instant,
    ) -> Result<Outcome> {
        let prompt = &request.prompt.tokens;
        let mut outcome =
            Outcome { prompt_tokens: prompt.len(), cached_tokens: lease.tokens.len(), ..Outcome::default() };
        self.restore(lease, restore)?;
        if let Some(lookup) = &mut self.drafter.lookup {
            lookup.add_prompt(prompt);
        }
        self.choose_outputs(request);
        self.prefill(lease, prompt, listener, &mut outcome)?;
        outcome.prefill = started.elapsed();
        if lease.tokens.len() == prompt.len() {
            self.decode(lease, request, listener, &mut outcome)?;
        }
        outcome.decode = started.elapsed() - outcome.prefill;
        Ok(outcome)
    }

    /// Gives the lease to the cache, once the MTP layer has a row for each of its tokens.
    fn keep(&mut self, lease: Lease) -> Result<()> {
        let hidden = match &mut self.drafter.mtp {
            Some(mtp) => mtp.catch_up(lease.sequence(), &lease.tokens).map(<[f32]>::to_vec),
            None => Ok(vec![]),
        };
        match hidden {
            Ok(hidden) => {
                self.cache.keep(lease, hidden);
                Ok(())
            }
            Err(error) => {
                self.cache.discard(lease);
                Err(error)
            }
        }
    }

    fn restore(&mut self, lease: &Lease, Restore { slot, hidden, page_copy }: Restore) -> Result<()> {
        self.program.set_slot(lease.sequence().slot, slot)?;
        if let Some(copy) = page_copy {
            self.program.copy_page(copy.from, copy.to)?;
        }
        if let Some(mtp) = &mut self.drafter.mtp {
            if let Some(copy) = page_copy {
                mtp.program.copy_page(copy.from, copy.to)?;
            }
            mtp.resume(lease.tokens.len(), hidden);
        }
        Ok(())
    }

    /// The device ranks the best tokens itself, and sends whole logits only if the request needs them.
    fn choose_outputs(&mut self, request: &Request) {
        let mut outputs = vec![Output::Top];
        if self.drafter.mtp.is_some() {
            outputs.push(Output::Hidden);
        }
        if request.needs_logits() {
            outputs.push(Output::Logits);
        }
        self.program.want(&outputs);
    }

    /// Runs the part of the prompt that the lease lacks. It stops early if the listener leaves.
    fn prefill(
        &mut self,
        lease: &mut Lease,
        prompt: &[u32],
        listener: &mut dyn Listener,
        outcome: &mut Outcome,
    ) -> Result<()> {
        while lease.tokens.len() < prompt.len() && !listener.has_left() {
            let start = lease.tokens.len();
            let end = prompt.len().min(start + self.program.max_rows());
            self.prefill_chunk(lease, &prompt[start..end], end == prompt.len())?;
            outcome.prefill_steps += 1;
            if end < prompt.len() {
                listener.prefilled(end);
            }
        }
        Ok(())
    }

    /// The kernels take the snapshots that fall within the chunk, so a snapshot costs no step of its own.
    fn prefill_chunk(&mut self, lease: &mut Lease, chunk: &[u32], is_last: bool) -> Result<()> {
        let start = lease.tokens.len();
        self.cache.reserve(lease, start + chunk.len());
        if let Some(mtp) = &mut self.drafter.mtp {
            mtp.catch_up(lease.sequence(), &lease.tokens)?;
        }

        let row_that_ends = |len: usize| len.checked_sub(start + 1).filter(|&row| row < chunk.len());
        self.step.set_chain(start, chunk, is_last);
        for (len, snapshot) in &lease.snapshots {
            if let Some(row) = row_that_ends(*len) {
                self.step.snapshots.push(Snapshot { row: row as u32, slot: snapshot.slot });
            }
        }
        self.program.step(lease.sequence(), &self.step, &[])?;
        lease.tokens.extend(chunk);

        for (len, snapshot) in &mut lease.snapshots {
            if let Some(row) = row_that_ends(*len) {
                snapshot.hidden = self.program.row(Output::Hidden, row).into();
            }
        }
        if let Some(mtp) = &mut self.drafter.mtp {
            for hidden in self.program.output(Output::Hidden.index()) {
                mtp.note(hidden);
            }
        }
        Ok(())
    }

    /// While it runs, the lease's last token has been drawn but not run. That token is taken off at the end.
    fn decode(
        &mut self,
        lease: &mut Lease,
        request: &Request,
        listener: &mut dyn Listener,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let model = self.model.clone();
        let mut reply = Reply::new(&model, request)?;
        let first = reply.draw(&self.program, 0, listener)?;
        lease.tokens.push(first);
        if let Some(lookup) = &mut self.drafter.lookup {
            lookup.push(first);
        }

        while reply.finish.is_none() && !listener.has_left() {
            let len = lease.tokens.len();
            self.cache.reserve(lease, model.context.min(len + MAX_TREE_ROWS));
            let room = model.context + 1 - len;
            self.verify(Round {
                sequence: lease.sequence(),
                tokens: &lease.tokens,
                room,
                wanted: reply.wanted,
            })?;
            self.accept(lease, &mut reply, listener)?;
            self.drafter.learn(&lease.tokens[len..]);
            outcome.decode_steps += 1;
            outcome.drafted_tokens += self.step.rows.len() - 1;
            outcome.accepted_tokens += lease.tokens.len() - len - 1;
        }
        outcome.finish = reply.finish.unwrap_or(Finish::Cancelled);
        outcome.reply_tokens = lease.tokens.len() - outcome.prompt_tokens;
        outcome.reasoning_tokens = reply.reasoning_tokens;
        lease.tokens.pop();
        Ok(())
    }

    /// Runs the model on the tree that the drafter proposes.
    fn verify(&mut self, round: Round) -> Result<()> {
        match self.drafter.propose(round, &mut self.step)? {
            Proposal::InStep => {
                let started = Instant::now();
                self.program.step(round.sequence, &self.step, &[])?;
                self.drafter.record_step(self.step.rows.len(), started.elapsed());
            }
            Proposal::OnDevice(links) => {
                self.program.run(&[Part { sequence: round.sequence, step: &self.step }], &[], Some(links))?;
                for (row, &token) in self.step.rows.iter_mut().zip(self.program.tokens()) {
                    row.token = token;
                }
            }
        }
        Ok(())
    }

    /// Draws tokens as plain decoding would, down the tree for as long as it guessed them, and
    /// commits that path. Nothing after the reply's end is committed.
    fn accept(&mut self, lease: &mut Lease, reply: &mut Reply, listener: &mut dyn Listener) -> Result<()> {
        let mut row = 0;
        loop {
            if let Some(mtp) = &mut self.drafter.mtp {
                mtp.note(self.program.row(Output::Hidden, row));
            }
            let token = reply.draw(&self.program, row, listener)?;
            lease.tokens.push(token);
            let guessed =
                self.step.rows.iter().position(|child| child.parent == Some(row) && child.token == token);
            match guessed {
                Some(child) if reply.finish.is_none() => row = child,
                _ => break,
            }
        }
        self.program.commit(&[row])
    }
}
