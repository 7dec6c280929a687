//! Where the modelled time of a replay goes.

use std::collections::BTreeMap;

use eitri_ir::step::Step;

use crate::steps::{Kind, Times, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Verify,
    Draft,
    Prefill,
    /// The MTP layer's keys and values for a prompt, and for the end of a reply.
    MtpPrefill,
    /// The server's own work, and the copies that restore and keep state.
    Server,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Verify, Self::Draft, Self::Prefill, Self::MtpPrefill, Self::Server];

    pub fn name(self) -> &'static str {
        match self {
            Self::Verify => "Verify",
            Self::Draft => "Draft",
            Self::Prefill => "Prefill",
            Self::MtpPrefill => "MTP prefill",
            Self::Server => "Server and cache",
        }
    }

    /// One step of so many is a sample. The periods are prime, so they do not fall into step with the rounds.
    fn sampling_period(self) -> usize {
        match self {
            Self::Draft => 503,
            Self::Verify => 251,
            _ => 31,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Account {
    pub kernels: Times,
    /// The host's work and copies, and the time that the GPU idles around a wait.
    pub host: f64,
    pub steps: usize,
    pub rows: usize,
}

/// A step that the engine took, with the time that was booked for it.
#[derive(Clone)]
pub struct Sample {
    pub work: Work,
    pub step: Step,
    pub seconds: f64,
}

#[derive(Clone, Default)]
pub struct Ledger {
    pub accounts: BTreeMap<Phase, Account>,
    pub seconds: f64,
    /// The time at which the host last waited for the GPU.
    last_wait: f64,
    /// What the GPU did of one turn while the host began the next. The accounts have it, and `seconds` does not.
    pub overlap: f64,
    /// A few of each phase's steps, spread over the replay.
    pub samples: BTreeMap<Phase, Vec<Sample>>,
}

impl Ledger {
    pub fn book_step(&mut self, phase: Phase, work: Work, step: &Step, times: Times) {
        self.book_kernels(phase, times);
        let account = self.accounts.entry(phase).or_default();
        account.steps += 1;
        account.rows += step.rows.len();
        if account.steps.is_multiple_of(phase.sampling_period()) {
            let sample = Sample { work, step: step.clone(), seconds: times.total() };
            self.samples.entry(phase).or_default().push(sample);
        }
    }

    pub fn book_kernels(&mut self, phase: Phase, times: Times) {
        let account = self.accounts.entry(phase).or_default();
        account.kernels = account.kernels + times;
        self.seconds += times.total();
    }

    pub fn book_host(&mut self, phase: Phase, seconds: f64) {
        self.accounts.entry(phase).or_default().host += seconds;
        self.seconds += seconds;
    }

    pub fn note_wait(&mut self) {
        self.last_wait = self.seconds;
    }

    /// The server's work on a new request does not wait for what the GPU still has to do for the last one.
    pub fn book_request(&mut self, seconds: f64) {
        let overlap = seconds.min(self.seconds - self.last_wait);
        self.book_host(Phase::Server, seconds);
        self.seconds -= overlap;
        self.overlap += overlap;
    }

    pub fn account(&self, phase: Phase) -> Account {
        self.accounts.get(&phase).copied().unwrap_or_default()
    }

    /// The milliseconds of a mean turn, with a row for each phase.
    pub fn print(&self, turns: usize) {
        let ms = |seconds: f64| {
            if seconds == 0.0 { String::new() } else { format!("{:.1}", seconds * 1e3 / turns as f64) }
        };
        let kinds = Kind::ALL.map(Kind::name).join(" | ");
        println!("| ms a turn | All | {kinds} | host and waits |\n{}|", "|---".repeat(Kind::ALL.len() + 3));
        for phase in Phase::ALL {
            let Account { kernels, host, .. } = self.account(phase);
            println!(
                "| {} | {} | {} | {} |",
                phase.name(),
                ms(kernels.total() + host),
                Kind::ALL.map(|kind| ms(kernels[kind])).join(" | "),
                ms(host)
            );
        }
        println!(
            "\nOf that, {} ms of the last commit and the MTP layer's prefill overlap the server's work\n",
            ms(self.overlap)
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_overlaps_only_what_nobody_has_waited_for() {
        for (unawaited, total) in [(0.0, 13.0), (3.0, 13.0), (11.0, 16.0)] {
            let mut ledger = Ledger::default();
            ledger.book_host(Phase::Verify, 5.0);
            ledger.note_wait();
            ledger.book_host(Phase::Verify, unawaited);
            ledger.book_request(8.0);
            assert_eq!(ledger.seconds, total);
        }
    }
}
