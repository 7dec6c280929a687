//! The times of the model's steps, as tables, JSON and charts.

use std::fmt;

use serde::Serialize;

use super::Chart;
use crate::printable::on_one_line;

#[derive(Serialize)]
pub struct Report {
    pub model: String,
    pub formats: String,
    pub device: String,
    /// Whether the artifact has no weights, so that random ones stood in.
    pub random_weights: bool,
    pub bandwidth_gb_per_s: f64,
    /// The billions of multiply-adds of bytes that a CPU does in a second, if it has nothing else to do.
    pub integer_peak_gmac_per_s: Option<f64>,
    pub prefill_tokens: usize,
    pub clients: usize,
    pub depths: Vec<AtDepth>,
    /// These are measured at the least depth.
    pub rows: Vec<Verification>,
    pub profiles: Vec<Profile>,
}

#[derive(Serialize)]
pub struct AtDepth {
    pub depth: usize,
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
    pub decode_gb_per_s: f64,
    /// This is for all clients together, each with a row in every step.
    pub clients_tokens_per_s: f64,
    /// One row through the MTP layer and its shortlist, or its whole head if the artifact has no shortlist.
    pub draft_pass_ms: Option<f64>,
    /// The same with the whole head, as with `--draft-head full`.
    pub full_draft_pass_ms: Option<f64>,
}

#[derive(Serialize)]
pub struct Verification {
    pub rows: usize,
    pub ms: f64,
}

#[derive(Serialize)]
pub struct Profile {
    pub depth: usize,
    pub rows: usize,
    pub clients: usize,
    /// The slowest kernel comes first.
    pub kernels: Vec<KernelTime>,
}

#[derive(Serialize)]
pub struct KernelTime {
    pub kernel: usize,
    pub name: String,
    pub shape: String,
    pub launches: usize,
    pub ms: f64,
    pub gb_per_s: f64,
    /// Only a CPU's matmuls of integers have one.
    pub share_of_peak: Option<f64>,
}

impl Report {
    pub fn charts(&self) -> Vec<Chart> {
        let by_depth = |title, rate: fn(&AtDepth) -> f64| Chart {
            title,
            axes: ["tokens of context", "tokens a second"],
            lines: vec![("", self.depths.iter().map(|at| (at.depth as f64, rate(at))).collect())],
        };
        let costs = self.rows.iter().map(|step| (step.rows as f64, step.ms)).collect();
        vec![
            by_depth("Prefill", |at| at.prefill_tokens_per_s),
            by_depth("Decode, without drafts", |at| at.decode_tokens_per_s),
            Chart { title: "Verifying a draft", axes: ["rows", "ms"], lines: vec![("", costs)] },
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, formats, device, bandwidth_gb_per_s: bandwidth, .. } = self;
        let random = if self.random_weights { "; the weights are random" } else { "" };
        let model = on_one_line(model);
        writeln!(
            f,
            "model      {model}; {formats}{random}\ndevice     {device}\nbandwidth  {bandwidth:.1} GB/s"
        )?;
        if let Some(peak) = self.integer_peak_gmac_per_s {
            writeln!(f, "peak       {peak:.0} G multiply-adds of bytes a second")?;
        }
        writeln!(f, "\n  depth  prefill tokens/s  decode tokens/s  decode GB/s  of bandwidth")?;
        for AtDepth {
            depth,
            prefill_tokens_per_s: prefill,
            decode_tokens_per_s: decode,
            decode_gb_per_s: rate,
            ..
        } in &self.depths
        {
            writeln!(
                f,
                "{depth:>7} {prefill:>17.1} {decode:>16.1} {rate:>12.1} {:>12.0}%",
                100.0 * rate / bandwidth
            )?;
        }
        if self.clients > 1 {
            writeln!(f, "\n  depth  tokens/s of {:>2} clients  of one client", self.clients)?;
            for AtDepth { depth, decode_tokens_per_s: alone, clients_tokens_per_s: together, .. } in
                &self.depths
            {
                writeln!(f, "{depth:>7} {together:>23.1} {:>13.2}x", together / alone)?;
            }
        }
        if self.depths.iter().any(|at| at.draft_pass_ms.is_some()) {
            writeln!(f, "\n  depth  ms of an MTP pass  with the whole head")?;
            for AtDepth { depth, draft_pass_ms, full_draft_pass_ms, .. } in &self.depths {
                let [usual, full] = [draft_pass_ms, full_draft_pass_ms].map(|ms| ms.unwrap_or_default());
                writeln!(f, "{depth:>7} {usual:>18.2} {full:>20.2}")?;
            }
        }
        write!(f, "\n   rows         ms  of one row")?;
        for Verification { rows, ms } in &self.rows {
            write!(f, "\n{rows:>7} {ms:>10.2} {:>10.2}x", ms / self.rows[0].ms)?;
        }
        for profile in self.profiles.iter() {
            write!(f, "\n\n{profile}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.kernels.iter().map(|kernel| kernel.ms).sum();
        let clients = if self.clients > 1 { format!(" of {} clients", self.clients) } else { String::new() };
        writeln!(f, "rows {}{clients}, depth {}: {total:.2} ms", self.rows, self.depth)?;
        write!(f, "{:<26} launches        ms  share     GB/s  of peak  shape", "kernel")?;
        for KernelTime { kernel, name, shape, launches, ms, gb_per_s, share_of_peak } in &self.kernels {
            let share = 100.0 * ms / total;
            let of_peak = share_of_peak.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
            write!(
                f,
                "\n{kernel:03} {name:<22} {launches:>8} {ms:>9.3} {share:>5.1}% {gb_per_s:>8.1} {of_peak:>8}  {shape}"
            )?;
        }
        Ok(())
    }
}
