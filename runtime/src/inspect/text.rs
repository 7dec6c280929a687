//! The report as tables for a terminal.

use std::collections::HashSet;
use std::io::{self, Write};

use eitri_ir::image::GROUP_PATCHES;
use eitri_ir::{ENCODE, human_bytes};

use super::report::{EntryReport, KernelReport, PlanReport, Report};
use crate::printable::on_one_line;

pub fn print(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let revision = report.revision.as_ref().map(|commit| format!(" at {commit}")).unwrap_or_default();
    let needs = [&[report.architecture.clone()][..], &report.features].concat().join(" ");
    let weights = if report.has_weights { "" } else { ", without weights" };
    let model = on_one_line(&report.model);
    writeln!(out, "model    {model}{revision}")?;
    writeln!(out, "limits   {} token ids, {} positions", report.vocabulary, report.max_context)?;
    let memory = human_bytes(report.memory_bytes);
    writeln!(out, "memory   {memory} in all, with the default context of {} tokens", report.default_context)?;
    match report.tool_dialect {
        Some(dialect) => writeln!(out, "tools    calls in {dialect}")?,
        None => writeln!(out, "tools    none, since it has no usable chat template")?,
    }
    if let Some(tokens) = report.default_image_tokens {
        writeln!(out, "images   up to {tokens} tokens each by default")?;
    }
    writeln!(out, "formats  {}", report.formats)?;
    writeln!(out, "target   {}: {needs}", report.target)?;
    writeln!(
        out,
        "file     {} by {}{weights}, checksum verified",
        human_bytes(report.file_bytes),
        report.compiler
    )?;
    if let Some(roofline) = &report.roofline {
        let device = &roofline.device;
        let rate = roofline.gigabytes_per_second;
        writeln!(
            out,
            "times    modelled, not measured: lower bounds for {device}, at {rate} GB/s and its tensor rates"
        )?;
        match &report.kernels[0].cubins[..] {
            [] => writeln!(out, "cubins   none, and so no register counts: no ptxas was found")?,
            cubins => {
                let architectures: Vec<&str> = cubins.iter().map(|cubin| &cubin.architecture[..]).collect();
                writeln!(out, "cubins   {}", architectures.join(" "))?
            }
        }
    }
    for entry in &report.entries {
        if entry.name == ENCODE {
            print_tower(report, entry, out)?;
            continue;
        }
        let kv = human_bytes(entry.kv_bytes_per_token);
        let recurrent = human_bytes(entry.recurrent_bytes);
        writeln!(out, "\n@{}: {kv} of KV a token, {recurrent} of recurrent state", entry.name)?;
        for plan in entry.plans.iter() {
            print_plan(report, plan, out)?;
        }
    }
    Ok(())
}

/// Its plans differ only in their memory, so the one that is used by default stands for all.
fn print_tower(report: &Report, entry: &EntryReport, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "\n@{}: the vision tower, whose rows are an image's patches", entry.name)?;
    let patches = GROUP_PATCHES * report.default_image_tokens.unwrap_or(0);
    let usual = entry.plans.iter().find(|plan| patches <= plan.max_rows);
    usual.map_or(Ok(()), |plan| print_plan(report, plan, out))
}

fn print_plan(report: &Report, plan: &PlanReport, out: &mut impl Write) -> io::Result<()> {
    let PlanReport { max_rows, arena_bytes, bytes_moved, modelled_ms, launches } = plan;
    let modelled = modelled_ms.map(|time| format!(", in {time:.2} ms (modelled)")).unwrap_or_default();
    writeln!(
        out,
        "\n  up to {max_rows} rows: {} launches, {} of activations",
        launches.len(),
        human_bytes(*arena_bytes)
    )?;
    writeln!(
        out,
        "  {max_rows} rows after {} tokens move {}{modelled}",
        report.context,
        human_bytes(*bytes_moved)
    )?;
    let mut line = |name: &str,
                    [launches, weights, moved]: [&str; 3],
                    [time, registers, shared]: [&str; 3],
                    rest: &str| {
        let on_gpu =
            modelled_ms.map(|_| format!(" {time:>11} {registers:>9} {shared:>10}")).unwrap_or_default();
        writeln!(out, "  {name:<26} {launches:>8} {weights:>10} {moved:>10}{on_gpu}  {rest}")
    };
    line(
        "kernel",
        ["launches", "weights", "moved"],
        ["modelled ms", "registers", "shared"],
        "results (fusions)",
    )?;

    let mut seen = HashSet::new();
    for index in launches.iter().map(|launch| launch.kernel).filter(|&kernel| seen.insert(kernel)) {
        let own = || launches.iter().filter(|launch| launch.kernel == index);
        let KernelReport { name, results, fusions, shared_bytes, cubins, .. } = &report.kernels[index];
        let [weights, moved] =
            [own().map(|launch| launch.weight_bytes).sum(), own().map(|launch| launch.bytes_moved).sum()]
                .map(human_bytes);
        let time = format!("{:.3}", own().filter_map(|launch| launch.modelled_ms).sum::<f64>());
        let registers =
            cubins.iter().map(|cubin| cubin.registers).max().map_or("-".into(), |most| most.to_string());
        let fusions = if fusions.is_empty() { String::new() } else { format!(" ({})", fusions.join(", ")) };
        line(
            &format!("{index:03} {name}"),
            [&own().count().to_string(), &weights, &moved],
            [&time, &registers, &human_bytes(shared_bytes.unwrap_or(0))],
            &(results.join(", ") + &fusions),
        )?;
    }
    Ok(())
}
