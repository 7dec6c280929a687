//! The frequencies of rotary positions, and the ways to stretch them over a longer context.

use std::f64::consts::TAU;

use super::{LinearScaling, Llama3Scaling, PatchAttention, Rope, RopeScaling, YarnScaling};

impl Rope {
    /// Radians per position for each pair, computed in f32 as the models were trained.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let power = self.theta.0.powf(f64::from(2.0 * pair as f32 / self.rotary as f32));
            let plain = 1.0 / power as f32;
            let Some(scaling) = self.scaling else { return plain };
            let kept = self.kept_share(scaling, pair, plain.into());
            (f64::from(plain) * (kept + (1.0 - kept) / scaling.factor())) as f32
        };
        (0..self.rotary / 2).map(frequency).collect()
    }

    /// Which of a row's coordinates a pair turns by.
    pub fn axis_of(&self, pair: usize) -> usize {
        let Some(axes) = self.axes else { return 0 };
        match pair % 3 {
            1 if pair / 3 < axes.height => 1,
            2 if pair / 3 < axes.width => 2,
            _ => 0,
        }
    }

    /// What the columns that turn are also multiplied by.
    pub fn gain(&self) -> f32 {
        match self.scaling {
            Some(RopeScaling::Yarn(yarn)) => yarn.gain.0 as f32,
            _ => 1.0,
        }
    }

    /// This is 1 for a pair that keeps its frequency, and 0 for one that is slowed by the whole factor.
    fn kept_share(&self, scaling: RopeScaling, pair: usize, frequency: f64) -> f64 {
        match scaling {
            RopeScaling::Linear(_) => 0.0,
            RopeScaling::Llama3(Llama3Scaling { low, high, context, .. }) => {
                let turns = context as f64 * frequency / TAU;
                ((turns - low.0) / (high.0 - low.0)).clamp(0.0, 1.0)
            }
            RopeScaling::Yarn(yarn) => {
                let [first, last] = self.blended_pairs(yarn);
                let span = if first == last { 1e-3 } else { last - first };
                1.0 - ((pair as f64 - first) / span).clamp(0.0, 1.0)
            }
        }
    }

    /// The pairs that turn `fast` times and `slow` times in the original context.
    fn blended_pairs(&self, yarn: YarnScaling) -> [f64; 2] {
        let rotary = self.rotary as f64;
        let pair =
            |turns: f64| rotary * (yarn.context as f64 / (TAU * turns)).ln() / (2.0 * self.theta.0.ln());
        let mut first = pair(yarn.fast.0);
        let mut last = pair(yarn.slow.0);
        if yarn.truncate {
            first = first.floor();
            last = last.ceil();
        }
        [first.max(0.0), last.min(rotary - 1.0)]
    }

    /// Says which attribute is out of range.
    pub(super) fn check(&self) -> Result<(), String> {
        if !self.rotary.is_multiple_of(2) || self.rotary > self.dim {
            return Err("`rotary` must be even and at most `dim`".into());
        }
        if self.theta.0 <= 0.0 || self.scaling.is_some_and(|scaling| scaling.factor() <= 0.0) {
            return Err("`theta` and `factor` must be positive".into());
        }
        match self.scaling {
            Some(RopeScaling::Llama3(scaling)) if scaling.low >= scaling.high => {
                Err("`low` must be below `high`".into())
            }
            Some(RopeScaling::Yarn(yarn))
                if yarn.slow.0 <= 0.0
                    || yarn.fast < yarn.slow
                    || yarn.context == 0
                    || self.theta.0 <= 1.0 =>
            {
                Err("YaRN needs a `context`, a `theta` above 1, and a `slow` between 0 and `fast`".into())
            }
            _ => Ok(()),
        }
    }
}

impl PatchAttention {
    /// For each pair, the axis of a patch's place that it turns by, and its radians per patch.
    pub fn pairs(&self) -> Vec<(usize, f32)> {
        let half = self.dim / 2;
        let frequencies =
            Rope { dim: half, rotary: half, theta: self.theta, scaling: None, axes: None }.frequencies();
        (0..2).flat_map(|axis| frequencies.iter().map(move |&frequency| (axis, frequency))).collect()
    }
}

impl RopeScaling {
    fn factor(self) -> f64 {
        match self {
            Self::Linear(LinearScaling { factor })
            | Self::Llama3(Llama3Scaling { factor, .. })
            | Self::Yarn(YarnScaling { factor, .. }) => factor.0,
        }
    }
}
