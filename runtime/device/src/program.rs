//! One entry point, loaded on any device. It checks each step before a kernel can see it.

use std::mem::offset_of;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Zeroable;
use eitri_ir::Extent;
use eitri_ir::artifact::{Entry, Launch, Plan, Port, StateLayout};
use eitri_ir::step::{Descriptor, Output, PAGE_TOKENS, Segment, Step};

use crate::backend::{Executor, Sizes};
use crate::relay::{Direction, KeptOutput, Links, RelayOffset, TokenLink, Transfer};

const SEGMENT_OFFSET: usize = size_of::<Descriptor>();
const PAGE_TABLE_OFFSET: usize = SEGMENT_OFFSET + size_of::<Segment>();

/// How much state a program can hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub pages: usize,
    pub slots: usize,
}

impl Capacity {
    /// The device's memory that an entry point's activations and states take.
    pub fn bytes(self, entry: &Entry) -> usize {
        let Sizes { descriptor, arena, states } = self.sizes(entry);
        states.into_iter().fold(descriptor + arena, usize::saturating_add)
    }

    pub(super) fn sizes(self, entry: &Entry) -> Sizes {
        let state_bytes = |layout: &StateLayout| match *layout {
            StateLayout::Paged { page_bytes } => page_bytes.saturating_mul(self.pages),
            StateLayout::Slotted { log_bytes, slot_bytes } => log_bytes + self.slots * slot_bytes,
        };
        Sizes {
            descriptor: PAGE_TABLE_OFFSET + self.pages * size_of::<u32>(),
            arena: entry.plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0),
            states: entry.states.iter().map(state_bytes).collect(),
        }
    }
}

/// Where one sequence's state lies.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub pages: &'a [u32],
    pub slot: usize,
}

pub struct Program {
    executor: Box<dyn Executor>,
    entry: Entry,
    capacity: Capacity,
    vocabulary: usize,
    /// Which results steps bring back to the host.
    wanted: Vec<bool>,
    last_plan: usize,
    /// Where the last step's results lie in the arena. Those not wanted are empty.
    results: Vec<Range<usize>>,
    /// The rows of the last step, if it was a tree that has not been committed.
    pending_rows: usize,
    /// An input on its way to the arena.
    staged: Vec<u8>,
    transfers: Vec<Transfer>,
}

impl Program {
    pub(super) fn new(
        executor: Box<dyn Executor>,
        entry: &Entry,
        capacity: Capacity,
        vocabulary: usize,
    ) -> Self {
        let results = entry.plans.first().map_or(0, |plan| plan.outputs.len());
        Self {
            executor,
            entry: entry.clone(),
            capacity,
            vocabulary,
            wanted: vec![true; results],
            last_plan: 0,
            results: vec![0..0; results],
            pending_rows: 0,
            staged: vec![],
            transfers: vec![],
        }
    }

    pub fn max_rows(&self) -> usize {
        self.entry.plans.last().map_or(0, |plan| plan.max_rows)
    }

    pub fn result_count(&self) -> usize {
        self.results.len()
    }

    /// Later steps bring back only these results. At first they bring all.
    pub fn want(&mut self, outputs: &[Output]) {
        self.wanted.fill(false);
        for output in outputs {
            self.wanted[output.index()] = true;
        }
    }

    /// Runs a step. Each of `inputs` is an activation parameter, row after row.
    pub fn step(&mut self, sequence: Sequence, step: &Step, inputs: &[&[f32]]) -> Result<()> {
        self.linked_step(sequence, step, inputs, None)
    }

    /// Runs a step that may take from a relay and leave results there.
    pub fn linked_step(
        &mut self,
        sequence: Sequence,
        step: &Step,
        inputs: &[&[f32]],
        links: Option<Links>,
    ) -> Result<()> {
        self.describe(sequence, step)?;
        let has_relayed_input = links.as_ref().is_some_and(|links| links.input.is_some());
        self.write_inputs(step, inputs, has_relayed_input)?;
        self.transfers.clear();
        if let Some(links) = &links {
            self.plan_transfers(step, links);
        }
        if links.as_ref().is_none_or(|links| links.kept.is_empty()) {
            self.locate_results(step);
        }
        self.executor.run(self.last_plan, &self.results, links.map(|links| links.relay), &self.transfers)?;
        self.pending_rows = if step.is_tree { step.rows.len() } else { 0 };
        Ok(())
    }

