//! Replays recorded conversations to learn how well the MTP head guesses the model's own replies, depth by depth.

use std::fmt;
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use eitri_api::{Job, Protocol};
use eitri_engine::draft::{MAX_DEPTH, Opinion};
use eitri_engine::{Engine, Listener, Model, Token};
use serde::Serialize;
use serde_json::json;

use super::{Chart, Conversation, replay};

#[derive(Serialize)]
pub struct Report {
    turns: usize,
    depths: Vec<AtDepth>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct AtDepth {
    depth: usize,
    guesses: usize,
    /// The shares of them in which the model's token is the head's best, and among its best two and eight.
    best: f64,
    best_two: f64,
    best_eight: f64,
    mean_confidence: f64,
}

/// It writes each guess to `out`, as a line of JSON.
pub fn run(
    model: &Arc<Model>,
    engine: &mut Engine,
    conversations: &[Conversation],
    max_tokens: usize,
    out: &mut dyn Write,
) -> Result<Report> {
    let mut all = vec![];
    let mut turns = 0;
    for conversation in conversations {
        for (turn, &len) in (1..).zip(&conversation.turns) {
            let request = replay::request(&model.info.name, conversation, len, max_tokens).to_string();
            let opinions = survey(model, engine, request.as_bytes())
                .with_context(|| format!("in turn {turn} of {}", conversation.id))?;
            for &Opinion { index, depth, rank, probability, confidence } in &opinions {
                let line = json!({
                    "conversation": conversation.id, "turn": turn, "index": index, "depth": depth,
                    "rank": rank, "probability": probability, "confidence": confidence,
                });
                writeln!(out, "{line}").context("cannot write the ranks")?;
            }
            out.flush().context("cannot write the ranks")?;
            log::info!("{}, turn {turn}: {} guesses", conversation.id, opinions.len());
            all.extend(opinions);
            turns += 1;
        }
    }
    let depths = (1..=usize::from(MAX_DEPTH)).filter_map(|depth| AtDepth::of(depth, &all));
    Ok(Report { turns, depths: depths.collect() })
}

fn survey(model: &Arc<Model>, engine: &mut Engine, request: &[u8]) -> Result<Vec<Opinion>> {
    let job = Protocol::Chat.read(request, model).and_then(|(turn, _)| Job::prepare(turn, model));
    let request = job.map_err(|error| anyhow!("{}", error.message))?.request;
    ensure!(request.prompt.images.is_empty(), "--head-ranks takes no images");
    let mut tokens = Tokens(request.prompt.tokens.clone());
    engine.generate(&request, &mut tokens)?;
    engine.survey_head(&tokens.0, request.prompt.tokens.len())
}

struct Tokens(Vec<u32>);

impl Listener for Tokens {
    fn token(&mut self, token: Token) -> ControlFlow<()> {
        self.0.push(token.id);
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        false
    }
}

impl AtDepth {
    fn of(depth: usize, all: &[Opinion]) -> Option<Self> {
        let own: Vec<&Opinion> = all.iter().filter(|opinion| opinion.depth == depth).collect();
        let guesses = own.len();
        let share_within =
            |ranks: usize| own.iter().filter(|opinion| opinion.rank < ranks).count() as f64 / guesses as f64;
        (guesses > 0).then(|| Self {
            depth,
            guesses,
            best: share_within(1),
            best_two: share_within(2),
            best_eight: share_within(8),
            mean_confidence: own.iter().map(|opinion| f64::from(opinion.confidence)).sum::<f64>()
                / guesses as f64,
        })
    }
}

impl Report {
    pub fn charts(&self) -> Vec<Chart> {
        let line =
            |share: fn(&AtDepth) -> f64| self.depths.iter().map(|at| (at.depth as f64, share(at))).collect();
        let lines =
            vec![("best guess right", line(|at| at.best)), ("confidence", line(|at| at.mean_confidence))];
        vec![Chart { title: "The MTP head", axes: ["depth", "share"], lines }]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} turns\n\n  depth  guesses    best  best two  best eight  confidence", self.turns)?;
        for AtDepth { depth, guesses, best, best_two, best_eight, mean_confidence } in &self.depths {
            write!(
                f,
                "\n{depth:>7} {guesses:>8} {best:>7.3} {best_two:>9.3} {best_eight:>11.3} {mean_confidence:>11.3}"
            )?;
        }
        Ok(())
    }
}
