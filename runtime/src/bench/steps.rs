//! Times the model's steps on the device, with no server, cache or drafter around them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use eitri_device::{Capacity, Device, Part, Program, Sequence};
use eitri_ir::cost::{KernelOp, StepSize};
use eitri_ir::layout::Strips;
use eitri_ir::step::{MAX_TREE_ROWS, Output, PAGE_TOKENS, Step};
use eitri_ir::{DRAFT, STEP};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::draft_pass::DraftPass;
use super::step_report::{AtDepth, KernelTime, Profile, Report, Verification};

/// A measurement is repeated until it has taken this long, or this often.
const BUDGET: Duration = Duration::from_millis(700);
const MAX_REPEATS: usize = 100;

pub struct Options {
    /// The depths are in rising order.
    pub depths: Vec<usize>,
    pub prefill_tokens: usize,
    pub clients: usize,
    pub profiles: bool,
}

pub fn run(device: &Device, options: &Options) -> Result<Report> {
    let manifest = &device.artifact.manifest;
    let Options { depths, prefill_tokens, clients, profiles } = options;
    ensure!(
        *clients <= manifest.limits.max_segments,
        "the artifact's kernels take one sequence a step; compile it again to measure --clients"
    );
    let positions = depths.last().unwrap_or(&0) + MAX_TREE_ROWS.max(*prefill_tokens);
    let bandwidth = device.bandwidth()?;
    let peak = device.integer_peak();
    let mut bench = Bench::new(device, positions, *clients)?;
    let mut report = Report {
        model: manifest.model.name.clone(),
        formats: manifest.formats.clone(),
        device: device.name(),
        random_weights: manifest.weights.is_none(),
        bandwidth_gb_per_s: bandwidth / 1e9,
        integer_peak_gmac_per_s: peak.map(|peak| peak / 1e9),
        prefill_tokens: *prefill_tokens,
        clients: *clients,
        depths: vec![],
        rows: vec![],
        profiles: vec![],
    };
    let mut filled = 0;
    for &depth in depths {
        log::info!("measuring after {depth} tokens");
        // The pages are filled first. Unwritten ones would all map to one page of zeros, which stays in the
        // CPU's cache.
        bench.prefill(filled, depth - filled)?;
        bench.copy_to_clients(depth)?;
        filled = depth;
        let [prefill] = medians(|_| bench.prefill(depth, *prefill_tokens))?;
        let decoding = bench.chain(depth, 1);
        let [decode] = medians(|_| bench.step(&decoding))?;
        let [together] = if *clients == 1 { [decode] } else { medians(|_| bench.forest(&decoding))? };
        let passes = bench.mtp.as_mut().map(|mtp| mtp.time_passes(&bench.pages[0], &decoding)).transpose()?;
        report.depths.push(AtDepth {
            depth,
            prefill_tokens_per_s: *prefill_tokens as f64 / prefill,
            decode_tokens_per_s: decode.recip(),
            decode_gb_per_s: bench.bytes_of(&decoding) as f64 / decode / 1e9,
            clients_tokens_per_s: *clients as f64 / together,
            draft_pass_ms: passes.map(|seconds| 1e3 * seconds.usual),
            full_draft_pass_ms: passes.map(|seconds| 1e3 * seconds.with_whole_head),
        });
        if report.rows.is_empty() {
            report.rows = bench.verifications(depth)?;
        }
        if *profiles {
            let chunk = bench.chain(depth, bench.program.max_rows().min(*prefill_tokens));
            for step in [&decoding, &bench.draft(depth, 8), &chunk] {
                report.profiles.push(bench.profile(step, 1, peak)?);
            }
            if *clients > 1 {
                report.profiles.push(bench.profile(&decoding, *clients, peak)?);
            }
        }
    }
    Ok(report)
}

/// The seconds that each of `N` jobs takes. They take turns, so that a busy moment hits them alike.
pub(super) fn medians<const N: usize>(mut job: impl FnMut(usize) -> Result<()>) -> Result<[f64; N]> {
    let started = Instant::now();
    let mut samples = [const { Vec::new() }; N];
    while samples[0].len() < MAX_REPEATS && started.elapsed() < BUDGET * N as u32 {
        for (index, samples) in samples.iter_mut().enumerate() {
            let started = Instant::now();
            job(index)?;
            samples.push(started.elapsed());
        }
    }
    Ok(samples.map(median))
}

/// Of an even number of times, it takes the lower middle one, since a first run also pays for its memory.
fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[(times.len() - 1) / 2].as_secs_f64()
}

/// Sequences of random tokens. A step may run again at its position, since no result is used.
struct Bench<'a> {
    program: Program,
    mtp: Option<DraftPass>,
    kernels: Vec<KernelOp<'a>>,
    /// Each client has pages of its own. A lone step uses the first one's.
    pages: Vec<Vec<u32>>,
    tokens: Vec<u32>,
}

