//! What `verify` found, as a table and as JSON. Scripts read the JSON, so its fields may only be added to.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use eitri_device::verify::{Finding, Options};
use eitri_device::{Code, Device, Failure, Probes};
use eitri_ir::cost::KernelOp;
use eitri_ir::human_bytes;
use serde::{Deserialize, Serialize};

use crate::printable::on_one_line;

#[derive(Serialize, Deserialize)]
pub struct Report {
    model: String,
    target: String,
    formats: String,
    compiler: String,
    runner: String,
    device: String,
    cache_bytes: Option<usize>,
    probes: Option<Probes>,
    seed: u64,
    context: usize,
    pub kernels: Vec<Row>,
    /// How many of the artifact's kernels have no row.
    unchecked: usize,
    passed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub kernel: usize,
    name: String,
    shape: String,
    loaded_from: Option<Code>,
    verdict: Verdict,
    /// What stopped the GPU.
    failure: Option<String>,
    /// There are none if its check did not end.
    figures: Option<Figures>,
}

#[derive(Serialize, Deserialize)]
struct Figures {
    rows: usize,
    /// It is the largest f32 if a result was not a number.
    error: f32,
    repeats: usize,
    time_us: f64,
    bytes: usize,
    fits_cache: bool,
}

/// Of several faults, a kernel gets the one that is listed first.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Fault,
    Hung,
    /// Another kernel of its check stopped the GPU.
    Untried,
    Wrong,
    Varies,
    Inexact,
    Ok,
}

impl Verdict {
    /// Its word in the table.
    fn word(self) -> &'static str {
        match self {
            Self::Fault => "FAULT",
            Self::Hung => "HUNG",
            Self::Untried => "untried",
            Self::Wrong => "WRONG",
            Self::Varies => "VARIES",
            Self::Inexact => "INEXACT",
            Self::Ok => "ok",
        }
    }

    fn meaning(self) -> &'static str {
        match self {
            Self::Fault => "it stopped the GPU",
            Self::Hung => "it did not end within --deadline",
            Self::Untried => "another kernel of its check stopped the GPU",
            Self::Wrong => "its results are not the interpreter's",
            Self::Varies => "the same step gave other bits when it was repeated",
            Self::Inexact => {
                "a tree or a forest had other bits than plain decoding, so drafts could change replies"
            }
            Self::Ok => "it passed",
        }
    }
}

