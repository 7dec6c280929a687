//! The manifest of format versions 1 to 6. Users have stored files of them, so nothing here may change or go.
//! What later versions added is left out where it is empty, so a manifest without it is one of an earlier version.
//! `docs/artifact.md` says what each field means.

use serde::{Deserialize, Serialize};

use super::convert::{Convert, twins};
use crate::{Op, Real, Type};

/// The types that the rest of Eitri uses.
mod live {
    pub use crate::artifact::manifest::*;
    pub use crate::image::Vision;
    pub use crate::layout::{Packed, Strips, WeightLayout};
    pub use crate::{Extent, Format};
}

macro_rules! frozen {
    ($($item:item)*) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}

frozen! {
    pub struct Manifest {
        compiler: String,
        #[serde(default)]
        requires: Vec<String>,
        #[serde(default = "limits_of_the_first_release")]
        limits: Limits,
        model: ModelInfo,
        device: DeviceNeeds,
        roofline: Option<Roofline>,
        formats: String,
        ir: Span,
        definition: Option<Span>,
        weights: Option<Span>,
        kernels: Vec<Kernel>,
        entries: Vec<Entry>,
        checks: Vec<Check>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shortlist: Option<Shortlist>,
    }

    struct Shortlist {
        head: Span,
        layout: WeightLayout,
        places: usize,
    }

    struct Limits {
        page_tokens: usize,
        max_rows: usize,
        max_tree_rows: usize,
        max_picked: usize,
        max_snapshots: usize,
        max_segments: usize,
    }

    struct Span {
        offset: usize,
        len: usize,
    }

    struct ModelInfo {
        name: String,
        revision: Option<String>,
        vocabulary: usize,
        max_context: usize,
        stop_tokens: Vec<u32>,
        sampling: SamplingDefaults,
        tokenizer: Option<Span>,
        chat: Option<ChatInfo>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        vision: Option<Vision>,
    }

    struct Vision {
        token: u32,
        patch_side: usize,
        frames: usize,
        min_pixels: usize,
        max_pixels: usize,
        mean: [f32; 3],
        deviation: [f32; 3],
    }

    struct SamplingDefaults {
        temperature: Option<f32>,
        top_k: Option<usize>,
        top_p: Option<f32>,
        min_p: Option<f32>,
        presence_penalty: Option<f32>,
        frequency_penalty: Option<f32>,
        repetition_penalty: Option<f32>,
        do_sample: Option<bool>,
    }

    struct ChatInfo {
        template: Option<String>,
        bos_token: Option<String>,
        eos_token: Option<String>,
        tool_calls: Option<ToolCallDialect>,
    }

    enum ToolCallDialect {
        QwenXml,
        HermesJson,
    }

    struct DeviceNeeds {
        target: String,
        architecture: String,
        features: Vec<String>,
        gpu: Option<GpuNeeds>,
    }

    struct GpuNeeds {
        min_sm: usize,
        max_sm: Option<usize>,
        min_driver: i32,
    }

    struct Roofline {
        device: String,
        gigabytes_per_second: u32,
        launch_microseconds: u32,
    }

    struct Kernel {
        name: String,
        ir: String,
        fusions: Vec<String>,
        code: Span,
        entry_offset: usize,
        schedule: Schedule,
        cubins: Vec<Cubin>,
    }

    enum Schedule {
        Cpu { grid: Grid, scratch_bytes: usize },
        Gpu { max_blocks: usize, threads: usize, shared_bytes: usize, tensor_teraflops: Option<u32> },
    }

    struct Grid {
        extent: Extent,
        tile_rows: usize,
        tasks_per_tile: usize,
    }

    enum Extent {
        Rows,
        Picked,
        Groups,
    }

    struct Cubin {
        architecture: String,
        code: Span,
        registers: usize,
        spill_bytes: usize,
    }

    struct Entry {
        name: String,
        #[serde(rename = "first_kv_slot")]
        first_kv_index: usize,
        states: Vec<StateLayout>,
        plans: Vec<Plan>,
        commit: Vec<Launch>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        deferred_commit: Vec<Launch>,
    }

    enum StateLayout {
        Paged { page_bytes: usize },
        Slotted { log_bytes: usize, slot_bytes: usize },
        Shared { bytes: usize },
    }

    struct Plan {
        max_rows: usize,
        arena_bytes: usize,
        inputs: Vec<Port>,
        outputs: Vec<Port>,
        launches: Vec<Launch>,
    }

    struct Port {
        offset: usize,
        row_bytes: usize,
        words: usize,
        extent: Extent,
    }

    struct Launch {
        kernel: usize,
        args: Vec<Arg>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        prefetch: Option<Span>,
    }

    enum Arg {
        Descriptor,
        Weights(Span),
        Arena(usize),
        State(usize),
    }

    struct Check {
        ir: String,
        weights: Vec<(Span, Packed)>,
        entry: Entry,
    }

    struct Packed {
        layout: WeightLayout,
        /// A type is spelt as in the IR text, which every later Eitri parses.
        leaves: Vec<(Leaf, Type)>,
    }

    #[serde(tag = "op")]
    enum Leaf {
        Weight { name: String },
        Constant { value: Real },
    }

    enum WeightLayout {
        Columns { rows: usize, columns: usize },
        Table { rows: usize, width: usize },
        Lanes(Strips),
        Slabs(Strips),
        Fragments(Strips),
    }

    struct Strips {
        widths: Vec<usize>,
        swiglu: bool,
        depth: usize,
        format: Format,
    }

    enum Format {
        F32,
        Bf16,
        F16,
        E4m3,
        Fp8,
        BlockFp8,
        Int8,
        Int8x64,
        Nvfp4,
    }
}

