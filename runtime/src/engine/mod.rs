//! Generates replies, one at a time: resume from the cache, prefill the rest, then draft and verify.

mod reply;
mod request;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use eitri_ir::STEP;
use eitri_ir::step::{MAX_TREE_ROWS, Snapshot, Step};
use reply::Reply;
pub use request::*;

use crate::cache::{Cache, Lease, Restore};
use crate::device::{Capacity, Device, Program};
use crate::draft::{Drafter, Round, Strategy};
use crate::model::Model;

/// The results of an entry point.
pub(crate) const HIDDEN: usize = 0;
const LOGITS: usize = 1;
pub(crate) const TOP: usize = 2;

pub struct Engine {
    model: Arc<Model>,
    program: Program,
    drafter: Drafter,
    pub cache: Cache,
    keeps_prefixes: bool,
    step: Step,
    pub device: Device,
}

impl Engine {
    pub fn new(
        model: Arc<Model>,
        device: Device,
        capacity: Capacity,
        strategy: Strategy,
        keeps_prefixes: bool,
    ) -> Result<Self> {
        let (program, drafter) =
            (device.program(STEP, capacity)?, Drafter::new(&device, capacity, strategy)?);
        // The head needs a hidden vector to go on from, which only a snapshot keeps.
        let cache = Cache::new(capacity, program.has_slots() || drafter.mtp.is_some());
        Ok(Self { model, program, drafter, cache, keeps_prefixes, step: Step::default(), device })
    }

    pub fn generate(&mut self, request: &Request, listener: &mut dyn Listener) -> Result<Outcome> {
        let (Prompt { tokens, marks }, started) = (&request.prompt, Instant::now());
        self.model.check_prompt(tokens)?;
        let (mut lease, restore) = self.cache.begin(tokens, if self.keeps_prefixes { marks } else { &[] });
        let mut outcome =
            Outcome { prompt_tokens: tokens.len(), cached_tokens: lease.tokens.len(), ..Outcome::default() };

        let work = || {
            self.restore(&lease, restore, request)?;
            self.prefill(&mut lease, tokens, listener, &mut outcome)?;
            outcome.prefill = started.elapsed();
            if lease.tokens.len() == tokens.len() {
                self.decode(&mut lease, request, listener, &mut outcome)?;
            }
            outcome.decode = started.elapsed() - outcome.prefill;
            match &mut self.drafter.mtp {
                Some(mtp) if self.keeps_prefixes => {
                    Ok(mtp.catch_up(lease.sequence(), &lease.tokens)?.to_vec())
                }
                _ => anyhow::Ok(vec![]),
            }
        };
        match { work }() {
            Ok(hidden) if self.keeps_prefixes => self.cache.keep(lease, hidden),
            ended => {
                self.cache.discard(lease);
                ended?;
            }
        }
        Ok(outcome)
    }

    /// Forgets all that is cached. After a panic in `generate`, that makes the engine sound again.
    pub fn reset(&mut self) {
        self.cache = self.cache.emptied();
    }

    fn restore(
        &mut self,
        lease: &Lease,
        Restore { slot, hidden, page }: Restore,
        request: &Request,
    ) -> Result<()> {
        self.program.set_slot(lease.sequence().slot, slot)?;
        for program in
            [&mut self.program].into_iter().chain(self.drafter.mtp.as_mut().map(|mtp| &mut mtp.program))
        {
            page.map_or(Ok(()), |(from, to)| program.copy_page(from, to))?;
        }
        self.drafter.mtp.iter_mut().for_each(|mtp| mtp.resume(lease.tokens.len(), hidden.clone()));
        self.drafter.lookup.iter_mut().for_each(|lookup| lookup.add_prompt(&request.prompt.tokens));
        // The device chooses greedily, and sends whole logits only for sampling.
        let results = [(HIDDEN, self.drafter.mtp.is_some()), (LOGITS, request.needs_logits()), (TOP, true)];
        self.program.want(
            &results
                .into_iter()
                .filter_map(|(result, is_wanted)| is_wanted.then_some(result))
                .collect::<Vec<_>>(),
        );
        Ok(())
    }

    /// It stops early if the listener leaves. Snapshots are taken inside the steps.
    fn prefill(
        &mut self,
        lease: &mut Lease,
        prompt: &[u32],
        listener: &dyn Listener,
        outcome: &mut Outcome,
    ) -> Result<()> {
        while lease.tokens.len() < prompt.len() && !listener.has_left() {
            let start = lease.tokens.len();
            let end = prompt.len().min(start + self.program.max_rows());
            self.cache.reserve(lease, end);
            if let Some(mtp) = &mut self.drafter.mtp {
                mtp.catch_up(lease.sequence(), &lease.tokens)?;
            }
            let row_of = |len: usize| (start + 1..=end).contains(&len).then(|| len - start - 1);
            let snapshots = lease
                .snapshots
                .iter()
                .filter_map(|(len, kept)| Some(Snapshot { row: row_of(*len)? as u32, slot: kept.slot }));
            self.step.set_chain(start, &prompt[start..end], end == prompt.len());
            self.step.snapshots.extend(snapshots);
            self.program.step(lease.sequence(), &self.step, &[])?;

            lease.tokens.extend(&prompt[start..end]);
            for (len, kept) in &mut lease.snapshots {
                row_of(*len).into_iter().for_each(|row| kept.hidden = self.program.row(HIDDEN, row).into());
            }
            self.drafter
                .mtp
                .iter_mut()
                .for_each(|mtp| self.program.output(HIDDEN).for_each(|hidden| mtp.note(hidden)));
            outcome.prefill_steps += 1;
        }
        Ok(())
    }

    /// Within it the lease's last token has been drawn but not run. It is taken off at the end.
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
        self.drafter.lookup.iter_mut().for_each(|lookup| lookup.push(first));

        while reply.finish.is_none() && !listener.has_left() {
            let (len, room) = (lease.tokens.len(), model.context + 1 - lease.tokens.len());
            self.cache.reserve(lease, model.context.min(len + MAX_TREE_ROWS));
            let round =
                Round { sequence: lease.sequence(), tokens: &lease.tokens, room, wanted: reply.wanted };
            self.drafter.verify(&mut self.program, round, &mut self.step)?;
            self.accept(lease, &mut reply, listener)?;
            self.drafter.learn(&lease.tokens[len..]);
            outcome.decode_steps += 1;
            outcome.drafted_tokens += self.step.rows.len() - 1;
            outcome.accepted_tokens += lease.tokens.len() - len - 1;
        }
        (outcome.finish, outcome.reply_tokens) =
            (reply.finish.unwrap_or(Finish::Cancelled), lease.tokens.len() - outcome.prompt_tokens);
        lease.tokens.pop();
        Ok(())
    }

    /// Draws tokens as plain decoding would, down the tree for as long as it guessed them, and
    /// commits that path. Nothing after the reply's end is committed.
    fn accept(&mut self, lease: &mut Lease, reply: &mut Reply, listener: &mut dyn Listener) -> Result<()> {
        let mut row = 0;
        loop {
            self.drafter.mtp.iter_mut().for_each(|mtp| mtp.note(self.program.row(HIDDEN, row)));
            let token = reply.draw(&self.program, row, listener)?;
            lease.tokens.push(token);
            match self.step.rows.iter().position(|child| child.parent == Some(row) && child.token == token) {
                Some(child) if reply.finish.is_none() => row = child,
                _ if self.step.is_tree => return self.program.commit(row),
                _ => return Ok(()),
            }
        }
    }
}
