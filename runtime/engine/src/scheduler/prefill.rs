//! One tick of one request's prefill: a chunk of its prompt, or a part of what the disk has of it.

use anyhow::Result;
use eitri_device::Part;
use eitri_ir::step::{MAX_TREE_ROWS, Output, Snapshot};

use super::Scheduler;
use super::task::{Phase, Running};
use crate::engine::{Engine, State};
use crate::request::Listener;

impl<L: Listener> Scheduler<'_, L> {
    /// Returns the rows that it ran. Reading from the disk counts as a whole chunk.
    pub(super) fn prefill(&mut self, index: usize, most_rows: usize) -> usize {
        let one = &mut self.running[index];
        let (rows, result) = if one.load.is_some() {
            (most_rows, one.load_some(self.engine))
        } else {
            let rows = one.next_chunk(self.engine.program.max_rows(), most_rows);
            (rows, one.run_chunk(self.engine, rows))
        };
        if let Err(error) = result {
            one.task.failure = Some(error);
        }
        rows
    }
}

impl<L: Listener> Running<L> {
    fn load_some(&mut self, engine: &mut Engine) -> Result<()> {
        let Some(load) = self.load.take() else { return Ok(()) };
        let in_memory = self.state.lease.len;
        self.load = engine.load_some(load, &mut self.state, &self.task.reusable())?;
        self.resumed_at = self.state.lease.len;
        if !self.task.has_started {
            self.task.outcome.disk_tokens = self.state.lease.len - in_memory;
        }
        self.tell_of_start(engine);
        Ok(())
    }

    /// A GPU's prefill kernels give the same bits only if chunks start a whole number of tiles apart, and none is
    /// left to the kernels for few rows. So a smaller chunk is cut from the one that the request would run alone,
    /// and only where more than a tree's rows remain of that.
    pub(super) fn next_chunk(&self, lone_rows: usize, most_rows: usize) -> usize {
        let done = self.state.lease.len - self.resumed_at;
        let lone_chunk = self.lacking().min(lone_rows - done % lone_rows);
        if lone_chunk > most_rows + MAX_TREE_ROWS { most_rows } else { lone_chunk }
    }

    fn run_chunk(&mut self, engine: &mut Engine, rows: usize) -> Result<()> {
        let is_last = rows == self.lacking();
        let Self { task, state, .. } = self;
        // A request that was set aside in its reply has drawn its next token already.
        let draws = is_last && task.phase == Phase::Prefill;
        engine.choose_outputs(task.reply.needs_logits());
        engine.run_chain(state, &task.tokens, rows, draws)?;
        task.outcome.prefill_steps += 1;
        if draws {
            task.enter(Phase::Decode);
            task.draw(&engine.program, 0);
            engine.drafter.add_reply(&mut task.cursor, &task.tokens[state.lease.len..]);
        } else if task.phase == Phase::Prefill {
            task.listener.prefilled(state.lease.len);
        }
        Ok(())
    }
}

impl Engine {
    /// Runs a sequence's next `rows` tokens. The kernels take the snapshots that fall among them, so a snapshot
    /// costs no step of its own.
    pub(crate) fn run_chain(
        &mut self,
        state: &mut State,
        tokens: &[u32],
        rows: usize,
        wants_logits: bool,
    ) -> Result<()> {
        let start = state.lease.len;
        self.reserve(&mut state.lease, start + rows);
        self.catch_up(state, tokens)?;

        let images = state.take_image_rows(start..start + rows, self.program.width(Output::Hidden));
        let inputs: &[&[f32]] = if images.is_empty() { &[] } else { &[&images] };
        let State { lease, backlog, .. } = state;
        let row_that_ends = |len: usize| len.checked_sub(start + 1).filter(|&row| row < rows);
        let step = &mut self.steps[0];
        step.set_chain(start, &tokens[start..][..rows], wants_logits);
        for (len, snapshot) in &lease.snapshots {
            if let Some(row) = row_that_ends(*len) {
                step.snapshots.push(Snapshot { row: row as u32, slot: snapshot.slot });
            }
        }
        // The host needs the hidden vectors of the snapshots and of the last row. Those before stay on the device.
        let first_needed =
            step.snapshots.iter().map(|snapshot| snapshot.row as usize).min().unwrap_or(rows - 1);
        let mtp = self.drafter.mtp.as_mut().filter(|_| first_needed >= MAX_TREE_ROWS);
        let part = Part { sequence: lease.sequence(), step };
        if let Some(mtp) = mtp {
            self.program.run(&[part], inputs, Some(mtp.take_over(first_needed)))?;
            mtp.catch_up(part.sequence, &tokens[..=start + first_needed], backlog)?;
        } else {
            self.program.run(&[part], inputs, None)?;
        }
        lease.len += rows;

        for (len, snapshot) in &mut lease.snapshots {
            if let Some(row) = row_that_ends(*len) {
                snapshot.hidden = self.program.row(Output::Hidden, row).into();
            }
        }
        for row in self.program.output(Output::Hidden.index()) {
            backlog.hidden.extend_from_slice(row);
        }
        Ok(())
    }
}
