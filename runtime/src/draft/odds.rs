//! How likely a guess is: its drafter's own estimate, corrected by a logistic regression that is
//! fitted while this process runs. It starts with no correction.

use super::lookup::Continuation;

const LEVELS: usize = 8;
const FEATURES: usize = 3;
const WEIGHT_BITS: u32 = 15;
const LEARNING_RATE: f32 = 0.2;
/// A weight's steps shrink as its squared errors add up, but only so far: text changes its kind.
const MAX_SQUARED_ERRORS: f32 = 100.0;

#[derive(Clone, Copy)]
pub struct Guess {
    estimate: f32,
    /// The classes that it falls in, each of which has a weight.
    features: [usize; FEATURES],
}

fn level(probability: f32) -> usize {
    ((probability * LEVELS as f32) as usize).min(LEVELS - 1)
}

impl Guess {
    pub fn by_mtp(rank: usize, probability: f32) -> Self {
        Self { estimate: probability, features: [0, rank, level(probability)] }
    }

    pub fn by_lookup(Continuation { token, longest_match, age, share }: Continuation) -> Self {
        let class = longest_match.pow(2).ilog2() as usize * LEVELS + level(share);
        Self {
            estimate: share * longest_match as f32 / (longest_match + 3) as f32,
            features: [class, age.ilog2() as usize, token as usize],
        }
    }
}

/// What the drafters said of one token.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    /// By [`super::tree::Source`].
    pub guesses: [Option<Guess>; 2],
    /// If so, it tells something that the head did not guess the token.
    pub head_has_run: bool,
}

impl Evidence {
    /// Each combination of drafters has weights of its own, and one that all its guesses share.
    fn weights(self) -> impl Iterator<Item = usize> {
        let said = self.guesses.iter().map(Option::is_some).chain([self.head_has_run]);
        let combination = said.fold(0, |bits, bit| bits << 1 | usize::from(bit));
        let features = self.guesses.into_iter().flatten().flat_map(|guess| guess.features);
        features.enumerate().chain([(2 * FEATURES, 0)]).map(move |(index, class)| {
            let key = (class << 6 | index << 3 | combination) as u64;
            (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - WEIGHT_BITS)) as usize
        })
    }
}

#[derive(Clone, Copy)]
struct Weight {
    value: f32,
    squared_errors: f32,
}

pub struct Odds(Vec<Weight>);

impl Default for Odds {
    fn default() -> Self {
        Self(vec![Weight { value: 0.0, squared_errors: 1.0 }; 1 << WEIGHT_BITS])
    }
}

impl Odds {
    pub fn of(&self, evidence: Evidence) -> f32 {
        let miss: f32 = evidence.guesses.iter().flatten().map(|guess| 1.0 - guess.estimate).product();
        let miss = miss.clamp(1e-3, 1.0 - 1e-4);
        let correction: f32 = evidence.weights().map(|index| self.0[index].value).sum();
        1.0 / (1.0 + miss / (1.0 - miss) * (-correction).exp())
    }

    /// One step of AdaGrad.
    pub fn record(&mut self, evidence: Evidence, came_true: bool) {
        let error = f32::from(came_true) - self.of(evidence);
        for index in evidence.weights() {
            let weight = &mut self.0[index];
            weight.squared_errors = (weight.squared_errors + error * error).min(MAX_SQUARED_ERRORS);
            weight.value += LEARNING_RATE * error / weight.squared_errors.sqrt();
        }
    }
}
