//! One entry point, loaded on any device. It checks each step before a kernel can see it.

mod commit;
mod cut;
mod describe;
mod states;

use std::mem::offset_of;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use commit::Commits;
pub use cut::Cut;
use describe::descriptor_bytes;
use eitri_ir::artifact::{Entry, Launch, Manifest, Plan, Port, Span, StateLayout};
use eitri_ir::image::ImageSpan;
use eitri_ir::step::{Descriptor, MAX_ROWS, Output, Step};
use eitri_ir::{Extent, STEP};
pub use states::Place;
use states::Restore;

use crate::backend::{Executor, Sizes};
use crate::relay::{Direction, KeptOutput, Links, RelayOffset, RowLink, Transfer};

/// How much state a program can hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub pages: usize,
    pub slots: usize,
    /// The most sequences that will share a step.
    pub sequences: usize,
}

impl Capacity {
    /// It suits an entry point whose rows depend on no sequence.
    pub const STATELESS: Self = Self { pages: 0, slots: 1, sequences: 1 };

    /// The device's memory that an entry point's activations and states take.
    pub fn bytes(self, entry: &Entry) -> usize {
        let Sizes { descriptor, arena, states } = self.sizes(entry);
        states.into_iter().fold(descriptor + arena, usize::saturating_add)
    }

    pub(super) fn sizes(self, entry: &Entry) -> Sizes {
        let state_bytes = |layout: &StateLayout| match *layout {
            StateLayout::Paged { page_bytes } => page_bytes.saturating_mul(self.pages),
            StateLayout::Slotted { log_bytes, slot_bytes } => log_bytes + self.slots * slot_bytes,
            StateLayout::Shared { bytes } => bytes,
        };
        Sizes {
            descriptor: descriptor_bytes(self.sequences, self.sequences * self.pages, MAX_ROWS),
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
    /// Its images, in order.
    pub images: &'a [ImageSpan],
}

impl<'a> Sequence<'a> {
    /// A sequence without images.
    pub fn new(pages: &'a [u32], slot: usize) -> Self {
        Self { pages, slot, images: &[] }
    }
}

/// One sequence's share of a step.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub sequence: Sequence<'a>,
    pub step: &'a Step,
}

pub struct Program {
    executor: Box<dyn Executor>,
    entry: Entry,
    capacity: Capacity,
    vocabulary: usize,
    /// The most sequences that the kernels take in a step.
    kernel_segments: usize,
    /// Which results steps bring back to the host.
    wanted: Vec<bool>,
    last_plan: usize,
    /// Where the last step's results lie in the arena. Those not wanted are empty.
    results: Vec<Range<usize>>,
    /// Those that have every row start at this one.
    first_fetched_row: usize,
    /// Whether the executor also has each [`Cut`] of the plans.
    has_cuts: bool,
    /// Whether its input is the embeddings of images, and whether the last step had a row that reads them.
    takes_images: bool,
    has_image_rows: bool,
    first_weights: Option<Span>,
    commits: Commits,
    restore: Option<Restore>,
    /// An input on its way to the arena.
    staged: Vec<u8>,
    transfers: Vec<Transfer>,
}

impl Program {
    pub(super) fn new(
        executor: Box<dyn Executor>,
        entry: &Entry,
        capacity: Capacity,
        manifest: &Manifest,
        has_cuts: bool,
    ) -> Self {
        let results = entry.plans.first().map_or(0, |plan| plan.outputs.len());
        Self {
            executor,
            entry: entry.clone(),
            capacity,
            vocabulary: manifest.model.vocabulary,
            kernel_segments: manifest.limits.max_segments,
            wanted: vec![true; results],
            last_plan: 0,
            results: vec![0..0; results],
            first_fetched_row: 0,
            has_cuts,
            takes_images: entry.name == STEP && manifest.model.vision.is_some(),
            has_image_rows: false,
            first_weights: entry.first_weights(&manifest.kernels),
            commits: Commits::default(),
            restore: None,
            staged: vec![],
            transfers: vec![],
        }
    }

    pub fn max_rows(&self) -> usize {
        self.entry.plans.last().map_or(0, |plan| plan.max_rows)
    }

    /// The most sequences in one step.
    pub fn max_sequences(&self) -> usize {
        self.capacity.sequences.min(self.kernel_segments)
    }