impl<'a> Bench<'a> {
    fn new(device: &'a Device, positions: usize, clients: usize) -> Result<Self> {
        let manifest = &device.artifact.manifest;
        let pages = positions.div_ceil(PAGE_TOKENS);
        let mut program =
            device.program(STEP, Capacity { pages: clients * pages, slots: clients, sequences: clients })?;
        program.want(&[Output::Top]);
        let mtp = manifest.entry(DRAFT).map(|_| DraftPass::load(device, pages)).transpose()?;
        let mut random = StdRng::seed_from_u64(0);
        Ok(Self {
            program,
            mtp,
            kernels: KernelOp::all(&manifest.kernels)?,
            pages: (0..clients)
                .map(|client| (client * pages..).take(pages).map(|page| page as u32).collect())
                .collect(),
            tokens: (0..positions)
                .map(|_| random.random_range(0..manifest.model.vocabulary as u32))
                .collect(),
        })
    }

    fn chain(&self, start: usize, rows: usize) -> Step {
        Step::chain(start, &self.tokens[start..][..rows], true)
    }

    /// A token and the guesses that follow it, all with logits.
    fn draft(&self, start: usize, rows: usize) -> Step {
        let mut step = Step { is_tree: rows > 1, ..self.chain(start, rows) };
        for row in step.rows.iter_mut() {
            row.wants_logits = true;
        }
        step
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        self.program.step(Sequence::new(&self.pages[0], 0), step, &[])?;
        self.program.commit(&[step.rows.len() - 1])
    }

    /// Each client takes the same step.
    fn forest(&mut self, step: &Step) -> Result<()> {
        self.program.run(&parts(&self.pages, step), &[], None)
    }

    /// Gives each further client a copy of the first one's pages for `len` tokens.
    fn copy_to_clients(&mut self, len: usize) -> Result<()> {
        for own in &self.pages[1..] {
            for (&from, &to) in self.pages[0].iter().zip(own).take(len.div_ceil(PAGE_TOKENS)) {
                self.program.copy_page(from, to)?;
            }
        }
        Ok(())
    }

    fn prefill(&mut self, start: usize, count: usize) -> Result<()> {
        let end = start + count;
        let chunk = self.program.max_rows();
        for first in (start..end).step_by(chunk) {
            self.step(&Step::chain(
                first,
                &self.tokens[first..end.min(first + chunk)],
                first + chunk >= end,
            ))?;
        }
        Ok(())
    }

    /// `step` must be the last that ran.
    fn bytes_of(&self, step: &Step) -> usize {
        self.program
            .plan()
            .launches
            .iter()
            .map(|launch| self.kernels[launch.kernel].work(StepSize::of(step)).bytes)
            .sum()
    }

    fn verifications(&mut self, depth: usize) -> Result<Vec<Verification>> {
        const SIZES: [usize; 7] = [1, 2, 4, 8, 16, 32, MAX_TREE_ROWS];
        let steps = SIZES.map(|rows| self.draft(depth, rows));
        let times: [f64; SIZES.len()] = medians(|index| self.step(&steps[index]))?;
        Ok(SIZES
            .into_iter()
            .zip(times)
            .map(|(rows, seconds)| Verification { rows, ms: 1e3 * seconds })
            .collect())
    }

    fn profile(&mut self, step: &Step, clients: usize, peak: Option<f64>) -> Result<Profile> {
        let size = StepSize::of(step).times(clients);
        let mut passes = vec![];
        medians::<1>(|_| {
            passes.push(self.program.time_launches(&parts(&self.pages[..clients], step))?);
            Ok(())
        })?;
        let mut totals = BTreeMap::<usize, Vec<f64>>::new();
        for (index, launch) in self.program.plan().launches.iter().enumerate() {
            totals
                .entry(launch.kernel)
                .or_default()
                .push(median(passes.iter().map(|pass| pass[index]).collect()));
        }
        let summary = |(kernel, times): (usize, Vec<f64>)| {
            let launched = &self.kernels[kernel];
            let seconds = times.iter().sum::<f64>();
            let multiply_adds = times.len() * launched.work(size).operations / 2;
            let multiplies_integers = launched.is_main_stage()
                && Strips::of(&launched.signature).is_some()
                && launched.signature.inputs[0].format().has_blocks();
            KernelTime {
                kernel,
                name: launched.kernel.name.clone(),
                shape: launched.shape(),
                launches: times.len(),
                ms: 1e3 * seconds,
                gb_per_s: (times.len() * launched.work(size).bytes) as f64 / seconds / 1e9,
                share_of_peak: peak
                    .filter(|_| multiplies_integers)
                    .map(|peak| multiply_adds as f64 / seconds / peak),
            }
        };
        let mut kernels: Vec<KernelTime> = totals.into_iter().map(summary).collect();
        kernels.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        Ok(Profile { depth: step.committed, rows: size.rows, clients, kernels })
    }
}

/// The same step for each client.
fn parts<'a>(pages: &'a [Vec<u32>], step: &'a Step) -> Vec<Part<'a>> {
    pages
        .iter()
        .enumerate()
        .map(|(slot, pages)| Part { sequence: Sequence::new(pages, slot), step })
        .collect()
}
