//! Replays recorded conversations, one request at a time. As in MLPerf, a request's history is the
//! recorded one, whatever the model answered before.

use std::fmt;

use serde::Serialize;
use serde_json::json;

use super::client::Timing;
use super::{Chart, Client, Conversation};

#[derive(Serialize)]
pub struct Report {
    model: String,
    pub turns: usize,
    /// These turns were refused, broke off or could not be sent. No other figure counts them.
    pub failed_turns: usize,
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

pub fn run(client: &Client, model: String, conversations: &[Conversation], max_tokens: usize) -> Report {
    let all = conversations.iter().flat_map(|one| (1..).zip(&one.turns).map(move |turn| (one, turn)));
    let total = all.clone().count();
    let mut done = vec![];
    let mut first_error = None;
    for (number, (Conversation { id, tools, messages, .. }, (turn, &len))) in (1..).zip(all) {
        let mut request = json!({
            "model": model,
            "messages": messages[..len],
            "temperature": 0,
            "max_completion_tokens": max_tokens,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        for tools in tools.iter() {
            request["tools"] = tools.clone();
        }
        let outcome = client.chat(id, &request);
        let is_gone = outcome.is_err();
        match outcome.flatten() {
            Ok(timing) => {
                let Timing { output_tokens, latency_ms, .. } = timing;
                log::info!(
                    "{number}/{total} {id}, turn {turn}: {output_tokens} tokens in {latency_ms:.0} ms"
                );
                done.push(Turn { conversation: id.clone(), turn, timing });
            }
            Err(error) => {
                log::info!("{number}/{total} {id}, turn {turn} failed: {error:#}");
                first_error.get_or_insert_with(|| format!("{error:#}"));
            }
        }
        if is_gone {
            break;
        }
    }
    Report::of(model, total, done, first_error)
}

impl Report {
    fn of(model: String, turns: usize, per_turn: Vec<Turn>, first_error: Option<String>) -> Self {
        let timings = || per_turn.iter().map(|turn| &turn.timing);
        let ratio = |a: f64, b: f64| (b > 0.0).then(|| a / b);
        let mean = |values: Vec<f64>| ratio(values.iter().sum(), values.len() as f64);
        let total =
            |count: fn(&Timing) -> Option<u64>| Some(timings().map(count).sum::<Option<u64>>()? as f64);
        let share = |part: Option<f64>, whole: Option<f64>| ratio(part?, whole?);

        let seconds = timings().fold(0.0, |sum, turn| sum + turn.latency_ms / 1e3);
        // A reply's first token comes from the prompt's last step.
        let decoded = total(|turn| Some(turn.output_tokens.saturating_sub(1)));
        let steps =
            decoded.zip(total(|turn| turn.accepted_tokens)).map(|(decoded, accepted)| decoded - accepted);
        let tpot = |turn: &Timing| ratio(turn.latency_ms - turn.ttft_ms, turn.output_tokens as f64 - 1.0);
        Self {
            model,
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
            first_error,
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
        writeln!(f, "model              {model}")?;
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
