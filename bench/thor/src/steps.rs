//! The time of a whole step, from replays of its launches.

use std::collections::HashMap;
use std::ops::{Add, Index, IndexMut, Mul};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use eitri_ir::artifact::{Artifact, Entry, Launch};
use eitri_ir::cost::KernelOp;
use eitri_ir::step::{Descriptor, PAGE_TOKENS, Segment, Step};
use eitri_ir::{DRAFT, Epilogue, Op};

use crate::constants::Constants;
use crate::memory::{Cycle, LINE_BYTES, Memory, cycles, seconds};
use crate::replay::{Counts, Kernel};

/// Layers repeat, so a kernel that follows the same kernel for the third time takes what it took the second.
const REPLAYS: usize = 2;
/// The L2 cache holds too little to matter to a longer launch, so one replay of that is enough.
const LONG_SECONDS: f64 = 1e-3;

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
            Op::Linear | Op::Matmul(_) => Self::Matmuls,
            Op::Attention | Op::FusedAttention(_) => Self::Attention,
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
    pub counts: Counts,
}

/// An artifact with its kernels' machine code.
pub struct Machine {
    pub artifact: Arc<Artifact>,
    nvdisasm: PathBuf,
    kernels: Vec<OnceLock<Kernel>>,
    kinds: Vec<Kind>,
}

impl Machine {
    pub fn new(artifact: Arc<Artifact>, nvdisasm: &Path) -> Result<Self> {
        let all = &artifact.manifest.kernels;
        let kernels = all.iter().map(|_| OnceLock::new()).collect();
        let kinds = KernelOp::all(all)?.iter().map(|kernel| Kind::of(&kernel.signature.op)).collect();
        Ok(Self { artifact, nvdisasm: nvdisasm.into(), kernels, kinds })
    }

    /// A kernel is disassembled when it is first needed.
    fn kernel(&self, index: usize) -> Result<&Kernel> {
        if let Some(kernel) = self.kernels[index].get() {
            return Ok(kernel);
        }
        let kernel = Kernel::load(&self.artifact, &self.artifact.manifest.kernels[index], &self.nvdisasm)?;
        Ok(self.kernels[index].get_or_init(|| kernel))
    }
}

/// A step that some sequences share, each with the same rows. The entry points that take it share their replays.
pub struct StepReplay<'a> {
    machine: &'a Machine,
    step: &'a Step,
    sequences: usize,
    memory: Memory,
    now: Cycle,
    /// The launches so far, by the kernel before them and their own.
    replayed: HashMap<(Option<usize>, usize), Vec<LaunchTime>>,
}

impl<'a> StepReplay<'a> {
    pub fn new(machine: &'a Machine, step: &'a Step, sequences: usize, constants: Constants) -> Self {
        Self {
            machine,
            step,
            sequences,
            memory: Memory::new(constants, LINE_BYTES),
            now: 0,
            replayed: HashMap::new(),
        }
    }

    pub fn times(&mut self, entry: &str) -> Result<Times> {
        let mut times = Times::default();
        for launch in self.launches(entry)? {
            times[self.machine.kinds[launch.kernel]] += launch.seconds;
            times[Kind::Gaps] += self.memory.constants.between_launches();
        }
        Ok(times)
    }

    /// The times have no gaps in them. The model commits a tree's deepest path, and the MTP layer nothing.
    pub fn launches(&mut self, name: &str) -> Result<Vec<LaunchTime>> {
        let manifest = &self.machine.artifact.manifest;
        let entry =
            manifest.entry(name).with_context(|| format!("the artifact has no entry point `{name}`"))?;
        let rows = self.sequences * self.step.rows.len();
        let plan =
            entry.plans.iter().find(|plan| rows <= plan.max_rows).context("no plan takes so many rows")?;
        let commit: &[Launch] = if name != DRAFT && self.step.is_tree { &entry.commit } else { &[] };
        let descriptor = describe(entry, self.step, self.sequences);
        let mut times: Vec<LaunchTime> = vec![];
        for launch in plan.launches.iter().chain(commit) {
            let kernel = launch.kernel;
            let earlier = self.replayed.entry((times.last().map(|last| last.kernel), kernel)).or_default();
            if earlier.len() < REPLAYS && earlier.iter().all(|time| time.seconds < LONG_SECONDS) {
                let start = self.now + cycles(self.memory.constants.between_launches());
                let replay = self
                    .machine
                    .kernel(kernel)
                    .and_then(|code| code.replay(launch, &descriptor, start, &mut self.memory));
                let (end, counts) = replay.with_context(|| {
                    format!("in the kernel {kernel:03} {}", manifest.kernels[kernel].name)
                })?;
                earlier.push(LaunchTime { kernel, seconds: seconds(end - start), counts });
                self.now = end;
            }
            times.extend(earlier.last());
        }
        Ok(times)
    }
}

/// Sequence i has the state slot i, and pages that lie side by side.
fn describe(entry: &Entry, step: &Step, sequences: usize) -> Vec<u8> {
    let pages = (entry.first_kv_index + step.committed + step.rows.len()).div_ceil(PAGE_TOKENS);
    let first_table = size_of::<Descriptor>() + sequences * size_of::<Segment>();
    let deepest =
        (0..step.rows.len()).max_by_key(|&row| if step.is_tree { step.lineage(row).count() } else { row });
    let mut header = Box::new(Descriptor::zeroed());
    header.clear();
    let mut segments = vec![];
    for sequence in 0..sequences {
        let segment = header.push(step, entry.first_kv_index);
        segments.push(Segment {
            state_slot: sequence as u32,
            page_table: (first_table + sequence * pages * size_of::<u32>()) as u64,
            accepted: segment.first_row + deepest.unwrap_or(0) as u32,
            ..segment
        });
    }
    let tables: Vec<u32> = (0..(sequences * pages) as u32).collect();
    [bytemuck::bytes_of(&*header), bytemuck::cast_slice(&segments), bytemuck::cast_slice(&tables)].concat()
}
