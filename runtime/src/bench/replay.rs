//! Replays recorded conversations. Each client sends one request at a time. As in MLPerf, a request's
//! history is the recorded one, whatever the model answered before.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fmt, panic, thread};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::client::Timing;
use super::{Chart, Client, Conversation};
use crate::printable::on_one_line;

#[derive(Serialize)]
pub struct Report {
    model: String,
    clients: usize,
    pub turns: usize,
    /// These turns were refused, broke off or could not be sent. No other figure counts them.
    pub failed_turns: usize,
    /// For one client, this is the sum of its turns. For several, it is the whole run.
    seconds: f64,
    mean_latency_ms: Option<f64>,
    /// This is over all the time, prefill included.
    tokens_per_s: Option<f64>,
    mean_ttft_ms: Option<f64>,
    mean_tpot_ms: Option<f64>,
    cache_hit_rate: Option<f64>,
    tokens_per_step: Option<f64>,
    per_turn: Vec<Turn>,
    pub first_error: Option<String>,
}

#[derive(Serialize)]
struct Turn {
    conversation: String,
    turn: usize,
    #[serde(flatten)]
    timing: Timing,
}

pub fn run(
    client: &Client,
    model: String,
    conversations: &[Conversation],
    max_tokens: usize,
    clients: usize,
) -> Report {
    let replay = Replay {
        client,
        model: &model,
        conversations,
        max_tokens,
        turns: conversations.iter().map(|one| one.turns.len()).sum(),
        taken_conversations: AtomicUsize::new(0),
        ended_turns: AtomicUsize::new(0),
    };
    let started = Instant::now();
    let mut sent: Vec<(usize, Result<Turn>)> = thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|_| scope.spawn(|| replay.act_as_a_client())).collect();
        let join = |thread: thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        };
        threads.into_iter().flat_map(join).collect()
    });
    let whole_seconds = started.elapsed().as_secs_f64();
    sent.sort_by_key(|&(conversation, _)| conversation);
    let first_error = sent.iter().find_map(|(_, turn)| turn.as_ref().err()).map(|error| format!("{error:#}"));
    let per_turn: Vec<Turn> = sent.into_iter().filter_map(|(_, turn)| turn.ok()).collect();
    let own_seconds = per_turn.iter().fold(0.0, |sum, turn| sum + turn.timing.latency_ms / 1e3);
    let seconds = if clients == 1 { own_seconds } else { whole_seconds };
    Report { clients, first_error, ..Report::of(model.clone(), replay.turns, per_turn, seconds) }
}

/// The request that sends the first `len` messages of a conversation.
pub fn request(model: &str, conversation: &Conversation, len: usize, max_tokens: usize) -> Value {
    let mut request = json!({
        "model": model,
        "messages": conversation.messages[..len],
        "temperature": 0,
        "max_completion_tokens": max_tokens,
        "stream": true,
        "stream_options": { "include_usage": true },
    });
    if let Some(tools) = &conversation.tools {
        request["tools"] = tools.clone();
    }
    request
}

/// What the clients share.
struct Replay<'a> {
    client: &'a Client,
    model: &'a str,
    conversations: &'a [Conversation],
    max_tokens: usize,
    turns: usize,
    taken_conversations: AtomicUsize,
    ended_turns: AtomicUsize,
}

impl Replay<'_> {
    /// Takes conversations until none is left or the server is gone. Each turn comes with its conversation's index.
    fn act_as_a_client(&self) -> Vec<(usize, Result<Turn>)> {
        let mut sent = vec![];
        loop {
            let index = self.taken_conversations.fetch_add(1, Relaxed);
            let Some(conversation) = self.conversations.get(index) else { return sent };
            for (turn, &len) in (1..).zip(&conversation.turns) {
                let outcome = self
                    .client
                    .chat(&conversation.id, &request(self.model, conversation, len, self.max_tokens));
                let is_gone = outcome.is_err();
                let outcome = outcome.flatten().map(|timing| Turn {
                    conversation: conversation.id.clone(),
                    turn,
                    timing,
                });
                self.log(&conversation.id, turn, &outcome);
                sent.push((index, outcome));
                if is_gone {
                    return sent;
                }
            }
        }
    }

    fn log(&self, id: &str, turn: usize, outcome: &Result<Turn>) {
        let number = self.ended_turns.fetch_add(1, Relaxed) + 1;
        let total = self.turns;
        match outcome {
            Ok(Turn { timing: Timing { output_tokens, latency_ms, .. }, .. }) => {
                log::info!(
                    "{number}/{total} {id}, turn {turn}: {output_tokens} tokens in {latency_ms:.0} ms"
                );
            }
            Err(error) => log::info!("{number}/{total} {id}, turn {turn} failed: {error:#}"),
        }
    }
}

