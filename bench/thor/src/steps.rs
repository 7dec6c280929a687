//! The time of a whole step, from replays of its launches.

use std::collections::HashMap;
use std::ops::{Add, Index, IndexMut, Mul};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use eitri_device::Cut;
use eitri_ir::artifact::{Arg, Artifact, Entry, Launch, Plan, Span};
use eitri_ir::cost::{KernelOp, StepSize, bytes_moved};
use eitri_ir::image::{Coordinates, ImageSize};
use eitri_ir::layout::routes::RouteLayout;
use eitri_ir::step::{Descriptor, PAGE_TOKENS, Segment, Step};
use eitri_ir::{DRAFT, ENCODE, Epilogue, Op, SHORTLIST, STEP, Signature, Type, WHOLE_HEAD};

use crate::constants::{Constants, Gpu, SPARK, THOR};
use crate::memory::{Cycle, LINE_BYTES, Memory, Policy};
use crate::replay::{Counts, Kernel, Known, address_of};
use crate::routes;

/// Layers repeat, so a launch takes what the first one took that followed the same kernels. This many count, since a
/// prefetch reaches that far.
const HISTORY: usize = 6;
/// A tree's accepted path has up to this many rows. That is the mean round of MLPerf's turns.
const ACCEPTED_ROWS: usize = 10;

/// What a kernel's time is booked as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Matmuls,
    Head,
    Attention,
    DeltaNet,
    Others,
    Commit,
    Gaps,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Matmuls, Self::Head, Self::Attention, Self::DeltaNet, Self::Others, Self::Commit, Self::Gaps];

    fn of(op: &Op) -> Self {
        match op {
            Op::Matmul(matmul) if matches!(matmul.epilogue, Epilogue::TopK(_)) => Self::Head,
            Op::Linear | Op::Matmul(_) | Op::ExpertLinear | Op::ExpertSwiglu { .. } => Self::Matmuls,
            Op::Attention(_) | Op::FusedAttention(_) | Op::PatchAttention(_) => Self::Attention,
            Op::GatedDelta(_) | Op::DeltaRule | Op::Conv => Self::DeltaNet,
            Op::Commit => Self::Commit,
            _ => Self::Others,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Matmuls => "matmuls",
            Self::Head => "head",
            Self::Attention => "attention",
            Self::DeltaNet => "DeltaNet",
            Self::Others => "norms and RoPE",
            Self::Commit => "commit",
            Self::Gaps => "launch gaps",
        }
    }
}

/// The seconds of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times([f64; Kind::ALL.len()]);

impl Times {
    pub fn total(self) -> f64 {
        self.0.iter().sum()
    }
}

impl Index<Kind> for Times {
    type Output = f64;

    fn index(&self, kind: Kind) -> &f64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Times {
    fn index_mut(&mut self, kind: Kind) -> &mut f64 {
        &mut self.0[kind as usize]
    }
}

impl Add for Times {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind] + other.0[kind]))
    }
}

impl Mul<f64> for Times {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.map(|seconds| seconds * factor))
    }
}

#[derive(Clone, Copy)]
pub struct LaunchTime {
    pub kernel: usize,
    pub seconds: f64,
    /// What memory has yet to do at its end, in seconds.
    pub backlog: f64,
    pub counts: Counts,
}

/// An artifact with its kernels' machine code.
pub struct Machine {
    pub artifact: Arc<Artifact>,
    /// It is the one that the artifact has cubins for.
    pub gpu: &'static Gpu,
    nvdisasm: PathBuf,
    kernels: Vec<OnceLock<Kernel>>,
    signatures: Vec<Signature>,
    /// Whether launches get the spans that they prefetch.
    pub prefetches: bool,
}

impl Machine {
    pub fn new(artifact: Arc<Artifact>, nvdisasm: &Path) -> Result<Self> {
        let all = &artifact.manifest.kernels;
        let kernels = all.iter().map(|_| OnceLock::new()).collect();
        let signatures = KernelOp::all(all)?.into_iter().map(|kernel| kernel.signature).collect();
        let has_cubins =
            |gpu: &&Gpu| all.iter().all(|kernel| kernel.cubin_for(gpu.fitted.chip.product.sm).is_some());
        let gpu = [THOR, SPARK].into_iter().find(has_cubins).context(
            "the artifact has no cubins for Thor or Spark; compile it with --target thor, sm120 or sm80, and with PTXAS set",
        )?;
        Ok(Self { artifact, gpu, nvdisasm: nvdisasm.into(), kernels, signatures, prefetches: true })
    }

    pub fn without_prefetches(&self) -> Result<Self> {
        Ok(Self { prefetches: false, ..Self::new(self.artifact.clone(), &self.nvdisasm)? })
    }

