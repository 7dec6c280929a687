//! The facts that `inspect` shows. Scripts read them as JSON, so fields may only be added.

use anyhow::Result;
use eitri_chat::{ChatTemplate, Dialect};
use eitri_engine::{LoadOptions, Sizing};
use eitri_ir::artifact::{Arg, Artifact, Entry, Launch, Limits, Plan, Roofline, Schedule, StateLayout};

use serde::Serialize;

use eitri_ir::cost::{KernelOp, StepSize};

#[derive(Serialize)]
pub struct Report {
    pub model: String,
    pub revision: Option<String>,
    pub compiler: String,
    pub target: String,
    pub architecture: String,
    pub features: Vec<String>,
    pub formats: String,
    pub file_bytes: usize,
    pub has_weights: bool,
    pub vocabulary: usize,
    pub max_context: usize,
    /// The context that `serve` has without flags, and the memory that it takes once its cache is full.
    pub default_context: usize,
    pub memory_bytes: usize,
    /// The most tokens that `serve` gives an image without flags. There is none without a vision tower.
    pub default_image_tokens: Option<usize>,
    /// There is none without a usable chat template.
    pub tool_dialect: Option<Dialect>,
    /// The tokens before the steps that are costed.
    pub context: usize,
    pub roofline: Option<Roofline>,
    pub kernels: Vec<KernelReport>,
    pub entries: Vec<EntryReport>,
}

#[derive(Serialize)]
pub struct KernelReport {
    pub name: String,
    pub results: Vec<String>,
    pub fusions: Vec<String>,
    pub code_bytes: usize,
    pub threads: Option<usize>,
    pub shared_bytes: Option<usize>,
    pub cubins: Vec<CubinReport>,
}

#[derive(Serialize)]
pub struct CubinReport {
    pub architecture: String,
    pub registers: usize,
    pub spill_bytes: usize,
}

#[derive(Serialize)]
pub struct EntryReport {
    pub name: String,
    pub kv_bytes_per_token: usize,
    pub recurrent_bytes: usize,
    pub plans: Vec<PlanReport>,
}

#[derive(Serialize)]
pub struct PlanReport {
    pub max_rows: usize,
    pub arena_bytes: usize,
    pub bytes_moved: usize,
    pub modelled_ms: Option<f64>,
    pub launches: Vec<LaunchReport>,
}

#[derive(Serialize)]
pub struct LaunchReport {
    pub kernel: usize,
    pub weight_bytes: usize,
    pub bytes_moved: usize,
    pub modelled_ms: Option<f64>,
}

impl Report {
    pub fn of(artifact: &Artifact, context: usize) -> Result<Self> {
        let manifest = artifact.manifest.clone();
        let kernels = KernelOp::all(&artifact.manifest.kernels)?;
        let costing = Costing {
            kernels: &kernels,
            roofline: artifact.manifest.roofline.as_ref(),
            limits: manifest.limits,
            context,
        };
        let sizing = Sizing::of(&manifest, &LoadOptions::default())?;
        let template = manifest.model.chat.as_ref().and_then(|chat| ChatTemplate::new(chat, None).ok());
        Ok(Self {
            kernels: kernels.iter().map(KernelReport::of).collect(),
            entries: manifest.entries.iter().map(|entry| costing.entry(entry)).collect(),
            model: manifest.model.name,
            revision: manifest.model.revision,
            compiler: manifest.compiler,
            target: manifest.device.target,
            architecture: manifest.device.architecture,
            features: manifest.device.features,
            formats: manifest.formats,
            file_bytes: artifact.file().len(),
            has_weights: manifest.weights.is_some(),
            vocabulary: manifest.model.vocabulary,
            max_context: manifest.model.max_context,
            default_context: sizing.context,
            memory_bytes: sizing.memory_bytes,
            default_image_tokens: manifest.model.vision.map(|_| sizing.image_tokens),
            tool_dialect: template.map(|template| template.dialect),
            context,
            roofline: manifest.roofline,
        })
    }
}

impl KernelReport {
    fn of(KernelOp { kernel, signature }: &KernelOp) -> Self {
        let (threads, shared_bytes) = match kernel.schedule {
            Schedule::Gpu { threads, shared_bytes, .. } => (Some(threads), Some(shared_bytes)),
            Schedule::Cpu { .. } => (None, None),
        };
        let cubins = kernel.cubins.iter().map(|cubin| CubinReport {
            architecture: cubin.architecture.clone(),
            registers: cubin.registers,
            spill_bytes: cubin.spill_bytes,
        });
        Self {
            name: kernel.name.clone(),
            results: signature.outputs.iter().map(ToString::to_string).collect(),
            fusions: kernel.fusions.clone(),
            code_bytes: kernel.code.len,
            threads,
            shared_bytes,
            cubins: cubins.collect(),
        }
    }
}

struct Costing<'a> {
    kernels: &'a [KernelOp<'a>],
    roofline: Option<&'a Roofline>,
    limits: Limits,
    context: usize,
}

impl Costing<'_> {
    fn entry(&self, entry: &Entry) -> EntryReport {
        let mut kv_bytes_per_token = 0;
        let mut recurrent_bytes = 0;
        for state in &entry.states {
            match state {
                StateLayout::Paged { page_bytes } => {
                    kv_bytes_per_token += page_bytes / self.limits.page_tokens
                }
                StateLayout::Slotted { slot_bytes, .. } => recurrent_bytes += slot_bytes,
                StateLayout::Shared { .. } => {}
            }
        }
        let plans = entry.plans.iter().map(|plan| self.plan(plan)).collect();
        EntryReport { name: entry.name.clone(), kv_bytes_per_token, recurrent_bytes, plans }
    }

    /// Reports on a step that fills the plan. That is a tree whose rows all ask for logits, or else a prefill
    /// chunk.
    fn plan(&self, plan: &Plan) -> PlanReport {
        let rows = plan.max_rows;
        let step = if rows <= self.limits.max_tree_rows {
            StepSize::tree(rows, self.context)
        } else {
            StepSize::chain(rows, self.context)
        };
        let launches: Vec<LaunchReport> =
            plan.launches.iter().map(|launch| self.launch(launch, step)).collect();
        PlanReport {
            max_rows: rows,
            arena_bytes: plan.arena_bytes,
            bytes_moved: launches.iter().map(|launch| launch.bytes_moved).sum(),
            modelled_ms: self.roofline.map(|_| launches.iter().filter_map(|launch| launch.modelled_ms).sum()),
            launches,
        }
    }

    fn launch(&self, launch: &Launch, step: StepSize) -> LaunchReport {
        let kernel = &self.kernels[launch.kernel];
        let mut spans: Vec<_> = launch
            .args
            .iter()
            .filter_map(|arg| if let Arg::Weights(span) = arg { Some(span) } else { None })
            .collect();
        // Merged weights are named once for each part.
        spans.dedup();
        LaunchReport {
            kernel: launch.kernel,
            weight_bytes: if kernel.is_main_stage() { spans.iter().map(|span| span.len).sum() } else { 0 },
            bytes_moved: kernel.work(step).bytes,
            modelled_ms: self.roofline.map(|roofline| kernel.modelled_seconds(step, roofline) * 1e3),
        }
    }
}
