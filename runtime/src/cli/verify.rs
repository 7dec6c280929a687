//! `verify`: every kernel of an artifact, on this device, against the interpreter.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use eitri_ir::artifact::{Artifact, Manifest};
use eitri_ir::human_bytes;

use eitri_device::Device;
use eitri_device::verify::{self, Finding, Options};
use eitri_ir::cost::KernelOp;

#[derive(Args)]
pub struct Verify {
    /// The artifact whose kernels to check; its own weights are not used
    pub artifact: PathBuf,
    /// The rows of the step that tries the prefill kernels, as far as their plan allows
    #[arg(long, value_name = "N", default_value_t = 200)]
    prefill_rows: usize,
    /// Decides the random weights, inputs and trees
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Verify {
    pub fn run(&self, path: &Path) -> Result<()> {
        let device = Device::open(Artifact::open(path)?, None)
            .with_context(|| format!("cannot run {}", path.display()))?;
        let manifest = &device.artifact.manifest;
        let out = &mut io::stdout();
        let Manifest { model, formats, compiler, .. } = manifest;
        writeln!(
            out,
            "artifact {} for {} by {compiler}, checksum verified",
            model.name, manifest.device.target
        )?;
        writeln!(out, "formats  {formats}\ndevice   {}\n", device.name())?;
        writeln!(
            out,
            "{:<26} {:>5} {:>8} {:>5} {:>10} {:>8}   shape",
            "kernel", "rows", "error", "", "time (us)", "GB/s"
        )?;

        let kernels = KernelOp::all(&manifest.kernels)?;
        let mut unseen: BTreeSet<usize> = manifest.launches().map(|launch| launch.kernel).collect();
        let total = unseen.len();
        let mut wrong = 0;
        let options = Options { prefill_rows: self.prefill_rows, seed: self.seed, takes_times: true };
        for check in &manifest.checks {
            let findings = verify::run(&device, check, options)
                .with_context(|| format!("while checking\n{}", check.ir))?;
            for finding in findings.iter().filter(|finding| unseen.remove(&finding.kernel)) {
                wrong += usize::from(finding.difference.is_wrong);
                writeln!(out, "{}", line(&kernels[finding.kernel], finding, device.cache_bytes()))?;
            }
        }
        writeln!(out, "\nerror is the root mean square, relative to the interpreter's results")?;
        if let Some(bytes) = device.cache_bytes() {
            writeln!(
                out,
                "* what it moves fits the cache of {}, so this is not memory's speed",
                human_bytes(bytes)
            )?;
        }
        ensure!(
            unseen.is_empty(),
            "the artifact has no check for {} of its kernels; compile it again",
            unseen.len()
        );
        ensure!(
            wrong == 0,
            "{wrong} of {total} kernels are wrong on this device; do not serve with it, and please report this table"
        );
        Ok(writeln!(out, "all {total} kernels match the interpreter")?)
    }
}

fn line(launched: &KernelOp, finding: &Finding, cache_bytes: Option<usize>) -> String {
    let Finding { kernel, rows, bytes, difference, time } = *finding;
    let seconds = time.unwrap_or_default().as_secs_f64();
    let verdict = if difference.is_wrong { "WRONG" } else { "ok" };
    let rate = if bytes > 0 { format!("{:.2}", bytes as f64 / seconds / 1e9) } else { "-".into() };
    let mark = if bytes > 0 && cache_bytes.is_some_and(|cache| bytes <= cache) { '*' } else { ' ' };
    let name = &launched.kernel.name;
    let error = difference.error;
    let shape = launched.shape();
    format!(
        "{kernel:03} {name:<22} {rows:>5} {error:>8.1e} {verdict:>5} {:>10.1} {rate:>8}{mark}  {shape}",
        seconds * 1e6
    )
}
