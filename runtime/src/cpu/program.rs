//! One entry point, loaded: its states, its arena and its launches with every address resolved.

use std::ops::Range;
use std::sync::{Arc, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use eitri_ir::Extent;
use eitri_ir::artifact::{Arg, Entry, Launch, Port, StateLayout};
use eitri_ir::step::{Descriptor, PAGE_TOKENS, Segment, Step};

use super::Device;
use super::native::{Address, Memory};

const SEGMENT_OFFSET: usize = size_of::<Descriptor>();
const PAGE_TABLE_OFFSET: usize = SEGMENT_OFFSET + size_of::<Segment>();

/// How much state a program can hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub pages: usize,
    pub slots: usize,
}

/// Where one sequence's state lies.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub pages: &'a [u32],
    pub slot: usize,
}

struct Bound {
    kernel: usize,
    args: Vec<Address>,
}

pub struct Program {
    device: Arc<Device>,
    entry: Entry,
    capacity: Capacity,
    descriptor: Memory,
    arena: Memory,
    states: Vec<Memory>,
    plans: Vec<Vec<Bound>>,
    commit: Vec<Bound>,
    last_plan: usize,
    /// The rows of the last step, if it was a tree that has not been committed.
    pending_rows: usize,
}

impl Program {
    pub fn load(device: &Arc<Device>, name: &str, capacity: Capacity) -> Result<Self> {
        let entry = device.artifact.manifest.entries.iter().find(|entry| entry.name == name);
        let entry = entry.with_context(|| format!("the artifact has no entry point `{name}`"))?.clone();
        let allocate = |bytes: usize| {
            Memory::zeroed(bytes).with_context(|| format!("cannot reserve {bytes} bytes; lower --context"))
        };
        let state_bytes = |layout: &StateLayout| match *layout {
            StateLayout::Paged { page_bytes } => page_bytes.saturating_mul(capacity.pages),
            StateLayout::Slotted { log_bytes, slot_bytes } => log_bytes + capacity.slots * slot_bytes,
        };
        let states: Vec<Memory> =
            entry.states.iter().map(state_bytes).map(allocate).collect::<Result<_>>()?;
        let descriptor = allocate(PAGE_TABLE_OFFSET + capacity.pages * size_of::<u32>())?;
        let arena = allocate(entry.plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0))?;

