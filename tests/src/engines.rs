//! The engine in this process, where a test sees each token's probability and the cache's books.

use std::cell::Cell;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Parser;
use eitri_chat::Prompt;
use eitri_engine::{
    DiskOptions, Engine, Listener, LoadOptions, Model, Outcome, Request, Sampling, Scheduler, Token,
};
use eitri_ir::artifact::SamplingDefaults;
use eitri_runtime::cli::{ModelFlags, parse_size};

pub const COLD: &str = "--draft off --no-prefix-cache";
pub const MLPERF_TREE: &str = "--draft-steps 8 --draft-top-k 2 --draft-nodes 16";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    model: ModelFlags,
    #[arg(long)]
    parallel: Option<NonZero<usize>>,
    #[arg(long)]
    cache_dir: Option<PathBuf>,
    #[arg(long, default_value = "1G", value_parser = parse_size)]
    cache_disk: usize,
}

pub struct Served {
    pub model: Arc<Model>,
    pub engine: Engine,
}

/// Each token of a reply, with its log-probability.
pub type Drawn = Vec<(u32, f32)>;

pub struct Recorder {
    /// This tells the requests of a crowd apart.
    pub index: usize,
    pub drawn: Drawn,
    pub ticks_to_first_token: usize,
    /// The engine asks once in each tick whether the listener has left.
    ticks: Cell<usize>,
    patience: usize,
}

impl Recorder {
    /// The listener leaves after `patience` ticks.
    pub fn new(index: usize, patience: usize) -> Self {
        Self { index, drawn: vec![], ticks_to_first_token: 0, ticks: Cell::new(0), patience }
    }
}

impl Listener for Recorder {
    fn token(&mut self, token: Token) -> ControlFlow<()> {
        if self.drawn.is_empty() {
            self.ticks_to_first_token = self.ticks.get() - 1;
        }
        self.drawn.push((token.id, token.log_probability));
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        self.ticks.replace(self.ticks.get() + 1) >= self.patience
    }
}

impl Served {
    pub fn load(artifact: &Path, flags: &str) -> Self {
        let Flags { model, parallel, cache_dir, cache_disk } =
            Flags::parse_from(["serve"].into_iter().chain(flags.split_whitespace()));
        let disk = cache_dir.map(|folder| DiskOptions { folder, max_bytes: cache_disk });
        let options = LoadOptions { parallel, disk, ..model.options() };
        let (model, engine) = eitri_engine::load(artifact, &options).unwrap();
        Self { model, engine }
    }

    pub fn ask(&mut self, request: &Request) -> (Drawn, Outcome) {
        self.ask_for_steps(request, usize::MAX)
    }

    /// The client leaves after so many steps.
    pub fn ask_for_steps(&mut self, request: &Request, steps: usize) -> (Drawn, Outcome) {
        let mut recorder = Recorder::new(0, steps);
        let outcome = self.engine.generate(request, &mut recorder).unwrap();
        assert!(Scheduler::<Recorder>::new(&mut self.engine).is_balanced(), "a page or a slot leaked");
        assert_eq!(outcome.reply_tokens, recorder.drawn.len());
        (recorder.drawn, outcome)
    }
}

pub fn greedy(prompt: Prompt, max_tokens: usize) -> Request {
    let sampling = Sampling { seed: 0, ..Sampling::recommended(SamplingDefaults::default(), 0.0) };
    Request::new(prompt, Some(max_tokens), sampling)
}

pub fn ids(drawn: &Drawn) -> Vec<u32> {
    drawn.iter().map(|&(id, _)| id).collect()
}
