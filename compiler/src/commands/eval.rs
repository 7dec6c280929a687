//! `eval`: how far an artifact's predictions are from those of the model that it was made of.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use eitri_chat::tokenizer::Tokenizer;
use eitri_device::{Capacity, Device, Program, Sequence};
use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::step::{MAX_PICKED, Output, PAGE_TOKENS, Step};
use eitri_ir::{Format, Module, STEP};
use eitri_kernels_gen::Target;
use eitri_models::read_corpus;
use rayon::prelude::*;
use serde_json::json;

use super::cache;
use crate::passes::quantize::Precision;
use crate::{Extras, Options, Source, WeightSource, compile, host_isa, progress};

#[derive(Args)]
pub struct Eval {
    /// The unquantized model: a hub id or a checkpoint folder
    model: PathBuf,
    /// The artifact to judge
    artifact: PathBuf,
    /// The text to predict
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The tokens of a window, whose second half is scored
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..))]
    window: u32,
    /// The most windows, from the text's start
    #[arg(long, value_name = "N", default_value = "8")]
    windows: NonZero<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub fn run(&self) -> Result<()> {
        let artifact = Artifact::open(&cache::artifact_for(&self.artifact)?)?;
        let bits_per_weight = bits_per_weight(&artifact)?;
        let window = self.window as usize;
        let model = artifact.manifest.model.clone();
        let tokenizer =
            Tokenizer::from_json(artifact.bytes(
                model.tokenizer.context("the artifact has no tokenizer; compile it from a checkpoint")?,
            ))?;
        let tokens = tokenizer.encode(&read_corpus(&self.text)?, true)?;
        ensure!(
            tokens.len() >= window,
            "{} has {} tokens, and a window has {window}; give more text, or lower --window",
            self.text.display(),
            tokens.len()
        );
        ensure!(window <= model.max_context, "the model has {} positions; lower --window", model.max_context);

        let reference = reference(&self.model, &model)?;
        let has_same_tokens = reference.manifest.model.tokenizer.map(|span| reference.bytes(span))
            == model.tokenizer.map(|span| artifact.bytes(span));
        ensure!(
            has_same_tokens && reference.manifest.model.vocabulary == model.vocabulary,
            "the artifact has another vocabulary than {}; name the model that it was compiled from",
            self.model.display()
        );
        let capacity = Capacity { pages: window.div_ceil(PAGE_TOKENS), slots: 1, sequences: 1 };
        let mut programs = [
            Device::open(reference, None)?.program(STEP, capacity)?,
            Device::open(artifact, None)?.program(STEP, capacity)?,
        ];

        let windows: Vec<&[u32]> = tokens.chunks_exact(window).take(self.windows.get()).collect();
        let bar = progress::steps("scoring", windows.len());
        let mut scores = vec![];
        for window in bar.wrap_iter(windows.into_iter()) {
            score_window(&mut programs, window, &mut scores)?;
        }
        let mean = |part: fn(&Score) -> f64| scores.iter().map(part).sum::<f64>() / scores.len() as f64;
        let kl = mean(|score| score.divergence);
        let top1 = mean(|score| f64::from(score.agrees));
        let reference_perplexity = mean(|score| score.losses[0]).exp();
        let perplexity = mean(|score| score.losses[1]).exp();
        let percent = 100.0 * top1;
        let tokens = scores.len();
        let report = if self.json {
            json!({
                "kl": kl, "top1": top1, "bits_per_weight": bits_per_weight,
                "perplexity": perplexity, "reference_perplexity": reference_perplexity, "tokens": tokens,
            })
            .to_string()
        } else {
            format!(
                "KL divergence    {kl:.4}\n\
                 same top token   {percent:.1}%\n\
                 perplexity       {perplexity:.2}, against {reference_perplexity:.2}\n\
                 bits per weight  {bits_per_weight:.2}\n\
                 tokens scored    {tokens}"
            )
        };
        Ok(writeln!(io::stdout(), "{report}")?)
    }
}

/// Compiles the model for this CPU with 16 bits everywhere. The file is deleted as soon as it is mapped.
fn reference(model: &Path, judged: &ModelInfo) -> Result<Artifact> {
    let precision = Precision { weights: Format::Bf16, activations: Format::F16, kv: Format::F16 };
    let options = Options {
        precision,
        head: None,
        target: Target::Cpu(host_isa()?),
        fuse: true,
        calibrates_itself: false,
        assembles: false,
    };
    // The hub's model may have changed since the artifact was made of it.
    let is_its_origin = !model.exists() && model == Path::new(&judged.name);
    let extras = Extras { revision: judged.revision.clone().filter(|_| is_its_origin), ..Extras::default() };
    let source = Source::find_with(model, WeightSource::Checkpoint, extras)?;
    if source.load()?.checkpoint.is_some_and(|checkpoint| checkpoint.is_quantized()) {
        log::warn!("{} is quantized already, so the figures leave out what that cost", model.display());
    }
    let folder = cache::scratch_folder()?;
    let path = folder.path().join("reference.eitri");
    compile(&source, options, &path)?;
    Ok(Artifact::open(&path)?)
}

/// Divides all the bits that the artifact stores for weights by the model's parameters. A tied LM head counts
/// once.
fn bits_per_weight(artifact: &Artifact) -> Result<f64> {
    let stored = artifact
        .manifest
        .weights
        .context("the artifact was compiled with --no-weights; compile it from a checkpoint")?;
    let module: Module = artifact.text(artifact.manifest.ir).parse()?;
    let sizes = module.parameters();
    Ok(8.0 * stored.len as f64 / sizes.values().sum::<usize>() as f64)
}

/// In each pair, the reference's figure comes first.
struct Score {
    divergence: f64,
    agrees: bool,
    losses: [f64; 2],
}

fn score_window(programs: &mut [Program; 2], window: &[u32], scores: &mut Vec<Score>) -> Result<()> {
    let pages: Vec<u32> = (0..window.len().div_ceil(PAGE_TOKENS) as u32).collect();
    for program in programs.iter_mut() {
        program.set_slot(0, None)?;
    }
    for (start, tokens) in (0..).step_by(MAX_PICKED).zip(window[..window.len() - 1].chunks(MAX_PICKED)) {
        let mut step = Step::chain(start, tokens, false);
        for (position, row) in (start..).zip(&mut step.rows) {
            row.wants_logits = position >= window.len() / 2;
        }
        for program in programs.iter_mut() {
            program.step(Sequence::new(&pages, 0), &step, &[])?;
        }
        let [expected, actual] = programs.each_ref().map(|program| program.output(Output::Logits.index()));
        let rows: Vec<_> = expected.zip(actual).zip(step.picked()).collect();
        scores.par_extend(
            rows.into_par_iter().map(|(logits, row)| score(logits.into(), window[start + row + 1] as usize)),
        );
    }
    Ok(())
}

fn score(logits: [&[f32]; 2], next: usize) -> Score {
    let best = logits.map(|row| (0..row.len()).min_by(|&a, &b| row[b].total_cmp(&row[a])).unwrap_or(0));
    let [p, q] = [0, 1].map(|side| {
        let shifted = logits[side].iter().map(|&logit| f64::from(logit - logits[side][best[side]]));
        let total = shifted.clone().map(f64::exp).sum::<f64>().ln();
        shifted.map(|logit| logit - total).collect::<Vec<_>>()
    });
    let divergence = p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum();
    Score {
        divergence,
        agrees: best[0] == best[1],
        losses: [&p, &q].map(|side| side.get(next).map_or(f64::INFINITY, |log| -log)),
    }
}
