//! `inspect`: what an artifact holds, for people or as JSON.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use eitri_ir::Module;
use eitri_ir::artifact::{Arg, Artifact, Entry, Kernel, Launch, Plan, StateLayout};
use eitri_ir::step::PAGE_TOKENS;
use serde::Serialize;

#[derive(Args)]
pub struct Inspect {
    /// The artifact to describe
    pub artifact: PathBuf,
    /// Print JSON, with every launch of every plan
    #[arg(long)]
    json: bool,
    /// Write the model's IR and each kernel's into this folder
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
}

/// Scripts read this as JSON, so fields may only be added.
#[derive(Serialize)]
struct Report {
    model: String,
    revision: Option<String>,
    compiler: String,
    target: String,
    architecture: String,
    features: Vec<String>,
    formats: String,
    file_bytes: usize,
    vocabulary: usize,
    max_context: usize,
    kernels: Vec<KernelReport>,
    entries: Vec<EntryReport>,
}

#[derive(Serialize)]
struct KernelReport {
    name: String,
    results: Vec<String>,
    code_bytes: usize,
}

#[derive(Serialize)]
struct EntryReport {
    name: String,
    kv_bytes_per_token: usize,
    recurrent_bytes: usize,
    plans: Vec<PlanReport>,
}

#[derive(Serialize)]
struct PlanReport {
    max_rows: usize,
    arena_bytes: usize,
    launches: Vec<LaunchReport>,
}

#[derive(Serialize)]
struct LaunchReport {
    kernel: usize,
    weight_bytes: usize,
}

impl Inspect {
    pub fn run(&self, path: &Path) -> Result<()> {
        let artifact = Artifact::open(path)?;
        if let Some(folder) = &self.emit {
            emit(&artifact, folder).with_context(|| format!("cannot write into {}", folder.display()))?;
        }
        let (report, out) = (Report::of(&artifact)?, &mut io::stdout().lock());
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?
        } else {
            report.print(out)?
        }
        Ok(())
    }
}

fn emit(artifact: &Artifact, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("model.ir"), artifact.bytes(artifact.manifest.ir))?;
    let mut kernels = artifact.manifest.kernels.iter().enumerate();
    kernels.try_for_each(|(index, kernel)| {
        fs::write(folder.join(format!("{index:02}-{}.ir", kernel.name)), &kernel.ir)
    })
}

impl Report {
    fn of(artifact: &Artifact) -> Result<Self> {
        let manifest = artifact.manifest.clone();
        Ok(Self {
            kernels: manifest.kernels.iter().map(KernelReport::of).collect::<Result<_>>()?,
            entries: manifest.entries.iter().map(EntryReport::of).collect(),
            model: manifest.model.name,
            revision: manifest.model.revision,
            compiler: manifest.compiler,
            target: manifest.device.target,
            architecture: manifest.device.architecture,
            features: manifest.device.features,
            formats: manifest.formats,
            file_bytes: artifact.file_bytes(),
            vocabulary: manifest.model.vocabulary,
            max_context: manifest.model.max_context,
        })
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let revision = self.revision.as_ref().map(|commit| format!(" at {commit}")).unwrap_or_default();
        writeln!(out, "model    {}{revision}", self.model)?;
        writeln!(out, "limits   {} token ids, {} positions", self.vocabulary, self.max_context)?;
        writeln!(out, "formats  {}", self.formats)?;
        writeln!(out, "target   {}: {} with {}", self.target, self.architecture, self.features.join(" "))?;
        writeln!(out, "file     {} by {}, checksum verified", size(self.file_bytes), self.compiler)?;
        for entry in &self.entries {
            let (kv, recurrent) = (size(entry.kv_bytes_per_token), size(entry.recurrent_bytes));
            writeln!(out, "\n@{}: {kv} of KV a token, {recurrent} of recurrent state", entry.name)?;
            entry.plans.iter().try_for_each(|plan| self.print_plan(plan, out))?;
        }
        Ok(())
    }

    fn print_plan(&self, plan: &PlanReport, out: &mut impl Write) -> io::Result<()> {
        let PlanReport { max_rows, arena_bytes, launches } = plan;
        writeln!(
            out,
            "\n  up to {max_rows} rows: {} launches, {} of activations",
            launches.len(),
            size(*arena_bytes)
        )?;
        writeln!(out, "  {:<26} {:>8} {:>10}  results", "kernel", "launches", "weights")?;
        let mut seen = HashSet::new();
        for index in launches.iter().map(|launch| launch.kernel).filter(|&kernel| seen.insert(kernel)) {
            let own = || launches.iter().filter(|launch| launch.kernel == index);
            let (KernelReport { name, results, .. }, weights) =
                (&self.kernels[index], own().map(|launch| launch.weight_bytes).sum());
            writeln!(
                out,
                "  {index:02} {name:<23} {:>8} {:>10}  {}",
                own().count(),
                size(weights),
                results.join(", ")
            )?;
        }
        Ok(())
    }
}

impl KernelReport {
    fn of(kernel: &Kernel) -> Result<Self> {
        let module: Module =
            kernel.ir.parse().with_context(|| format!("cannot read the IR of `{}`", kernel.name))?;
        let results =
            module.functions.iter().flat_map(|op| op.types(&op.results)).map(|ty| ty.to_string()).collect();
        Ok(Self { name: kernel.name.clone(), results, code_bytes: kernel.code.len })
    }
}

impl EntryReport {
    fn of(entry: &Entry) -> Self {
        let (mut kv_bytes_per_token, mut recurrent_bytes) = (0, 0);
        for state in &entry.states {
            match state {
                StateLayout::Paged { page_bytes } => kv_bytes_per_token += page_bytes / PAGE_TOKENS,
                StateLayout::Slotted { slot_bytes, .. } => recurrent_bytes += slot_bytes,
            }
        }
        Self {
            name: entry.name.clone(),
            kv_bytes_per_token,
            recurrent_bytes,
            plans: entry.plans.iter().map(PlanReport::of).collect(),
        }
    }
}

impl PlanReport {
    fn of(plan: &Plan) -> Self {
        let mut previous: &[Arg] = &[];
        let report = |launch: &'_ Launch, is_later_stage: bool| {
            // Merged weights are named once for each part, and again by an op's later stages.
            let mut spans: Vec<_> = launch
                .args
                .iter()
                .filter_map(|arg| if let Arg::Weights(span) = arg { Some(span) } else { None })
                .collect();
            spans.dedup();
            LaunchReport {
                kernel: launch.kernel,
                weight_bytes: if is_later_stage { 0 } else { spans.iter().map(|span| span.len).sum() },
            }
        };
        let launches = plan
            .launches
            .iter()
            .map(|launch| report(launch, std::mem::replace(&mut previous, &launch.args) == launch.args));
        Self { max_rows: plan.max_rows, arena_bytes: plan.arena_bytes, launches: launches.collect() }
    }
}

fn size(bytes: usize) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}