impl Report {
    fn of(model: String, turns: usize, per_turn: Vec<Turn>, seconds: f64) -> Self {
        let timings = || per_turn.iter().map(|turn| &turn.timing);
        let ratio = |a: f64, b: f64| (b > 0.0).then(|| a / b);
        let mean = |values: Vec<f64>| ratio(values.iter().sum(), values.len() as f64);
        let total =
            |count: fn(&Timing) -> Option<u64>| Some(timings().map(count).sum::<Option<u64>>()? as f64);
        let share = |part: Option<f64>, whole: Option<f64>| ratio(part?, whole?);

        // A reply's first token comes from the prompt's last step.
        let decoded = total(|turn| Some(turn.output_tokens.saturating_sub(1)));
        let steps =
            decoded.zip(total(|turn| turn.accepted_tokens)).map(|(decoded, accepted)| decoded - accepted);
        let tpot = |turn: &Timing| ratio(turn.latency_ms - turn.ttft_ms, turn.output_tokens as f64 - 1.0);
        Self {
            model,
            clients: 1,
            turns,
            failed_turns: turns - per_turn.len(),
            seconds,
            mean_latency_ms: mean(timings().map(|turn| turn.latency_ms).collect()),
            tokens_per_s: share(total(|turn| Some(turn.output_tokens)), Some(seconds)),
            mean_ttft_ms: mean(timings().map(|turn| turn.ttft_ms).collect()),
            mean_tpot_ms: mean(timings().filter_map(tpot).collect()),
            cache_hit_rate: share(total(|turn| turn.cached_tokens), total(|turn| turn.prompt_tokens)),
            tokens_per_step: share(decoded, steps),
            per_turn,
            first_error: None,
        }
    }

    pub fn charts(&self) -> Vec<Chart> {
        let line = |value: fn(&Timing) -> Option<f64>| {
            (1..)
                .zip(&self.per_turn)
                .filter_map(|(x, turn)| Some((f64::from(x), value(&turn.timing)?)))
                .collect()
        };
        let times = vec![
            ("whole turn", line(|turn| Some(turn.latency_ms))),
            ("first token", line(|turn| Some(turn.ttft_ms))),
        ];
        let tokens = vec![
            ("prompt", line(|turn| Some(turn.prompt_tokens? as f64))),
            ("cached", line(|turn| Some(turn.cached_tokens? as f64))),
        ];
        vec![
            Chart { title: "Latency", axes: ["turn", "ms"], lines: times },
            Chart { title: "Context", axes: ["turn", "tokens"], lines: tokens },
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, turns, failed_turns, seconds, .. } = self;
        let model = on_one_line(model);
        writeln!(f, "model              {model}")?;
        if self.clients > 1 {
            writeln!(f, "clients            {}", self.clients)?;
        }
        write!(f, "turns              {} of {turns}, in {seconds:.1} s", turns - failed_turns)?;
        for (name, figure, unit) in [
            ("mean turn latency", self.mean_latency_ms, " ms"),
            ("tokens a second", self.tokens_per_s, ""),
            ("mean TTFT", self.mean_ttft_ms, " ms"),
            ("mean TPOT", self.mean_tpot_ms, " ms"),
            ("cache hits", self.cache_hit_rate.map(|rate| 100.0 * rate), "%"),
            ("tokens a step", self.tokens_per_step, ""),
        ] {
            write!(
                f,
                "\n{name:<18} {}",
                figure.map_or("unknown".into(), |figure| format!("{figure:.2}{unit}"))
            )?;
        }
        Ok(())
    }
}
