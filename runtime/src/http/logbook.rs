//! What the log says of each request.

use std::time::{Duration, Instant};

use eitri_api::ApiError;

use crate::printable::on_one_line;

/// A prefill that is over sooner says nothing of its progress.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const BETWEEN_REPORTS: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Verbosity {
    /// Only refusals and failures are logged.
    Quiet,
    /// Each reply is logged too, without any of its request's text.
    Usual,
    /// Prompts are logged too, and the details of errors that may quote them.
    Verbose,
}

impl Verbosity {
    pub fn cause_of(self, error: &ApiError) -> String {
        on_one_line(if self == Self::Verbose { &error.message } else { &error.reason })
    }
}

/// Says now and then how far a long prefill has come.
pub struct Progress {
    prompt_tokens: usize,
    cached_tokens: usize,
    started: Instant,
    next_report: Duration,
}

impl Progress {
    pub fn start(prompt_tokens: usize, cached_tokens: usize) -> Self {
        Self { prompt_tokens, cached_tokens, started: Instant::now(), next_report: FIRST_REPORT }
    }

    pub fn reach(&mut self, id: &str, tokens: usize) {
        if let Some(report) = self.report(tokens, self.started.elapsed()) {
            log::info!("{id} {report}");
        }
    }

    fn report(&mut self, tokens: usize, elapsed: Duration) -> Option<String> {
        if elapsed < self.next_report {
            return None;
        }
        self.next_report = elapsed + BETWEEN_REPORTS;
        let Self { prompt_tokens, cached_tokens, .. } = *self;
        let percent = 100 * tokens / prompt_tokens;
        let rate = (tokens - cached_tokens) as f64 / elapsed.as_secs_f64();
        Some(format!("prefill: {tokens} of {prompt_tokens} tokens ({percent}%) at {rate:.1} tokens/s"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prefill_reports_early_and_then_seldom() {
        let mut progress = Progress::start(2000, 100);
        let report =
            |seconds: usize| progress.report(100 + 50 * seconds, Duration::from_secs(seconds as u64));
        assert_eq!(
            (1..20).filter_map(report).collect::<Vec<_>>(),
            [
                "prefill: 200 of 2000 tokens (10%) at 50.0 tokens/s",
                "prefill: 700 of 2000 tokens (35%) at 50.0 tokens/s"
            ]
        );
    }
}