    pub fn result_count(&self) -> usize {
        self.results.len()
    }

    /// Later steps bring back only these results. At first they bring all. With none, they do not wait.
    pub fn want(&mut self, outputs: &[Output]) {
        self.wanted.fill(false);
        for output in outputs {
            self.wanted[output.index()] = true;
        }
    }

    /// What [`Program::read_during_waits`] should get from a program whose steps come before this one's.
    pub fn first_weights(&self) -> Option<Span> {
        self.first_weights
    }

    /// Has a GPU read some weights into its cache whenever it would idle while the host takes a step's results.
    pub fn read_during_waits(&mut self, weights: Option<Span>) -> Result<()> {
        weights.map_or(Ok(()), |weights| self.executor.read_during_waits(weights))
    }

    /// Runs a step of one sequence. Each of `inputs` is an activation parameter, row after row.
    pub fn step(&mut self, sequence: Sequence, step: &Step, inputs: &[&[f32]]) -> Result<()> {
        self.run(&[Part { sequence, step }], inputs, None)
    }

    /// Runs a step that several sequences may share, and that may take from a relay and leave results there.
    /// Inputs, results and links count the rows of all parts in order.
    pub fn run(&mut self, parts: &[Part], inputs: &[&[f32]], links: Option<Links>) -> Result<()> {
        self.describe(parts)?;
        self.write_inputs(parts, inputs, links.as_ref().map_or(&[], |links| links.inputs))?;
        self.transfers.clear();
        if let Some(links) = &links {
            self.plan_transfers(links);
        }
        self.first_fetched_row = links.as_ref().map_or(0, |links| links.first_fetched_row);
        self.locate_results(parts);

        let waits = self.wanted.contains(&true) || self.wanted.is_empty();
        let keeps = links.as_ref().is_some_and(|links| !links.kept.is_empty());
        let fetches = self.results.iter().any(|result| !result.is_empty());
        let cut = match count_rows(parts, Extent::Picked) {
            0 if self.has_cuts && (fetches || keeps) => Cut::BeforeHead,
            0 if self.has_cuts => Cut::AfterStates,
            _ => Cut::Whole,
        };
        let plan = cut.index(self.last_plan, self.entry.plans.len());
        let results = waits.then_some(&self.results[..]);
        self.executor.run(plan, results, links.map(|links| links.relay), &self.transfers)?;
        self.commits.begin(parts);
        self.restore = None;
        Ok(())
    }

    /// The last input may stop short, or be left out, where the relay has the remaining rows.
    fn write_inputs(&mut self, parts: &[Part], inputs: &[&[f32]], relayed: &[RowLink]) -> Result<()> {
        if self.takes_images && !self.has_image_rows {
            return Ok(());
        }
        let ports = &self.entry.plans[self.last_plan].inputs;
        let fits = |(index, port): (usize, &Port)| {
            let words = inputs.get(index).map_or(0, |input| input.len());
            let is_further = |link: &&RowLink| index + 1 == ports.len() && link.row * port.words >= words;
            words + relayed.iter().filter(is_further).count() * port.words
                == count_rows(parts, port.extent) * port.words
        };
        ensure!(
            inputs.len() <= ports.len() && ports.iter().enumerate().all(fits),
            "the inputs do not fit the entry point"
        );
        for (port, input) in ports.iter().zip(inputs).filter(|(_, input)| !input.is_empty()) {
            self.staged.clear();
            for values in input.chunks(port.words) {
                self.staged.extend(bytemuck::cast_slice::<f32, u8>(values));
                self.staged.resize(self.staged.len().next_multiple_of(port.row_bytes), 0);
            }
            self.executor.write_arena(port.offset, &self.staged)?;
        }
        Ok(())
    }

    fn plan_transfers(&mut self, links: &Links) {
        let plan = &self.entry.plans[self.last_plan];
        let whole_row =
            |direction, port: &Port, RowLink { row, offset: RelayOffset(relay_offset) }| Transfer {
                direction,
                relay_offset,
                own_offset: port.offset + row * port.row_bytes,
                len: port.words * size_of::<f32>(),
            };
        for &RowLink { row, offset: RelayOffset(relay_offset) } in links.tokens {
            let len = size_of::<u32>();
            let own_offset = offset_of!(Descriptor, tokens) + row * len;
            self.transfers.push(Transfer {
                direction: Direction::IntoDescriptor,
                relay_offset,
                own_offset,
                len,
            });
        }
        if let Some(port) = plan.inputs.last() {
            for &link in links.inputs {
                whole_row(Direction::IntoArena, port, link).join(&mut self.transfers);
            }
        }
        for &KeptOutput { output, link } in links.kept {
            whole_row(Direction::OutOfArena, &plan.outputs[output.index()], link).join(&mut self.transfers);
        }
    }