    fn write_inputs(&mut self, step: &Step, inputs: &[&[f32]], has_relayed_input: bool) -> Result<()> {
        let ports = &self.entry.plans[self.last_plan].inputs;
        let fits = |(port, input): (&Port, &&[f32])| input.len() == rows_of(port, step) * port.words;
        ensure!(
            ports.len() == inputs.len() + usize::from(has_relayed_input)
                && ports.iter().zip(inputs).all(fits),
            "the inputs do not fit the entry point"
        );
        for (port, input) in ports.iter().zip(inputs) {
            self.staged.clear();
            for values in input.chunks(port.words) {
                self.staged.extend(bytemuck::cast_slice::<f32, u8>(values));
                self.staged.resize(self.staged.len().next_multiple_of(port.row_bytes), 0);
            }
            self.executor.write_arena(port.offset, &self.staged)?;
        }
        Ok(())
    }

    fn plan_transfers(&mut self, step: &Step, links: &Links) {
        let plan = &self.entry.plans[self.last_plan];
        let last_row = |direction, port: &Port, RelayOffset(relay_offset)| Transfer {
            direction,
            relay_offset,
            own_offset: port.offset + (rows_of(port, step) - 1) * port.row_bytes,
            len: port.words * size_of::<f32>(),
        };
        for &TokenLink { row, offset: RelayOffset(relay_offset) } in links.tokens {
            let len = size_of::<u32>();
            let own_offset = offset_of!(Descriptor, tokens) + row * len;
            self.transfers.push(Transfer {
                direction: Direction::IntoDescriptor,
                relay_offset,
                own_offset,
                len,
            });
        }
        if let (Some(slot), Some(port)) = (links.input, plan.inputs.last()) {
            self.transfers.push(last_row(Direction::IntoArena, port, slot));
        }
        for &KeptOutput { output, offset } in links.kept {
            self.transfers.push(last_row(Direction::OutOfArena, &plan.outputs[output.index()], offset));
        }
    }

    fn locate_results(&mut self, step: &Step) {
        for (index, port) in self.entry.plans[self.last_plan].outputs.iter().enumerate() {
            if self.wanted[index] {
                self.results[index] = port.offset..port.offset + rows_of(port, step) * port.row_bytes;
            }
        }
    }

    /// Commits the path of the last step, a tree, that ends at row `accepted`.
    pub fn commit(&mut self, accepted: usize) -> Result<()> {
        ensure!(accepted < self.pending_rows, "row {accepted} is not in a tree that awaits its commit");
        self.pending_rows = 0;
        self.executor.commit(accepted as u32)
    }

    /// The rows of one of the last step's results.
    pub fn output(&self, index: usize) -> impl Iterator<Item = &[f32]> {
        let port = &self.plan().outputs[index];
        let rows = self.executor.result(index, self.results[index].clone()).chunks(port.row_bytes);
        rows.map(|row| &bytemuck::cast_slice(row)[..port.words])
    }

    /// One row of one of a model's outputs. It is empty if the output was not wanted.
    pub fn row(&self, output: Output, row: usize) -> &[f32] {
        self.output(output.index()).nth(row).unwrap_or(&[])
    }

    /// The 32-bit words in a row of one of a model's outputs.
    pub fn width(&self, output: Output) -> usize {
        self.plan().outputs[output.index()].words
    }

    /// The last step's tokens, with those that came from a relay.
    pub fn tokens(&mut self) -> &[u32] {
        let descriptor: &Descriptor = bytemuck::from_bytes(&self.executor.descriptor()[..SEGMENT_OFFSET]);
        &descriptor.tokens[..descriptor.row_count as usize]
    }

    /// The plan that the last step took.
    pub fn plan(&self) -> &Plan {
        &self.entry.plans[self.last_plan]
    }

