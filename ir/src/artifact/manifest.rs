//! What an artifact says about itself: the model, its kernels, and the plans that launch them.

use serde::{Deserialize, Serialize};

use crate::Extent;
use crate::layout::Packed;

macro_rules! schema {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}

schema! {
    pub struct Manifest {
        pub compiler: String,
        pub model: ModelInfo,
        pub device: DeviceNeeds,
        pub roofline: Option<Roofline>,
        /// The number formats chosen, for people to read.
        pub formats: String,
        /// The IR text of the graph that the plans carry out.
        pub ir: Span,
        /// That of the model as it was defined, before any rounding or fusion.
        pub definition: Option<Span>,
        /// All the packed weights, unless it was compiled without.
        pub weights: Option<Span>,
        pub kernels: Vec<Kernel>,
        pub entries: Vec<Entry>,
        pub checks: Vec<Check>,
    }

    /// A range of the file, or of the weights.
    #[derive(Copy)]
    pub struct Span {
        pub offset: usize,
        pub len: usize,
    }

    #[derive(Default)]
    pub struct ModelInfo {
        pub name: String,
        /// The hub commit that the checkpoint came from.
        pub revision: Option<String>,
        pub vocabulary: usize,
        pub max_context: usize,
        pub stop_tokens: Vec<u32>,
        pub sampling: SamplingDefaults,
        /// `tokenizer.json`.
        pub tokenizer: Option<Span>,
        pub chat: Option<ChatInfo>,
    }

    /// What the checkpoint's `generation_config.json` recommends.
    #[derive(Copy, Default)]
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

    #[derive(Default)]
    pub struct ChatInfo {
        pub template: Option<String>,
        pub bos_token: Option<String>,
        pub eos_token: Option<String>,
        pub tool_calls: Option<ToolCallDialect>,
    }

    #[derive(Copy)]
    pub enum ToolCallDialect {
        QwenXml,
        HermesJson,
    }

    pub struct DeviceNeeds {
        pub target: String,
        pub architecture: String,
        pub features: Vec<String>,
    }

    /// The device whose times are modelled.
    pub struct Roofline {
        pub device: String,
        pub gigabytes_per_second: u32,
        pub launch_microseconds: u32,
    }

    /// Code for one launch.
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

    #[derive(Copy, Eq, Hash)]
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
    pub struct Cubin {
        pub architecture: String,
        pub code: Span,
        pub registers: usize,
        pub spill_bytes: usize,
    }

    /// A small function that tries some of the kernels, with random weights that the runner packs.
    pub struct Check {
        pub ir: String,
        pub weights: Vec<(Span, Packed)>,
        pub entry: Entry,
    }

    /// A launch's independent tasks: `tasks_per_tile` for each `tile_rows` rows of `extent`.
    #[derive(Copy, Eq, Hash)]
    pub struct Grid {
        pub extent: Extent,
        pub tile_rows: usize,
        pub tasks_per_tile: usize,
    }

    pub struct Entry {
        pub name: String,
        /// The KV slot of position 0. The MTP head stores row i in token i + 1's slot, so that a
        /// page depends only on its prefix.
        pub first_kv_slot: usize,
        pub states: Vec<StateLayout>,
        /// One plan for each bucket of row counts, smallest first.
        pub plans: Vec<Plan>,
        /// The launches that apply a tree's accepted path to the states.
        pub commit: Vec<Launch>,
    }

    /// A state's memory, which starts as zeros.
    #[derive(Copy, Eq, Hash)]
    pub enum StateLayout {
        /// A pool of KV pages.
        Paged { page_bytes: usize },
        /// What the last tree left for `commit`, then one copy of the state for each slot.
        Slotted { log_bytes: usize, slot_bytes: usize },
    }

    pub struct Plan {
        pub max_rows: usize,
        pub arena_bytes: usize,
        /// The entry's activation parameters, and its results other than states.
        pub inputs: Vec<Port>,
        pub outputs: Vec<Port>,
        pub launches: Vec<Launch>,
    }

    /// Rows of 32-bit words in the arena.
    #[derive(Copy)]
    pub struct Port {
        pub offset: usize,
        pub row_bytes: usize,
        pub words: usize,
        pub extent: Extent,
    }

    pub struct Launch {
        pub kernel: usize,
        pub args: Vec<Arg>,
    }

    #[derive(Copy)]
    pub enum Arg {
        Descriptor,
        /// A range of the weights.
        Weights(Span),
        /// An offset into the plan's arena.
        Arena(usize),
        /// An index into the entry's states.
        State(usize),
    }
}

/// The name of a GPU kernel's entry.
pub fn symbol(kernel_name: &str) -> String {
    kernel_name.replace(['-', '.'], "_")
}

impl Grid {
    pub fn tasks(self, rows: usize) -> usize {
        rows.div_ceil(self.tile_rows) * self.tasks_per_tile
    }
}

impl Manifest {
    /// Those of the model's entry points, as opposed to its checks.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.entries
            .iter()
            .flat_map(|entry| entry.plans.iter().flat_map(|plan| &plan.launches).chain(&entry.commit))
    }
}

impl ToolCallDialect {
    /// The one that a chat template writes.
    pub fn of(template: &str) -> Option<Self> {
        let markers = [("<function=", Self::QwenXml), ("<tool_call>", Self::HermesJson)];
        markers.into_iter().find_map(|(marker, dialect)| template.contains(marker).then_some(dialect))
    }
}
