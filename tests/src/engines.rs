//! The engine in this process, where a test sees each token's probability and the cache's books.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use clap::Parser;
use eitri_chat::Prompt;
use eitri_engine::{Engine, Listener, Model, Outcome, Request, Sampling, Token};
use eitri_ir::artifact::SamplingDefaults;
use eitri_runtime::cli::ModelFlags;

pub const COLD: &str = "--draft off --no-prefix-cache";
pub const MLPERF_TREE: &str = "--draft-steps 8 --draft-top-k 2 --draft-nodes 16";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    model: ModelFlags,
}

pub struct Served {
    pub model: Arc<Model>,
    pub engine: Engine,
}

/// Each token of a reply, with its log-probability.
pub type Drawn = Vec<(u32, f32)>;

struct Recorder {
    drawn: Drawn,
    /// The listener leaves after it has been asked this often whether it has left.
    patience: std::cell::Cell<usize>,
}

impl Listener for Recorder {
    fn token(&mut self, token: Token) -> ControlFlow<()> {
        self.drawn.push((token.id, token.log_probability));
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        self.patience.replace(self.patience.get().saturating_sub(1)) == 0
    }
}

impl Served {
    pub fn load(artifact: &Path, flags: &str) -> Self {
        let options =
            Flags::parse_from(["serve"].into_iter().chain(flags.split_whitespace())).model.options();
        let (model, engine) = eitri_engine::load(artifact, &options).unwrap();
        Self { model, engine }
    }

    pub fn ask(&mut self, request: &Request) -> (Drawn, Outcome) {
        self.ask_for_steps(request, usize::MAX)
    }

    /// The client leaves after so many steps.
    pub fn ask_for_steps(&mut self, request: &Request, steps: usize) -> (Drawn, Outcome) {
        let mut recorder = Recorder { drawn: vec![], patience: steps.into() };
        let outcome = self.engine.generate(request, &mut recorder).unwrap();
        assert!(self.engine.cache.is_balanced(), "a page or a slot leaked");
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
