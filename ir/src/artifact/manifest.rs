//! What an artifact says about itself: the model, its kernels, and the plans that launch them.
//!
//! These types are free to change. What files hold is frozen in `wire`, and converted on reading.

use serde::{Deserialize, Serialize};

use super::ALIGNMENT;
use crate::Extent;
use crate::image::Vision;
use crate::layout::{Packed, WeightLayout};
use crate::step::{MAX_PICKED, MAX_ROWS, MAX_SEGMENTS, MAX_SNAPSHOTS, MAX_TREE_ROWS, PAGE_TOKENS};

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub compiler: String,
    /// The features that a runner must have, beyond what the format version promises.
    pub requires: Vec<String>,
    pub limits: Limits,
    pub model: ModelInfo,
    pub device: DeviceNeeds,
    pub roofline: Option<Roofline>,
    /// The number formats chosen, for people to read.
    pub formats: String,
    /// The IR text of the graph that the plans carry out.
    pub ir: Span,
    /// The IR text of the model as it was defined, before any rounding or fusion.
    pub definition: Option<Span>,
    /// All the packed weights, unless it was compiled without.
    pub weights: Option<Span>,
    pub kernels: Vec<Kernel>,
    pub entries: Vec<Entry>,
    pub checks: Vec<Check>,
    pub shortlist: Option<Shortlist>,
}

/// What the runner needs to fill the state of the entry point `shortlist`.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortlist {
    /// Where the MTP layer's LM head lies among the weights.
    pub head: Span,
    pub layout: WeightLayout,
    /// The state is a matrix like the head's, with this many rows.
    pub places: usize,
}

/// The sizes that are baked into an artifact's kernels, and into the step descriptor that they read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub page_tokens: usize,
    pub max_rows: usize,
    pub max_tree_rows: usize,
    pub max_picked: usize,
    pub max_snapshots: usize,
    /// How many sequences may share a step.
    pub max_segments: usize,
}

/// A range of the file, or of the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelInfo {
    pub name: String,
    /// The hub commit that the checkpoint came from.
    pub revision: Option<String>,
    pub vocabulary: usize,
    pub max_context: usize,
    pub stop_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
    /// Where the checkpoint's `tokenizer.json` lies.
    pub tokenizer: Option<Span>,
    pub chat: Option<ChatInfo>,
    /// It is there if the artifact has the entry point `encode`.
    pub vision: Option<Vision>,
}

/// What the checkpoint's `generation_config.json` recommends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub do_sample: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatInfo {
    pub template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNeeds {
    pub target: String,
    pub architecture: String,
    /// The instruction-set extensions that a CPU must have.
    pub features: Vec<String>,
    /// This is `None` in an artifact for a CPU.
    pub gpu: Option<GpuNeeds>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GpuNeeds {
    /// The range of compute capabilities, each as ten times the major number plus the minor.
    pub min_sm: usize,
    pub max_sm: Option<usize>,
    /// The oldest driver, as `cuDriverGetVersion` counts: CUDA 11.4 is 11040.
    pub min_driver: i32,
}

/// The device whose times are modelled. `inspect --json` prints these fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Roofline {
    pub device: String,
    pub gigabytes_per_second: u32,
    pub launch_microseconds: u32,
}

/// Code for one launch.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// The op's name, and a suffix for any stage but its main one.
    pub name: String,
    /// The op that it computes, or computes a stage of, as IR text.
    pub ir: String,
    /// The rules that made the op.
    pub fusions: Vec<String>,
    pub code: Span,
    pub entry_offset: usize,
    pub schedule: Schedule,
    pub cubins: Vec<Cubin>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// The code is position-independent and has the C signature
    /// `(args: *const *mut u8, step: *const Descriptor, scratch: *mut u8, task: usize)`.
    /// Scratch is private to each running task.
    Cpu { grid: Grid, scratch_bytes: usize },
    /// The code is PTX, whose entry takes the descriptor and then the arguments. It works with
    /// any number of blocks. The rate is that of the roofline's device.
    Gpu { max_blocks: usize, threads: usize, shared_bytes: usize, tensor_teraflops: Option<u32> },
}

/// What ptxas made of a kernel for one GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Cubin {
    pub architecture: String,
    pub code: Span,
    pub registers: usize,
    pub spill_bytes: usize,
}

/// A small function that tries some of the kernels, with random weights that the runner packs.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub ir: String,
    pub weights: Vec<(Span, Packed)>,
    pub entry: Entry,
}

/// A launch's independent tasks: `tasks_per_tile` for each `tile_rows` rows of `extent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    pub extent: Extent,
    pub tile_rows: usize,
    pub tasks_per_tile: usize,
}

/// An entry point, such as `step`.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    /// The KV index of position 0. The MTP layer stores row i at the index of token i + 1, so that a page
    /// depends only on its prefix.
    pub first_kv_index: usize,
    pub states: Vec<StateLayout>,
    /// One plan for each bucket of row counts, smallest first.
    pub plans: Vec<Plan>,
    /// The launches that apply a tree's accepted path to the states.
    pub commit: Vec<Launch>,
    /// The rest of those. They are not needed if the next step has the same sequences and no more rows than a
    /// tree, since its kernels apply pending rows themselves.
    pub deferred_commit: Vec<Launch>,
}