impl Report {
    pub fn start(device: &Device, options: Options) -> Result<Self> {
        let manifest = &device.artifact.manifest;
        Ok(Self {
            model: manifest.model.name.clone(),
            target: manifest.device.target.clone(),
            formats: manifest.formats.clone(),
            compiler: manifest.compiler.clone(),
            runner: format!("eitri {} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH),
            device: device.name(),
            cache_bytes: device.cache_bytes(),
            probes: device.probes()?,
            seed: options.seed,
            context: options.context.min(manifest.model.max_context),
            kernels: vec![],
            unchecked: 0,
            passed: false,
        })
    }

    pub fn has(&self, kernel: usize) -> bool {
        self.kernels.iter().any(|row| row.kernel == kernel)
    }

    /// It takes the place of any earlier row for its kernel.
    pub fn record(&mut self, row: Row) {
        self.kernels.retain(|earlier| earlier.kernel != row.kernel);
        self.kernels.push(row);
    }

    pub fn finish(&mut self, all_kernels: usize) {
        self.unchecked = all_kernels - self.kernels.len();
        self.passed = self.unchecked == 0 && self.failed().count() == 0;
    }

    fn failed(&self) -> impl Iterator<Item = &Row> {
        self.kernels.iter().filter(|row| row.has_failed())
    }

    pub fn judge(&self) -> Result<()> {
        let failed: Vec<String> = self
            .failed()
            .map(|row| format!("{:03} {} ({})", row.kernel, row.name, row.verdict.word()))
            .collect();
        ensure!(
            failed.is_empty(),
            "{} of {} kernels are wrong on this device: {}; do not serve with it, and please send us the report that --json gives",
            failed.len(),
            self.kernels.len() + self.unchecked,
            failed.join(", ")
        );
        ensure!(
            self.passed,
            "the artifact has no check for {} of its kernels; compile it again",
            self.unchecked
        );
        Ok(())
    }

    pub fn write_head(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { model, target, compiler, formats, device, .. } = self;
        let model = on_one_line(model);
        writeln!(out, "artifact {model} for {target} by {compiler}, checksum verified")?;
        writeln!(out, "formats  {formats}\ndevice   {device}")?;
        if let Some(Probes { driver, memory_gb_per_s, l2_gb_per_s, launch_gap_us, wait_us }) = &self.probes {
            writeln!(out, "driver   for CUDA {driver}")?;
            writeln!(
                out,
                "reading  {memory_gb_per_s:.1} GB/s from memory, {l2_gb_per_s:.1} GB/s from the L2 cache"
            )?;
            writeln!(
                out,
                "launches {launch_gap_us:.2} us apart in a graph; {wait_us:.0} us to start one and wait for it"
            )?;
        }
        writeln!(
            out,
            "\n{:<26} {:>5} {:>8} {:>7} {:>10} {:>8}   shape",
            "kernel", "rows", "error", "", "time (us)", "GB/s"
        )
    }

    pub fn write_foot(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nerror is the root mean square, relative to the interpreter's results")?;
        if let Some(bytes) = self.cache_bytes {
            writeln!(
                out,
                "* what it moves fits the cache of {}, so this is not memory's speed",
                human_bytes(bytes)
            )?;
        }
        let mut explained = vec![Verdict::Ok];
        for Row { verdict, .. } in &self.kernels {
            if !explained.contains(verdict) {
                writeln!(out, "{}: {}", verdict.word(), verdict.meaning())?;
                explained.push(*verdict);
            }
        }
        for (code, source) in [
            (Code::Cubin, "cubins"),
            (Code::Ptx, "PTX, since the artifact has no cubins for this GPU"),
            (Code::PtxAfterRefusedCubin, "PTX, since the driver refused their cubins"),
        ] {
            match self.kernels.iter().filter(|row| row.loaded_from == Some(code)).count() {
                0 => {}
                count => writeln!(out, "{count} kernels were loaded from {source}")?,
            }
        }
        if self.passed {
            let repeats =
                self.kernels.iter().filter_map(|row| Some(row.figures.as_ref()?.repeats)).min().unwrap_or(0);
            let deep = match self.context {
                0 => String::new(),
                tokens => format!("; attention ran after {tokens} tokens too"),
            };
            writeln!(out, "trees and forests have the bits of plain decoding{deep}")?;
            if repeats > 0 {
                writeln!(out, "each check gave the same bits in {repeats} or more repeats")?;
            }
            writeln!(out, "all {} kernels match the interpreter", self.kernels.len())?;
        }
        Ok(())
    }
}

impl Row {
    pub fn has_failed(&self) -> bool {
        !matches!(self.verdict, Verdict::Ok | Verdict::Untried)
    }

    pub fn of(device: &Device, kernels: &[KernelOp], finding: &Finding) -> Self {
        let Finding { kernel, rows, bytes, difference, is_inexact, varies, repeats, time } = *finding;
        let verdict = if difference.is_wrong {
            Verdict::Wrong
        } else if varies {
            Verdict::Varies
        } else if is_inexact {
            Verdict::Inexact
        } else {
            Verdict::Ok
        };
        let figures = Figures {
            rows,
            error: difference.error.min(f32::MAX),
            repeats,
            time_us: time.unwrap_or_default().as_secs_f64() * 1e6,
            bytes,
            fits_cache: bytes > 0 && device.cache_bytes().is_some_and(|cache| bytes <= cache),
        };
        Self { verdict, figures: Some(figures), ..Self::unfinished(device, kernels, kernel, None) }
    }

    /// The row of a kernel whose check stopped the GPU, with the failure if it is to blame.
    pub fn unfinished(
        device: &Device,
        kernels: &[KernelOp],
        kernel: usize,
        failure: Option<&Failure>,
    ) -> Self {
        Self {
            kernel,
            name: kernels[kernel].kernel.name.clone(),
            shape: kernels[kernel].shape(),
            loaded_from: device.code_of(kernel),
            verdict: match failure {
                Some(Failure::Fault(_)) => Verdict::Fault,
                Some(Failure::Hang(_)) => Verdict::Hung,
                Some(Failure::Overwritten(_)) | None => Verdict::Untried,
            },
            failure: failure.map(Failure::cause),
            figures: None,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, name, shape, .. } = self;
        let verdict = self.verdict.word();
        write!(f, "{kernel:03} {name:<22} ")?;
        let Some(Figures { rows, error, time_us, bytes, fits_cache, .. }) = self.figures else {
            return write!(f, "{verdict:>22} {:<20}  {shape}", self.failure.as_deref().unwrap_or(""));
        };
        let rate = if bytes > 0 { format!("{:.2}", bytes as f64 / time_us / 1e3) } else { "-".into() };
        let mark = if fits_cache { '*' } else { ' ' };
        write!(f, "{rows:>5} {error:>8.1e} {verdict:>7} {time_us:>10.1} {rate:>8}{mark}  {shape}")
    }
}
