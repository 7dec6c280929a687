//! Goes through an artifact's checks and reports on each kernel.
//!
//! A GPU that has failed does no more work for its process. So after a failure this process replaces itself with
//! a fresh one, which takes over the report and goes on with the next check.

mod report;

use std::collections::BTreeSet;
use std::env;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use eitri_device::verify::{self, Options};
use eitri_device::{Device, FailedKernel, Failure};
use eitri_ir::cost::KernelOp;
use report::{Report, Row};
use serde::{Deserialize, Serialize};

const HANDOVER_VARIABLE: &str = "EITRI_VERIFY_HANDOVER";

#[derive(Serialize, Deserialize)]
struct Progress {
    report: Report,
    next_check: usize,
}

/// The table goes to `out` as it grows, since a check may take long.
pub fn run(device: &Device, options: Options, out: &mut dyn Write) -> Result<Report> {
    let manifest = &device.artifact.manifest;
    let kernels = KernelOp::all(&manifest.kernels)?;
    let Progress { mut report, next_check } = match env::var(HANDOVER_VARIABLE) {
        Ok(json) => serde_json::from_str(&json)
            .with_context(|| format!("{HANDOVER_VARIABLE} is Eitri's own; unset it"))?,
        Err(_) => {
            let report = Report::start(device, options)?;
            report.write_head(out)?;
            Progress { report, next_check: 0 }
        }
    };
    let served: BTreeSet<usize> = manifest.launches().map(|launch| launch.kernel).collect();
    for (index, check) in manifest.checks.iter().enumerate().skip(next_check) {
        let launched = check.entry.launches().map(|launch| launch.kernel);
        let launched: BTreeSet<usize> = launched.filter(|kernel| served.contains(kernel)).collect();
        let new: BTreeSet<usize> = launched.iter().copied().filter(|&kernel| !report.has(kernel)).collect();
        let names: Vec<String> =
            new.iter().map(|&kernel| format!("{kernel:03} {}", kernels[kernel].kernel.name)).collect();
        let subject = if names.is_empty() { "kernels from above".into() } else { names.join(", ") };
        log::info!("check {} of {}: {subject}", index + 1, manifest.checks.len());

        let rows: Vec<Row> = match (verify::run(device, check, options), device.failure()) {
            (Ok(findings), _) => findings.iter().map(|finding| Row::of(device, &kernels, finding)).collect(),
            (Err(_), Some(failure @ Failure::Overwritten(_))) => return Err(failure.into()),
            (Err(error), Some(failure)) => {
                let culprit = error.downcast_ref().map(|&FailedKernel(kernel)| kernel);
                let suspects = if new.is_empty() { &launched } else { &new };
                // A helper that only the check launches, or a failure that came only in a graph, puts all in doubt.
                let is_blamed =
                    |kernel| culprit.is_none_or(|culprit| culprit == kernel || !suspects.contains(&culprit));
                let row = |&kernel: &usize| {
                    Row::unfinished(device, &kernels, kernel, is_blamed(kernel).then_some(&failure))
                };
                suspects.iter().map(row).collect()
            }
            (Err(error), None) => return Err(error.context(format!("while checking\n{}", check.ir))),
        };
        for row in rows {
            // A kernel that has passed in another check may still fail in this one.
            if new.contains(&row.kernel) || (new.is_empty() && row.has_failed() && report.has(row.kernel)) {
                writeln!(out, "{row}")?;
                report.record(row);
            }
        }
        if device.failure().is_some() && index + 1 < manifest.checks.len() {
            out.flush()?;
            let progress = Progress { report, next_check: index + 1 };
            let Err(error) = hand_over(&progress);
            log::warn!("cannot go on in a fresh process: {error:#}");
            report = progress.report;
            break;
        }
    }
    report.finish(served.len());
    report.write_foot(out)?;
    Ok(report)
}

fn hand_over(progress: &Progress) -> Result<std::convert::Infallible> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(HANDOVER_VARIABLE, serde_json::to_string(progress)?);
    Err(command.exec().into())
}
