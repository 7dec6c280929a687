//! Draws a token from logits.

use eitri_ir::artifact::SamplingDefaults;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub seed: u64,
}

impl Sampling {
    /// What the checkpoint recommends, with a fresh seed. `temperature` holds if it names none.
    pub fn recommended(defaults: SamplingDefaults, temperature: f32) -> Self {
        Self {
            temperature: defaults.temperature.unwrap_or(temperature),
            top_k: defaults.top_k.unwrap_or(0),
            top_p: defaults.top_p.unwrap_or(1.0),
            seed: rand::random(),
        }
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    pub fn check(&self) -> Result<(), String> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return Err(format!("`temperature` is {}, and must be 0 or more", self.temperature));
        }
        if !(0.0..=1.0).contains(&self.top_p) {
            return Err(format!("`top_p` is {}, and must be between 0 and 1", self.top_p));
        }
        Ok(())
    }
}

pub struct Sampler {
    settings: Sampling,
    random: StdRng,
    /// Each token with its unnormalised probability; kept so that drawing does not allocate.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        Self { settings, random: StdRng::seed_from_u64(settings.seed), candidates: vec![] }
    }

    /// `best` is the token with the greatest logit.
    pub fn draw(&mut self, logits: &[f32], best: u32) -> u32 {
        let Sampling { temperature, top_k, top_p, .. } = self.settings;
        if self.settings.is_greedy() {
            return best;
        }
        let (candidates, max) = (&mut self.candidates, logits[best as usize]);
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        candidates.clear();
        candidates
            .extend((0..).zip(logits).map(|(token, logit)| (token, ((logit - max) / temperature).exp())));
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likelier);
            candidates.truncate(top_k);
            candidates.sort_unstable_by(likelier);
        }
        if top_p < 1.0 {
            // Tokens below this weigh less than what is cut off even together, and need no sorting.
            let whole = total(candidates);
            let floor = whole * f64::from(1.0 - top_p) / candidates.len() as f64;
            candidates.retain(|&(token, weight)| f64::from(weight) >= floor || token == best);
            candidates.sort_unstable_by(likelier);
            candidates.truncate(reach(candidates, whole * f64::from(top_p)) + 1);
        }
        let point = (1.0 - self.random.random::<f64>()) * total(candidates);
        candidates[reach(candidates, point)].0
    }
}

fn total(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The index at which the running sum of weights reaches `target`.
fn reach(candidates: &[(u32, f32)], target: f64) -> usize {
    let mut sum = 0.0;
    let reaches = |&(_, weight): &(u32, f32)| {
        sum += f64::from(weight);
        sum >= target
    };
    candidates.iter().position(reaches).unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_frequencies(temperature: f32, top_k: usize, top_p: f32, weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.3, 0.2].map(f32::ln);
        let mut sampler = Sampler::new(Sampling { temperature, top_k, top_p, seed: 7 });
        let mut counts = [0; 4];
        (0..DRAWS).for_each(|_| counts[sampler.draw(&logits, 1) as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            assert!((count as f32 / DRAWS as f32 - expected).abs() < 0.012, "{counts:?} for {weights:?}");
            assert_eq!(count == 0, weight == 0.0);
        }
    }

    #[test]
    fn draws_follow_the_shaped_distribution() {
        assert_frequencies(1.0, 0, 1.0, [1.0, 4.0, 3.0, 2.0]);
        assert_frequencies(0.5, 0, 1.0, [1.0, 16.0, 9.0, 4.0]);
        assert_frequencies(1.0, 2, 1.0, [0.0, 4.0, 3.0, 0.0]);
        assert_frequencies(1.0, 0, 0.75, [0.0, 4.0, 3.0, 2.0]);
        assert_frequencies(1.0, 3, 0.75, [0.0, 4.0, 3.0, 0.0]);
        assert_frequencies(1.0, 0, 0.0, [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0]);
    }
}