    /// Whether there is state that, unlike a KV cache, cannot be cut back to an earlier position.
    pub fn has_slots(&self) -> bool {
        self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Slotted { .. }))
    }

    /// Fills a slot from another, or with the state of an empty sequence.
    pub fn set_slot(&mut self, slot: usize, source: Option<usize>) -> Result<()> {
        self.check_slot(slot.max(source.unwrap_or(0)))?;
        if source == Some(slot) {
            return Ok(());
        }
        for (state, layout) in self.entry.states.iter().enumerate() {
            let StateLayout::Slotted { log_bytes, slot_bytes } = *layout else { continue };
            let start = |slot: usize| log_bytes + slot * slot_bytes;
            self.executor.fill_state(state, start(slot)..start(slot + 1), source.map(start))?;
        }
        Ok(())
    }

    pub fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        ensure!((from.max(to) as usize) < self.capacity.pages, "there is no page {}", from.max(to));
        for (state, layout) in self.entry.states.iter().enumerate() {
            let StateLayout::Paged { page_bytes } = *layout else { continue };
            let start = |page: u32| page as usize * page_bytes;
            self.executor.fill_state(state, start(to)..start(to) + page_bytes, Some(start(from)))?;
        }
        Ok(())
    }

    /// The mean time of one of the launches of a step's plan or, after a tree, of `commit`. It
    /// leaves the sequence's state meaningless.
    pub(crate) fn time(&mut self, sequence: Sequence, step: &Step, launch: &Launch) -> Result<Duration> {
        const BUDGET: Duration = Duration::from_millis(100);
        const MAX_REPEATS: u128 = 2000;
        self.describe(sequence, step)?;
        let once = self.executor.time(launch, 1)?;
        match (BUDGET.as_nanos() / once.as_nanos().max(1)).min(MAX_REPEATS) as u32 {
            ..=1 => Ok(once),
            repeats => Ok(self.executor.time(launch, repeats)? / repeats),
        }
    }

    /// Runs a step launch by launch, and gives each one's time. On a GPU that includes a wait for it.
    pub fn time_launches(&mut self, sequence: Sequence, step: &Step) -> Result<Vec<Duration>> {
        self.describe(sequence, step)?;
        self.entry.plans[self.last_plan].launches.iter().map(|launch| self.executor.time(launch, 1)).collect()
    }

    fn check_slot(&self, slot: usize) -> Result<()> {
        ensure!(slot < self.capacity.slots, "there is no state slot {slot}");
        Ok(())
    }

    /// Chooses the plan and writes the descriptor, after checking that the step stays within the states.
    fn describe(&mut self, sequence: Sequence, step: &Step) -> Result<()> {
        self.pending_rows = 0;
        self.results.fill(0..0);
        step.check().map_err(|reason| anyhow!("the step is not valid: {reason}"))?;
        ensure!(
            step.rows.iter().all(|row| (row.token as usize) < self.vocabulary),
            "a token is outside the vocabulary"
        );
        let plan = self.entry.plans.iter().position(|plan| step.rows.len() <= plan.max_rows);
        self.last_plan = plan.context("the artifact has no plan for this many rows")?;

        let next_kv_index = self.entry.first_kv_index + step.committed;
        let is_paged = self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Paged { .. }));
        let needed = if is_paged { (next_kv_index + step.rows.len()).div_ceil(PAGE_TOKENS) } else { 0 };
        let pool = self.capacity.pages;
        let are_in_pool = |pages: &&[u32]| needed <= pool && pages.iter().all(|&page| (page as usize) < pool);
        let pages = sequence.pages.get(..needed).filter(are_in_pool);
        let pages = pages.with_context(|| format!("the step needs {needed} pages from a pool of {pool}"))?;
        self.check_slot(sequence.slot)?;
        for slot in step.snapshots.iter().map(|snapshot| snapshot.slot as usize) {
            self.check_slot(slot)?;
            ensure!(slot != sequence.slot, "a snapshot cannot go to the sequence's own slot");
        }

        let (front, table) = self.executor.descriptor().split_at_mut(PAGE_TABLE_OFFSET);
        let (descriptor, segment) = front.split_at_mut(SEGMENT_OFFSET);
        let descriptor: &mut Descriptor = bytemuck::from_bytes_mut(descriptor);
        descriptor.set_rows(step);
        descriptor.accepted = descriptor.row_count - 1;
        descriptor.segment_count = 1;
        descriptor.segments = SEGMENT_OFFSET as u64;
        let segment: &mut Segment = bytemuck::from_bytes_mut(segment);
        *segment = Segment {
            row_count: descriptor.row_count,
            is_tree: step.is_tree.into(),
            state_slot: sequence.slot as u32,
            first_kv_index: self.entry.first_kv_index as u32,
            next_kv_index: next_kv_index as u32,
            page_table: PAGE_TABLE_OFFSET as u64,
            snapshot_count: step.snapshots.len() as u32,
            ..Segment::zeroed()
        };
        segment.snapshots[..step.snapshots.len()].copy_from_slice(&step.snapshots);
        bytemuck::cast_slice_mut(table)[..needed].copy_from_slice(pages);
        Ok(())
    }
}

fn rows_of(port: &Port, step: &Step) -> usize {
    match port.extent {
        Extent::Rows => step.rows.len(),
        Extent::Picked => step.picked().count(),
    }
}
