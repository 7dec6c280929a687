//! Draws a token from logits.

use std::collections::HashMap;

use eitri_ir::artifact::SamplingDefaults;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    /// Tokens that are less likely than this share of the likeliest are dropped.
    pub min_p: f32,
    /// This is subtracted once from the logit of each token that the reply has.
    pub presence_penalty: f32,
    /// This is subtracted from a token's logit for each time that the reply has it.
    pub frequency_penalty: f32,
    /// This shrinks the logit of a token that the prompt or the reply has.
    pub repetition_penalty: f32,
    pub seed: u64,
}

impl Sampling {
    /// What the checkpoint recommends, with a fresh seed. `temperature` holds if it names none.
    pub fn recommended(defaults: SamplingDefaults, temperature: f32) -> Self {
        Self {
            temperature: if defaults.do_sample == Some(false) {
                0.0
            } else {
                defaults.temperature.unwrap_or(temperature)
            },
            top_k: defaults.top_k.unwrap_or(0),
            top_p: defaults.top_p.unwrap_or(1.0),
            min_p: defaults.min_p.unwrap_or(0.0),
            presence_penalty: defaults.presence_penalty.unwrap_or(0.0),
            frequency_penalty: defaults.frequency_penalty.unwrap_or(0.0),
            repetition_penalty: defaults.repetition_penalty.unwrap_or(1.0),
            seed: rand::random(),
        }
    }

    fn has_penalties(&self) -> bool {
        [self.presence_penalty, self.frequency_penalty, self.repetition_penalty] != [0.0, 0.0, 1.0]
    }

    /// Whether the best token is not enough to draw from.
    pub fn needs_logits(&self) -> bool {
        self.temperature > 0.0 || self.has_penalties()
    }

    pub fn check(&self) -> Result<(), String> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return Err(format!("`temperature` is {}, and must be 0 or more", self.temperature));
        }
        for (name, value, least, most) in [
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
        ] {
            if !(least..=most).contains(&value) {
                return Err(format!("`{name}` is {value}, and must be between {least} and {most}"));
            }
        }
        Ok(())
    }
}

pub struct Sampler {
    settings: Sampling,
    random: StdRng,
    /// Each token is listed with its unnormalised probability. The list is kept so that drawing does not
    /// allocate.
    candidates: Vec<(u32, f32)>,
    /// If there are penalties, each token of the prompt and the reply, with its count in the reply.
    seen: HashMap<u32, u32>,
    logit_bias: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        let mut seen = HashMap::new();
        if settings.has_penalties() {
            seen.extend(prompt.iter().map(|&token| (token, 0)));
        }
        Self {
            settings,
            random: StdRng::seed_from_u64(settings.seed),
            candidates: vec![],
            seen,
            logit_bias: vec![],
        }
    }

    pub fn with_bias(self, logit_bias: &[(u32, f32)]) -> Self {
        Self { logit_bias: logit_bias.into(), ..self }
    }

    /// `best` is the token with the greatest logit. Each draw takes at most one random number, so a
    /// seed gives the same tokens however the logits were reached.
    pub fn draw(&mut self, logits: &[f32], best: u32) -> u32 {
        let needs_logits = self.settings.needs_logits() || !self.logit_bias.is_empty();
        if needs_logits { self.draw_among(logits, |_| true) } else { best }
    }

    /// Some token must be allowed.
    pub fn draw_among(&mut self, logits: &[f32], is_allowed: impl Fn(u32) -> bool) -> u32 {
        self.candidates.clear();
        let masked = |(token, &logit)| (token, if is_allowed(token) { logit } else { f32::NEG_INFINITY });
        self.candidates.extend((0..).zip(logits).map(masked));
        for &(token, bias) in &self.logit_bias {
            self.candidates[token as usize].1 += bias;
        }
        self.penalise();
        let best = self.candidates.iter().copied().min_by(likelier).map_or(0, |(token, _)| token);
        let token = if self.settings.temperature == 0.0 { best } else { self.sample(best) };
        if self.settings.has_penalties() {
            *self.seen.entry(token).or_default() += 1;
        }
        token
    }

    fn penalise(&mut self) {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } = self.settings;
        for (&token, &count) in &self.seen {
            let (_, logit) = &mut self.candidates[token as usize];
            *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            *logit -= count.min(1) as f32 * presence_penalty + count as f32 * frequency_penalty;
        }
    }

    /// Applies temperature, top-k, top-p and min-p, in transformers' order. The candidates come as logits.
    fn sample(&mut self, best: u32) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let max = self.candidates[best as usize].1;
        let candidates = &mut self.candidates;
        for (_, logit) in candidates.iter_mut() {
            *logit = ((*logit - max) / temperature).exp();
        }
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likelier);
            candidates.truncate(top_k);
            candidates.sort_unstable_by(likelier);
        }
        if top_p < 1.0 {
            // All the tokens below this floor together weigh less than what top-p cuts off, so they need no
            // sorting.
            let whole = total(candidates);
            let floor = whole * f64::from(1.0 - top_p) / candidates.len() as f64;
            candidates.retain(|&(token, weight)| f64::from(weight) >= floor || token == best);
            candidates.sort_unstable_by(likelier);
            candidates.truncate(reach(candidates, whole * f64::from(top_p)) + 1);
        }
        candidates.retain(|&(_, weight)| weight >= min_p);
        let point = (1.0 - self.random.random::<f64>()) * total(candidates);
        candidates[reach(candidates, point)].0
    }
}

/// The `count` greatest logits with their tokens, greatest first.
pub fn likeliest(logits: &[f32], count: usize) -> impl Iterator<Item = (u32, f32)> {
    let mut best = vec![];
    if count == 0 {
        return best.into_iter();
    }
    for candidate in (0..).zip(logits.iter().copied()) {
        if best.get(count - 1).is_none_or(|last| likelier(&candidate, last).is_lt()) {
            best.insert(best.partition_point(|other| likelier(other, &candidate).is_lt()), candidate);
            best.truncate(count);
        }
    }
    best.into_iter()
}

fn likelier(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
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

    fn plain(temperature: f32) -> Sampling {
        Sampling { seed: 7, ..Sampling::recommended(SamplingDefaults::default(), temperature) }
    }

    fn assert_frequencies(temperature: f32, top_k: usize, top_p: f32, weights: [f32; 4]) {
        assert_shape(Sampling { top_k, top_p, ..plain(temperature) }, weights);
    }

    fn assert_shape(settings: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.3, 0.2].map(f32::ln);
        let mut sampler = Sampler::new(settings, &[]);
        let mut counts = [0; 4];
        for _ in 0..DRAWS {
            counts[sampler.draw(&logits, 1) as usize] += 1;
        }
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
        assert_shape(Sampling { min_p: 0.6, ..plain(1.0) }, [0.0, 4.0, 3.0, 0.0]);
    }

    #[test]
    fn penalties_follow_their_definitions() {
        let draws = |settings, prompt: &[u32]| {
            let mut sampler = Sampler::new(settings, prompt);
            [(); 5].map(|()| sampler.draw(&[1.0, 3.0, 2.2, -1.0], 1))
        };
        assert_eq!(draws(Sampling { presence_penalty: 1.0, ..plain(0.0) }, &[1]), [1, 2, 1, 1, 1]);
        assert_eq!(draws(Sampling { frequency_penalty: 1.1, ..plain(0.0) }, &[1]), [1, 2, 1, 2, 0]);
        assert_eq!(draws(Sampling { repetition_penalty: 4.0, ..plain(0.0) }, &[1]), [2, 0, 1, 1, 1]);
    }
}
