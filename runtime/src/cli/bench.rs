//! `bench`: the device's steps, or a replay of recorded conversations.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use eitri_engine::LoadOptions;
use eitri_engine::draft::DraftMode;
use eitri_ir::DRAFT;
use eitri_ir::artifact::Artifact;
use eitri_ir::step::MAX_TREE_ROWS;
use serde::Serialize;

use super::model_flags::{ModelFlags, parse_requests};
use crate::bench::{Chart, Client, Conversation, draw, ranks, replay, steps, tower};
use crate::http;
use eitri_device::Device;

/// These flags shape how an artifact is loaded, so they mean nothing for another server.
const SERVING_FLAGS: [&str; 7] = [
    "DraftFlags",
    "cache_memory",
    "no_prefix_cache",
    "no_prefetch",
    "reasoning",
    "chat_template",
    "image_tokens",
];
const USUAL_DEPTHS: [usize; 3] = [0, 1024, 4096];

#[derive(Args)]
pub struct Bench {
    /// The artifact to measure; one without weights gets random ones
    #[arg(required_unless_present = "url")]
    pub artifact: Option<PathBuf>,
    /// The tokens of context to measure after [default: 0,1024,4096, as far as the context allows]
    #[arg(long, value_name = "N,..", value_delimiter = ',', conflicts_with = "replay")]
    depths: Vec<usize>,
    /// The new tokens of a measured prompt
    #[arg(long, value_name = "N", default_value = "512", conflicts_with = "replay")]
    prefill_tokens: NonZero<usize>,
    /// Also measure this many sequences in each step; with --replay, send this many conversations at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_requests)]
    clients: NonZero<usize>,
    /// Add each kernel's time and bandwidth
    #[arg(long, conflicts_with = "replay")]
    profile: bool,
    /// Time the vision tower on an image of this size, such as 1024x768, instead
    #[arg(long, value_name = "WxH", value_parser = parse_sides, conflicts_with_all = ["replay", "depths", "clients", "plot", "image_tokens"])]
    image_size: Option<[usize; 2]>,
    /// Replay these conversations, in MLPerf's format, instead
    #[arg(long, value_name = "FILE.jsonl")]
    replay: Option<PathBuf>,
    /// Replay against this OpenAI-compatible server, such as http://127.0.0.1:8080
    #[arg(long, requires = "replay", conflicts_with_all = ["artifact", "context", "threads"], conflicts_with_all = SERVING_FLAGS)]
    url: Option<String>,
    /// The model to ask that server for [default: the first that it lists]
    #[arg(long, value_name = "NAME", requires = "url")]
    model: Option<String>,
    /// That server's key [default: $EITRI_API_KEY, or none]
    #[arg(long, value_name = "KEY", requires = "url", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Replay only the first conversations
    #[arg(long, value_name = "N", requires = "replay")]
    conversations: Option<NonZero<usize>>,
    /// Replay only the first turns of each
    #[arg(long, value_name = "N", requires = "replay")]
    turns: Option<NonZero<usize>>,
    /// The most tokens in a replayed turn's reply
    #[arg(long, value_name = "N", default_value = "1024", requires = "replay")]
    max_tokens: NonZero<usize>,
    /// Instead of timing the replay, write the MTP head's rank and confidence for each guess, at each depth
    #[arg(long, value_name = "FILE.jsonl", requires = "replay", conflicts_with_all = ["url", "clients"])]
    head_ranks: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also draw the figures
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    serving: ModelFlags,
}

/// A mistyped path must not overwrite an input, or be refused only after the run.
fn svg_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = Path::new(text);
    if !text.to_ascii_lowercase().ends_with(".svg") {
        return Err("the name must end in .svg");
    }
    if !path.parent().is_some_and(|folder| Path::new(".").join(folder).is_dir()) {
        return Err("its folder does not exist");
    }
    Ok(path.into())
}

/// It gives the height first.
fn parse_sides(text: &str) -> Result<[usize; 2], &'static str> {
    let side = |digits: &str| digits.parse::<NonZero<u16>>().ok().map(|side| side.get().into());
    let sides = text.split_once('x').and_then(|(width, height)| Some([side(height)?, side(width)?]));
    sides.ok_or("expected a width and a height in pixels, such as 1024x768")
}

impl Bench {
    pub fn run(&self, artifact: Option<&Path>) -> Result<()> {
        match (&self.replay, artifact) {
            (Some(dataset), _) => self.replay(dataset, artifact),
            (None, Some(artifact)) => match self.image_size {
                Some(sides) => {
                    let device = self.open(Artifact::open(artifact)?, artifact)?;
                    self.show(&tower::run(&device, sides, self.profile)?, &[])
                }
                None => self.time_steps(artifact),
            },
            (None, None) => bail!("--url needs --replay FILE.jsonl"),
        }
    }

