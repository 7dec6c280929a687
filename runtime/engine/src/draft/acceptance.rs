//! How likely a guess is: its drafter's own estimate, corrected by a logistic regression that is
//! fitted while this process runs. It starts with no correction.

use super::lookup::Continuation;

const LEVELS: usize = 8;
const FEATURES_PER_GUESS: usize = 3;
/// A match of this many tokens is as likely to go on as not.
const EVEN_MATCH: usize = 3;
const WEIGHT_BITS: u32 = 15;
const LEARNING_RATE: f32 = 0.2;
/// A weight's steps shrink as its squared errors add up, but only so far: text changes its kind.
const MAX_SQUARED_ERRORS: f32 = 100.0;

#[derive(Clone, Copy)]
pub struct Guess {
    estimate: f32,
    /// The bucket that it falls in for each of its drafter's features.
    buckets: [usize; FEATURES_PER_GUESS],
}

fn level(probability: f32) -> usize {
    ((probability * LEVELS as f32) as usize).min(LEVELS - 1)
}

impl Guess {
    pub fn by_mtp(parent_depth: usize, rank: usize, probability: f32) -> Self {
        // A head may grow less sure of itself than it says, the further it runs on its own hidden vectors.
        let depth_level = (parent_depth + 1).ilog2() as usize;
        Self { estimate: probability, buckets: [depth_level, rank, level(probability)] }
    }

    pub fn by_lookup(Continuation { token, longest_match, age, share }: Continuation) -> Self {
        // Squaring gives each doubling of the length two levels.
        let match_level = longest_match.pow(2).ilog2() as usize;
        let age_level = age.ilog2() as usize;
        Self {
            estimate: share * longest_match as f32 / (longest_match + EVEN_MATCH) as f32,
            buckets: [match_level * LEVELS + level(share), age_level, token as usize],
        }
    }
}

/// What the drafters said of one token.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    pub mtp: Option<Guess>,
    pub lookup: Option<Guess>,
    /// If the MTP layer has run and did not guess the token, that counts against it.
    pub mtp_has_run: bool,
}

impl Evidence {
    pub fn is_guessed(self) -> bool {
        self.guesses().next().is_some()
    }

    fn guesses(self) -> impl Iterator<Item = Guess> {
        self.mtp.into_iter().chain(self.lookup)
    }

    /// Each combination of drafters has features of its own, and a bias that all its guesses share.
    fn features(self) -> impl Iterator<Item = Feature> {
        const BIAS: usize = 2 * FEATURES_PER_GUESS;
        let drafters = usize::from(self.mtp.is_some()) << 2
            | usize::from(self.lookup.is_some()) << 1
            | usize::from(self.mtp_has_run);
        let buckets = self.guesses().flat_map(|guess| guess.buckets).enumerate();
        buckets.chain([(BIAS, 0)]).map(move |(kind, bucket)| Feature { drafters, kind, bucket })
    }
}

struct Feature {
    /// Three bits say which drafters spoke.
    drafters: usize,
    /// Three more number the feature among those drafters'.
    kind: usize,
    bucket: usize,
}

impl Feature {
    /// Hashes the feature to the index of its weight, so that token ids need no table of their own.
    fn index(self) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let key = (self.bucket << 6 | self.kind << 3 | self.drafters) as u64;
        (key.wrapping_mul(GOLDEN_RATIO) >> (64 - WEIGHT_BITS)) as usize
    }
}

#[derive(Clone, Copy)]
struct Weight {
    value: f32,
    squared_errors: f32,
}

pub struct AcceptanceModel(Vec<Weight>);

impl Default for AcceptanceModel {
    fn default() -> Self {
        Self(vec![Weight { value: 0.0, squared_errors: 1.0 }; 1 << WEIGHT_BITS])
    }
}

impl AcceptanceModel {
    pub fn chance(&self, evidence: Evidence) -> f32 {
        let miss: f32 = evidence.guesses().map(|guess| 1.0 - guess.estimate).product();
        let miss = miss.clamp(1e-3, 1.0 - 1e-4);
        let correction: f32 = evidence.features().map(|feature| self.0[feature.index()].value).sum();
        1.0 / (1.0 + miss / (1.0 - miss) * (-correction).exp())
    }

    /// Takes one step of AdaGrad towards what happened.
    pub fn record(&mut self, evidence: Evidence, came_true: bool) {
        let error = f32::from(came_true) - self.chance(evidence);
        for feature in evidence.features() {
            let weight = &mut self.0[feature.index()];
            weight.squared_errors = (weight.squared_errors + error * error).min(MAX_SQUARED_ERRORS);
            weight.value += LEARNING_RATE * error / weight.squared_errors.sqrt();
        }
    }
}