    /// The weights, keys, values and recurrent state that the model's step has to move.
    pub fn least_bytes(&self, step: &Step) -> Result<usize> {
        let manifest = &self.artifact.manifest;
        let plan = manifest.entry(STEP).and_then(|entry| entry.plans.first()).context("there is no step")?;
        let mut bytes = 0;
        for &Launch { kernel, .. } in &plan.launches {
            let signature = &self.signatures[kernel];
            if manifest.kernels[kernel].name == signature.op.name() {
                let is_needed = |ty: &Type| ty.is_state() || matches!(ty, Type::Weight { .. });
                bytes += bytes_moved(signature, StepSize::of(step), is_needed);
            }
        }
        Ok(bytes)
    }

    /// A kernel is disassembled when it is first needed.
    fn kernel(&self, index: usize) -> Result<&Kernel> {
        if let Some(kernel) = self.kernels[index].get() {
            return Ok(kernel);
        }
        let kernel = Kernel::load(
            &self.artifact,
            &self.artifact.manifest.kernels[index],
            self.gpu.fitted.chip,
            &self.nvdisasm,
        )?;
        Ok(self.kernels[index].get_or_init(|| kernel))
    }
}

/// Which launches of an artifact a step takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// The model's tree follows one like it, whose accepted path it applies, and moves that path's KV entries.
    Model,
    /// The kernels that apply a path when no step follows.
    DeferredCommit,
    Mtp(Cut),
    /// The same after a wait, during which the layer's first weights were read.
    MtpAfterWait(Cut),
    WholeHead,
    Shortlist,
    /// The vision tower takes an image, whose patches are the step's rows.
    Tower(ImageSize),
}

impl Work {
    fn entry_name(self) -> &'static str {
        match self {
            Self::Model | Self::DeferredCommit => STEP,
            Self::Mtp(_) | Self::MtpAfterWait(_) => DRAFT,
            Self::WholeHead => WHOLE_HEAD,
            Self::Shortlist => SHORTLIST,
            Self::Tower(_) => ENCODE,
        }
    }
}

/// A step that some sequences share, each with the same rows. It starts with an empty cache.
pub struct StepReplay<'a> {
    machine: &'a Machine,
    step: &'a Step,
    sequences: usize,
    memory: Memory,
    now: Cycle,
}

impl<'a> StepReplay<'a> {
    pub fn new(machine: &'a Machine, step: &'a Step, sequences: usize, constants: Constants) -> Self {
        Self { machine, step, sequences, memory: Memory::new(constants, LINE_BYTES), now: 0 }
    }

    pub fn times(&mut self, work: Work) -> Result<Times> {
        let mut times = Times::default();
        for launch in self.launches(work)? {
            times[Kind::of(&self.machine.signatures[launch.kernel].op)] += launch.seconds;
            times[Kind::Gaps] += self.memory.constants.between_launches();
        }
        Ok(times)
    }

    /// The times have no gaps in them.
    pub fn launches(&mut self, work: Work) -> Result<Vec<LaunchTime>> {
        self.launches_within(work, |_| usize::MAX)
    }

    /// The same, where `most_blocks` limits the grid of the launch with each index.
    pub fn launches_within(
        &mut self,
        work: Work,
        most_blocks: impl Fn(usize) -> usize,
    ) -> Result<Vec<LaunchTime>> {
        let name = work.entry_name();
        let entry = self.machine.artifact.manifest.entry(name);
        let entry = entry.with_context(|| format!("the artifact has no entry point `{name}`"))?;
        let entry = if self.machine.prefetches { entry.clone() } else { entry.without_prefetches() };
        let plan = entry
            .plans
            .iter()
            .find(|plan| self.rows() <= plan.max_rows)
            .context("no plan takes so many rows")?;
        let launches = self.launches_of(&entry, plan, work)?;
        let descriptor = match work {
            Work::Tower(size) => describe_image(size),
            _ => describe(&entry, self.step, self.sequences),
        };

        if let (Work::MtpAfterWait(_), Some(weights)) =
            (work, entry.first_weights(&self.machine.artifact.manifest.kernels))
        {
            self.read(weights);
        }

        let kernels: Vec<usize> = launches.iter().map(|launch| launch.kernel).collect();
        let history = |index: usize| &kernels[index.saturating_sub(HISTORY)..=index];
        let mut known: HashMap<&[usize], LaunchTime> = HashMap::new();
        let mut times = vec![];
        for (index, launch) in launches.iter().enumerate() {
            // The launches before a new one are replayed too, so that it finds the cache as they leave it.
            let mut coming = (index..launches.len()).take(HISTORY + 1);
            let is_new = !known.contains_key(history(index));
            if coming.any(|later| !known.contains_key(history(later))) {
                let routes = self.routes_of(launch, plan);
                let mut buffers = vec![Known { arg: Arg::Descriptor, bytes: &descriptor }];
                buffers.extend(routes.iter().map(|(arg, bytes)| Known { arg: *arg, bytes }));
                let time = self.replay(launch, most_blocks(index), &buffers)?;
                if is_new {
                    known.insert(history(index), time);
                }
            }
            times.push(known[history(index)]);
        }
        Ok(times)
    }