/// Eitri 0.1.0 recorded no limits.
fn limits_of_the_first_release() -> Limits {
    Limits {
        page_tokens: 64,
        max_rows: 2048,
        max_tree_rows: 64,
        max_picked: 64,
        max_snapshots: 4,
        max_segments: 1,
    }
}

/// Eitri 0.1.0 recorded only the name of a GPU target.
fn gpu_needs_of_the_first_release(target: &str) -> Option<GpuNeeds> {
    match target {
        "thor" => Some(GpuNeeds { min_sm: 110, max_sm: Some(110), min_driver: 13_000 }),
        "sm80" => Some(GpuNeeds { min_sm: 80, max_sm: None, min_driver: 11_040 }),
        _ => None,
    }
}

impl Manifest {
    pub fn upgrade(mut self) -> live::Manifest {
        if self.device.gpu.is_none() {
            self.device.gpu = gpu_needs_of_the_first_release(&self.device.target);
        }
        self.convert()
    }
}

impl Convert<live::ChatInfo> for ChatInfo {
    fn convert(self) -> live::ChatInfo {
        live::ChatInfo { template: self.template, bos_token: self.bos_token, eos_token: self.eos_token }
    }
}

impl Convert<ChatInfo> for live::ChatInfo {
    /// A runner finds the dialect in the template. The field stays, with the values that Eitri 0.1.0 gave it.
    fn convert(self) -> ChatInfo {
        let tool_calls = match self.template.as_deref() {
            Some(template) if template.contains("<function=") => Some(ToolCallDialect::QwenXml),
            Some(template) if template.contains("<tool_call>") => Some(ToolCallDialect::HermesJson),
            _ => None,
        };
        ChatInfo { template: self.template, bos_token: self.bos_token, eos_token: self.eos_token, tool_calls }
    }
}

twins!(struct Manifest {
    compiler, requires, limits, model, device, roofline, formats, ir, definition, weights, kernels, entries, checks,
    shortlist,
});
twins!(struct Shortlist { head, layout, places });
twins!(struct Limits { page_tokens, max_rows, max_tree_rows, max_picked, max_snapshots, max_segments });
twins!(struct Span { offset, len });
twins!(struct ModelInfo { name, revision, vocabulary, max_context, stop_tokens, sampling, tokenizer, chat, vision });
twins!(struct Vision { token, patch_side, frames, min_pixels, max_pixels, mean, deviation });
twins!(struct SamplingDefaults {
    temperature, top_k, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, do_sample,
});
twins!(struct DeviceNeeds { target, architecture, features, gpu });
twins!(struct GpuNeeds { min_sm, max_sm, min_driver });
twins!(struct Roofline { device, gigabytes_per_second, launch_microseconds });
twins!(struct Kernel { name, ir, fusions, code, entry_offset, schedule, cubins });
twins!(enum Schedule { Cpu { grid, scratch_bytes }, Gpu { max_blocks, threads, shared_bytes, tensor_teraflops } });
twins!(struct Grid { extent, tile_rows, tasks_per_tile });
twins!(
    enum Extent {
        Rows,
        Picked,
        Groups,
    }
);
twins!(struct Cubin { architecture, code, registers, spill_bytes });
twins!(struct Entry { name, first_kv_index, states, plans, commit, deferred_commit });
twins!(enum StateLayout { Paged { page_bytes }, Slotted { log_bytes, slot_bytes }, Shared { bytes } });
twins!(struct Plan { max_rows, arena_bytes, inputs, outputs, launches });
twins!(struct Port { offset, row_bytes, words, extent });
twins!(struct Launch { kernel, args, prefetch });
twins!(
    enum Arg {
        Descriptor,
        Weights(span),
        Arena(offset),
        State(index),
    }
);
twins!(struct Check { ir, weights, entry });
twins!(struct Packed { layout, leaves });
twins!(enum WeightLayout {
    Columns { rows, columns }, Table { rows, width }, Lanes(strips), Slabs(strips), Fragments(strips),
});
twins!(struct Strips { widths, swiglu, depth, format });
twins!(
    enum Format {
        F32,
        Bf16,
        F16,
        E4m3,
        Fp8,
        BlockFp8,
        Int8,
        Int8x64,
        Nvfp4,
    }
);

impl Convert<Op> for Leaf {
    fn convert(self) -> Op {
        match self {
            Self::Weight { name } => Op::Weight { name },
            Self::Constant { value } => Op::Constant { value },
        }
    }
}

impl Convert<Leaf> for Op {
    fn convert(self) -> Leaf {
        match self {
            Self::Weight { name } => Leaf::Weight { name },
            Self::Constant { value } => Leaf::Constant { value },
            other => unreachable!("`{}` is not a leaf, so it is never packed", other.name()),
        }
    }
}