        let address = |arg: &Arg| match *arg {
            Arg::Descriptor => descriptor.address(0),
            Arg::Weights(span) => Address::of(device.artifact.bytes(span).as_ptr()),
            Arg::Arena(offset) => arena.address(offset),
            Arg::State(index) => states[index].address(0),
        };
        let bind = |launches: &[Launch]| -> Vec<Bound> {
            launches
                .iter()
                .map(|launch| Bound {
                    kernel: launch.kernel,
                    args: launch.args.iter().map(address).collect(),
                })
                .collect()
        };
        let (plans, commit) =
            (entry.plans.iter().map(|plan| bind(&plan.launches)).collect(), bind(&entry.commit));
        let device = device.clone();
        Ok(Self {
            device,
            entry,
            capacity,
            descriptor,
            arena,
            states,
            plans,
            commit,
            last_plan: 0,
            pending_rows: 0,
        })
    }

    /// Runs a step. Each of `inputs` is an activation parameter, row after row.
    pub fn step(&mut self, sequence: Sequence, step: &Step, inputs: &[&[f32]]) -> Result<()> {
        step.check().map_err(|reason| anyhow!("the step is not valid: {reason}"))?;
        let vocabulary = self.device.artifact.manifest.model.vocabulary;
        ensure!(
            step.rows.iter().all(|row| (row.token as usize) < vocabulary),
            "a token is outside the vocabulary"
        );
        let plan = self.entry.plans.iter().position(|plan| step.rows.len() <= plan.max_rows);
        self.last_plan = plan.context("the artifact has no plan for this many rows")?;
        self.pending_rows = 0;
        self.describe(sequence, step)?;

        let ports = &self.entry.plans[self.last_plan].inputs;
        let fits = |(port, input): (&Port, &&[f32])| input.len() == self.count(port.extent) * port.words;
        ensure!(
            ports.len() == inputs.len() && ports.iter().zip(inputs).all(fits),
            "the inputs do not fit the entry point"
        );
        for (port, input) in ports.iter().zip(inputs) {
            for (row, values) in input.chunks(port.words).enumerate() {
                self.arena.bytes_mut()[row_range(port, row)].copy_from_slice(bytemuck::cast_slice(values));
            }
        }
        self.launch(&self.plans[self.last_plan]);
        self.pending_rows = if step.is_tree { step.rows.len() } else { 0 };
        Ok(())
    }

    /// Commits the path of the last step, a tree, that ends at row `accepted`.
    pub fn commit(&mut self, accepted: usize) -> Result<()> {
        ensure!(accepted < self.pending_rows, "row {accepted} is not in a tree that awaits its commit");
        let descriptor: &mut Descriptor =
            bytemuck::from_bytes_mut(&mut self.descriptor.bytes_mut()[..SEGMENT_OFFSET]);
        descriptor.accepted = accepted as u32;
        self.launch(&self.commit);
        self.pending_rows = 0;
        Ok(())
    }

    /// The rows of one of the last step's results.
    pub fn output(&self, index: usize) -> impl Iterator<Item = &[f32]> {
        let port = &self.entry.plans[self.last_plan].outputs[index];
        (0..self.count(port.extent))
            .map(|row| bytemuck::cast_slice(&self.arena.bytes()[row_range(port, row)]))
    }

    /// Whether there is state that, unlike a KV cache, cannot be cut back to an earlier position.
    pub fn has_slots(&self) -> bool {
        self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Slotted { .. }))
    }

    /// Fills a slot from another, or with the state of an empty sequence.
    pub fn set_slot(&mut self, slot: usize, source: Option<usize>) {
        for (layout, memory) in self.entry.states.iter().zip(&mut self.states) {
            let StateLayout::Slotted { log_bytes, slot_bytes } = *layout else { continue };
            let range = |slot: usize| log_bytes + slot * slot_bytes..log_bytes + (slot + 1) * slot_bytes;
            match source {
                Some(source) => memory.bytes_mut().copy_within(range(source), range(slot).start),
                None => memory.bytes_mut()[range(slot)].fill(0),
            }
        }
    }

    /// Writes the descriptor, after checking that the step stays within the states.
    fn describe(&mut self, sequence: Sequence, step: &Step) -> Result<()> {
        let next_kv_slot = self.entry.first_kv_slot + step.committed;
        let is_paged = self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Paged { .. }));
        let needed = if is_paged { (next_kv_slot + step.rows.len()).div_ceil(PAGE_TOKENS) } else { 0 };
        let Capacity { pages: pool, slots } = self.capacity;
        let pages = sequence
            .pages
            .get(..needed)
            .filter(|pages| needed <= pool && pages.iter().all(|&page| (page as usize) < pool));
        let pages = pages.with_context(|| format!("the step needs {needed} pages from a pool of {pool}"))?;
        ensure!(sequence.slot < slots, "there is no state slot {}", sequence.slot);

        let (head, table) = self.descriptor.bytes_mut().split_at_mut(PAGE_TABLE_OFFSET);
        let (descriptor, segment) = head.split_at_mut(SEGMENT_OFFSET);
        let descriptor: &mut Descriptor = bytemuck::from_bytes_mut(descriptor);
        descriptor.set_rows(step);
        (descriptor.segment_count, descriptor.segments) = (1, SEGMENT_OFFSET as u64);
        *bytemuck::from_bytes_mut(segment) = Segment {
            first_row: 0,
            row_count: descriptor.row_count,
            is_tree: step.is_tree.into(),
            state_slot: sequence.slot as u32,
            first_kv_slot: self.entry.first_kv_slot as u32,
            next_kv_slot: next_kv_slot as u32,
            page_table: PAGE_TABLE_OFFSET as u64,
        };
        bytemuck::cast_slice_mut(table)[..needed].copy_from_slice(pages);
        Ok(())
    }

    fn count(&self, extent: Extent) -> usize {
        let descriptor: &Descriptor = bytemuck::from_bytes(&self.descriptor.bytes()[..SEGMENT_OFFSET]);
        (if extent == Extent::Picked { descriptor.picked_count } else { descriptor.row_count }) as usize
    }

    fn launch(&self, launches: &[Bound]) {
        let (device, step) = (&self.device, self.descriptor.address(0));
        let mut pool = device.pool.lock().unwrap_or_else(PoisonError::into_inner);
        for launch in launches {
            let grid = device.artifact.manifest.kernels[launch.kernel].grid;
            let tasks = self.count(grid.extent).div_ceil(grid.tile_rows) * grid.tasks_per_tile;
            // SAFETY: the device checked the CPU, `load` resolved the arguments into memory that
            // we own, `describe` checked the step, and the pool gives out threads and tasks once.
            pool.run(tasks, &|thread, task| unsafe {
                device.kernels.call(launch.kernel, &launch.args, step, thread, task)
            });
        }
    }
}

fn row_range(port: &Port, row: usize) -> Range<usize> {
    let start = port.offset + row * port.row_bytes;
    start..start + port.words * size_of::<f32>()
}