    fn read(&mut self, weights: Span) {
        let start = address_of(Arg::Weights(weights));
        let lines = start / LINE_BYTES..(start + weights.len as u64).div_ceil(LINE_BYTES);
        self.now =
            lines.map(|line| self.memory.read(line, self.now, Policy::Usual)).fold(self.now, Cycle::max);
    }

    fn rows(&self) -> usize {
        self.sequences * self.step.rows.len()
    }

    /// The argument through which a launch reads or writes routes, with their contents.
    fn routes_of(&self, launch: &Launch, plan: &Plan) -> Option<(Arg, Vec<u8>)> {
        let Signature { inputs, outputs, .. } = &self.machine.signatures[launch.kernel];
        inputs.iter().chain(outputs).zip(&launch.args).find_map(|(ty, &arg)| {
            let Type::Routes { experts, chosen } = *ty else { return None };
            let layout = RouteLayout { experts, chosen, max_rows: plan.max_rows };
            Some((arg, routes::scripted(layout, self.rows())))
        })
    }

    fn launches_of(&self, entry: &Entry, plan: &Plan, work: Work) -> Result<Vec<Launch>> {
        Ok(match work {
            Work::Model if self.step.is_tree => [&plan.launches[..], &entry.commit].concat(),
            Work::DeferredCommit => entry.deferred_commit.clone(),
            Work::Mtp(cut) | Work::MtpAfterWait(cut) => {
                cut.of(plan, &KernelOp::all(&self.machine.artifact.manifest.kernels)?).launches
            }
            Work::Model | Work::WholeHead | Work::Shortlist | Work::Tower(_) => plan.launches.clone(),
        })
    }

    fn replay(&mut self, launch: &Launch, most_blocks: usize, known: &[Known]) -> Result<LaunchTime> {
        let kernel = launch.kernel;
        let constants = self.memory.constants;
        let start = self.now + constants.cycles(constants.between_launches());
        let replay = self
            .machine
            .kernel(kernel)
            .and_then(|code| code.replay(launch, most_blocks, known, start, &mut self.memory));
        let name = &self.machine.artifact.manifest.kernels[kernel].name;
        let (end, counts) = replay.with_context(|| format!("in the kernel {kernel:03} {name}"))?;
        self.now = end;
        Ok(LaunchTime {
            kernel,
            seconds: constants.seconds(end - start),
            backlog: constants.seconds(self.memory.backlog(end)),
            counts,
        })
    }
}

/// Where a step's accepted path is taken to end.
pub fn accepted_row(step: &Step) -> usize {
    let path_rows = |&row: &usize| if step.is_tree { step.lineage(row).count() } else { row + 1 };
    (0..step.rows.len()).filter(|row| path_rows(row) <= ACCEPTED_ROWS).max_by_key(path_rows).unwrap_or(0)
}

fn describe_image(size: ImageSize) -> Vec<u8> {
    let mut header = Box::new(Descriptor::zeroed());
    header.describe_image(size);
    bytemuck::bytes_of(&*header).into()
}

/// Sequence i has the state slot i, and pages that lie side by side.
fn describe(entry: &Entry, step: &Step, sequences: usize) -> Vec<u8> {
    let pages = (entry.first_kv_index + step.committed + step.rows.len()).div_ceil(PAGE_TOKENS);
    let first_table = size_of::<Descriptor>() + sequences * size_of::<Segment>();
    let mut header = Box::new(Descriptor::zeroed());
    header.clear();
    let mut segments = vec![];
    for sequence in 0..sequences {
        let segment = header.push(step, entry.first_kv_index);
        let accepted = segment.first_row + accepted_row(step) as u32;
        segments.push(Segment {
            state_slot: sequence as u32,
            source_slot: sequence as u32,
            page_table: (first_table + sequence * pages * size_of::<u32>()) as u64,
            accepted,
            pending: if step.is_tree { header.lineages[accepted as usize] } else { 0 },
            ..segment
        });
    }
    let tables: Vec<u32> = (0..(sequences * pages) as u32).collect();
    header.coordinates = (first_table + size_of_val(&tables[..])) as u32;
    let positions = &header.positions[..header.row_count as usize];
    let coordinates: Vec<Coordinates> =
        positions.iter().map(|&at| Coordinates::at(at as usize, &[])).collect();
    [
        bytemuck::bytes_of(&*header),
        bytemuck::cast_slice(&segments),
        bytemuck::cast_slice(&tables),
        bytemuck::cast_slice(&coordinates),
    ]
    .concat()
}
