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
    /// A few of the steps, spread over the replay.
    pub samples: Vec<Sample>,
}

impl Ledger {
    pub fn book_step(&mut self, phase: Phase, work: Work, step: &Step, times: Times) {
        /// It is a prime, so that the samples do not fall into step with the rounds.
        const SAMPLED_EVERY: usize = 251;
        self.book_kernels(phase, times);
        let account = self.accounts.entry(phase).or_default();
        account.steps += 1;
        account.rows += step.rows.len();
        let period = if phase == Phase::Draft { 10 * SAMPLED_EVERY } else { SAMPLED_EVERY };
        if account.steps.is_multiple_of(period) {
            self.samples.push(Sample { work, step: step.clone(), seconds: times.total() });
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
        println!();
    }
}