    fn locate_results(&mut self, parts: &[Part]) {
        for (index, port) in self.entry.plans[self.last_plan].outputs.iter().enumerate() {
            if self.wanted[index] {
                let rows = [self.first_row_of(port), count_rows(parts, port.extent)];
                let [start, end] = rows.map(|row| port.offset + row * port.row_bytes);
                self.results[index] = start..end;
            }
        }
    }

    fn first_row_of(&self, port: &Port) -> usize {
        if port.extent == Extent::Rows { self.first_fetched_row } else { 0 }
    }

    /// The fetched rows of one of the last step's results.
    pub fn output(&self, index: usize) -> impl Iterator<Item = &[f32]> {
        let port = &self.plan().outputs[index];
        let rows = self.executor.result(index, self.results[index].clone()).chunks(port.row_bytes);
        rows.map(|row| &bytemuck::cast_slice(row)[..port.words])
    }

    /// One row of one of a model's outputs. It is empty if the output was not wanted.
    pub fn row(&self, output: Output, row: usize) -> &[f32] {
        let fetched = row.checked_sub(self.first_row_of(&self.plan().outputs[output.index()]));
        fetched.and_then(|row| self.output(output.index()).nth(row)).unwrap_or(&[])
    }

    /// The 32-bit words in a row of one of a model's outputs.
    pub fn width(&self, output: Output) -> usize {
        self.plan().outputs[output.index()].words
    }

    /// The last step's tokens, with those that came from a relay.
    pub fn tokens(&mut self) -> &[u32] {
        let descriptor = self.header();
        &descriptor.tokens[..descriptor.row_count as usize]
    }

    /// The plan that the last step took.
    pub fn plan(&self) -> &Plan {
        &self.entry.plans[self.last_plan]
    }

    /// The mean time of one of the launches of a step's plan or, after a tree, of `commit`. It
    /// leaves the sequence's state meaningless.
    pub(crate) fn time(&mut self, sequence: Sequence, step: &Step, launch: &Launch) -> Result<Duration> {
        const BUDGET: Duration = Duration::from_millis(100);
        const MAX_REPEATS: u128 = 2000;
        self.settle()?;
        self.describe(&[Part { sequence, step }])?;
        let once = self.executor.time(launch, 1)?;
        match (BUDGET.as_nanos() / once.as_nanos().max(1)).min(MAX_REPEATS) as u32 {
            ..=1 => Ok(once),
            repeats => Ok(self.executor.time(launch, repeats)? / repeats),
        }
    }

    /// While it is watched, each launch is waited for, and an error has its [`crate::FailedKernel`].
    pub(crate) fn watch(&mut self, is_watched: bool) {
        self.executor.watch(is_watched);
    }

    /// Runs only the launches of a step that come before the first that `is_end` accepts. It has no results.
    pub(crate) fn run_until(
        &mut self,
        part: Part,
        inputs: &[&[f32]],
        is_end: impl Fn(&Launch) -> bool,
    ) -> Result<()> {
        self.settle()?;
        self.describe(&[part])?;
        self.write_inputs(&[part], inputs, &[])?;
        for launch in self.entry.plans[self.last_plan].launches.iter().take_while(|launch| !is_end(launch)) {
            self.executor.time(launch, 1)?;
        }
        Ok(())
    }

    /// Runs a step launch by launch, and gives each one's time. On a GPU that includes a wait for it.
    pub fn time_launches(&mut self, parts: &[Part]) -> Result<Vec<Duration>> {
        self.settle()?;
        self.describe(parts)?;
        self.entry.plans[self.last_plan].launches.iter().map(|launch| self.executor.time(launch, 1)).collect()
    }
}

fn count_rows(parts: &[Part], extent: Extent) -> usize {
    parts.iter().map(|part| part.step.count(extent)).sum()
}