    fn suggest_target(&self, device: &Device, path: &Path) {
        if let Some(named) = &self.artifact {
            super::suggest_target(device, named, path);
        }
    }

    fn open(&self, artifact: Artifact, path: &Path) -> Result<Device> {
        let options = self.serving.options();
        let mut device = Device::open(artifact, options.threads)
            .with_context(|| format!("cannot run {}", path.display()))?;
        self.suggest_target(&device, path);
        device.prefetches = !options.no_prefetch;
        Ok(device)
    }

    fn time_steps(&self, path: &Path) -> Result<()> {
        let artifact = Artifact::open(path)?;
        let prefill_tokens = self.prefill_tokens.get();
        let limit = artifact.manifest.model.max_context;
        let options = self.serving.options();
        let context = options.context.map_or(limit, |context| limit.min(context.get()));
        let fits = |depth: &usize| depth.saturating_add(prefill_tokens.max(MAX_TREE_ROWS)) <= context;
        let mut depths = if self.depths.is_empty() {
            USUAL_DEPTHS.into_iter().filter(fits).collect()
        } else {
            self.depths.clone()
        };
        ensure!(
            !depths.is_empty() && depths.iter().all(fits),
            "a depth and a prompt do not fit a context of {context} tokens; lower --depths or --prefill-tokens"
        );
        depths.sort();
        depths.dedup();
        let device = self.open(artifact, path)?;
        let options =
            steps::Options { depths, prefill_tokens, clients: self.clients.get(), profiles: self.profile };
        let report = steps::run(&device, &options)?;
        self.show(&report, &report.charts())
    }

    fn replay(&self, dataset: &Path, artifact: Option<&Path>) -> Result<()> {
        let mut conversations = Conversation::read_all(dataset)?;
        conversations.truncate(self.conversations.map_or(usize::MAX, NonZero::get));
        for one in conversations.iter_mut() {
            one.turns.truncate(self.turns.map_or(usize::MAX, NonZero::get));
        }
        if let (Some(out), Some(artifact)) = (&self.head_ranks, artifact) {
            return self.rank_guesses(&conversations, artifact, out);
        }
        let client = match artifact {
            Some(artifact) => {
                let options = LoadOptions { parallel: Some(self.clients), ..self.serving.options() };
                let (model, engine) = eitri_engine::load(artifact, &options)?;
                self.suggest_target(&engine.device, artifact);
                model.prompter()?;
                Client::new(&http::serve_in_background(model, engine)?.to_string(), None)
            }
            None => {
                let api_key = super::api_key(self.api_key.as_ref());
                Client::new(self.url.as_deref().unwrap_or_default(), api_key.as_deref())
            }
        };
        let model = self.model.clone().map_or_else(|| client.model(), Ok)?;
        let report = replay::run(&client, model, &conversations, self.max_tokens.get(), self.clients.get());
        self.show(&report, &report.charts())?;
        match report.first_error {
            Some(error) => {
                bail!("{} of {} turns failed, the first with: {error}", report.failed_turns, report.turns)
            }
            None => Ok(()),
        }
    }

    fn rank_guesses(&self, conversations: &[Conversation], artifact: &Path, out: &Path) -> Result<()> {
        let mut options = self.serving.options();
        ensure!(
            !matches!(options.drafts.mode, Some(DraftMode::Off | DraftMode::Lookup)),
            "--head-ranks runs the MTP layer; leave --draft out"
        );
        options.drafts.mode = Some(DraftMode::Mtp);
        let has_mtp = Artifact::open(artifact)?.manifest.entry(DRAFT).is_some();
        ensure!(has_mtp, "--head-ranks needs a model with an MTP layer, and {} has none", artifact.display());
        let (model, mut engine) = eitri_engine::load(artifact, &options)?;
        model.prompter()?;
        // An existing file may be the dataset, or the result of hours.
        let file = File::create_new(out).with_context(|| {
            format!("cannot create {}; name a new file in a folder that exists", out.display())
        })?;
        let report =
            ranks::run(&model, &mut engine, conversations, self.max_tokens.get(), &mut BufWriter::new(file))?;
        self.show(&report, &report.charts())
    }

    fn show(&self, report: &(impl Display + Serialize), charts: &[Chart]) -> Result<()> {
        let text = if self.json { serde_json::to_string(report)? } else { report.to_string() };
        let printed = writeln!(io::stdout(), "{text}");
        if let Some(path) = &self.plot {
            std::fs::write(path, draw(charts)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(printed?)
    }
}