/// A state's memory, which starts as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateLayout {
    /// A pool of KV pages.
    Paged { page_bytes: usize },
    /// The memory holds what the last tree left for `commit`, and then one copy of the state for each slot.
    Slotted { log_bytes: usize, slot_bytes: usize },
    /// All sequences share it, and only the runner writes it.
    Shared { bytes: usize },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub max_rows: usize,
    pub arena_bytes: usize,
    /// The entry point's activation parameters.
    pub inputs: Vec<Port>,
    /// The entry point's results, other than states.
    pub outputs: Vec<Port>,
    pub launches: Vec<Launch>,
}

/// Rows of 32-bit words in the arena.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    pub offset: usize,
    pub row_bytes: usize,
    pub words: usize,
    pub extent: Extent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: usize,
    pub args: Vec<Arg>,
    /// Weights of later launches that it may bring into the L2 cache. Their start and end follow the arguments.
    pub prefetch: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arg {
    Descriptor,
    /// A range of the weights.
    Weights(Span),
    /// An offset into the plan's arena.
    Arena(usize),
    /// An index into the entry's states.
    State(usize),
}

/// The name of a GPU kernel's entry.
pub fn symbol(kernel_name: &str) -> String {
    kernel_name.replace(['-', '.'], "_")
}

impl Limits {
    /// The limits of the kernels that this Eitri generates.
    pub const CURRENT: Self = Self {
        page_tokens: PAGE_TOKENS,
        max_rows: MAX_ROWS,
        max_tree_rows: MAX_TREE_ROWS,
        max_picked: MAX_PICKED,
        max_snapshots: MAX_SNAPSHOTS,
        max_segments: MAX_SEGMENTS,
    };

    /// Whether this Eitri lays out pages and steps as the kernels expect. It gives them no more
    /// sequences in a step than they take.
    pub fn are_supported(self) -> bool {
        self.max_segments >= 1 && Self { max_segments: MAX_SEGMENTS, ..self } == Self::CURRENT
    }
}

impl GpuNeeds {
    /// Whether a GPU of this compute capability runs the kernels, given a new enough driver.
    pub fn admit(self, sm: usize) -> bool {
        sm >= self.min_sm && self.max_sm.is_none_or(|max_sm| sm <= max_sm)
    }
}

impl Kernel {
    /// `sm` is ten times a GPU's major compute capability, plus the minor.
    pub fn cubin_for(&self, sm: usize) -> Option<&Cubin> {
        let own = format!("sm_{sm}");
        self.cubins.iter().find(|cubin| cubin.architecture.trim_end_matches('a') == own)
    }
}

impl Grid {
    pub fn tasks(self, rows: usize) -> usize {
        rows.div_ceil(self.tile_rows) * self.tasks_per_tile
    }
}

impl Launch {
    pub fn weights(&self) -> impl Iterator<Item = Span> {
        self.args.iter().filter_map(|arg| if let Arg::Weights(span) = *arg { Some(span) } else { None })
    }

    /// All that a GPU's kernel takes, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Arg> {
        let ends = self.prefetch.into_iter().flat_map(|span| [span.offset, span.offset + span.len]);
        let ends = ends.map(|offset| Arg::Weights(Span { offset, len: 0 }));
        [Arg::Descriptor].into_iter().chain(self.args.iter().copied()).chain(ends)
    }
}

impl Entry {
    /// The same with only the smallest plan that takes so many rows, or else with the largest.
    pub fn for_rows(&self, rows: usize) -> Self {
        let plan = self.plans.iter().find(|plan| rows <= plan.max_rows).or(self.plans.last());
        Self { plans: plan.into_iter().cloned().collect(), ..self.clone() }
    }

    /// The same with every prefetch emptied.
    pub fn without_prefetches(&self) -> Self {
        let mut entry = self.clone();
        let launches = entry.plans.iter_mut().flat_map(|plan| &mut plan.launches);
        for span in launches.filter_map(|launch| launch.prefetch.as_mut()) {
            span.len = 0;
        }
        entry
    }

    /// The weights to have in a GPU's L2 cache before a step starts, if the entry point prefetches at all. They are
    /// the end of its first matrix, so that memory has the start to read meanwhile.
    pub fn first_weights(&self, kernels: &[Kernel]) -> Option<Span> {
        /// Thor's cache holds this much beside the activations.
        const MOST_BYTES: usize = 24 << 20;
        let is_matmul = |launch: &&Launch| kernels[launch.kernel].schedule.tensor_teraflops().is_some();
        let matmul = self.plans.first()?.launches.iter().find(is_matmul)?;
        matmul.prefetch.filter(|span| span.len > 0)?;
        let matrix = matmul.weights().max_by_key(|span| span.len)?;
        let skipped = matrix.len.saturating_sub(MOST_BYTES) / ALIGNMENT * ALIGNMENT;
        Some(Span { offset: matrix.offset + skipped, len: matrix.len - skipped })
    }

    /// The launches of all its plans and commits.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.plans.iter().flat_map(|plan| &plan.launches).chain(self.whole_commit())
    }

    pub fn whole_commit(&self) -> impl Iterator<Item = &Launch> {
        self.commit.iter().chain(&self.deferred_commit)
    }
}

impl Manifest {
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    /// An artifact without weights still says where its launches would find them.
    pub fn weight_bytes(&self) -> usize {
        let end = |arg: &Arg| if let Arg::Weights(span) = arg { span.offset + span.len } else { 0 };
        self.launches().flat_map(|launch| &launch.args).map(end).max().unwrap_or(0)
    }

    /// The launches of the model's entry points, without those of its checks.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.entries.iter().flat_map(Entry::launches)
    }
}
