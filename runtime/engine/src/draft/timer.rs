//! What a further row and an MTP pass cost on this device, learnt as it runs.

use std::time::Duration;

/// About the last 50 steps count.
const MEMORY: f32 = 0.98;
/// How much the first estimate counts for, beside the summed variance of the rows seen.
const PRIOR_VARIANCE: f32 = 8.0;
/// A slower step than this many times the usual was interrupted.
const MAX_SURPRISE: f32 = 2.0;

/// All costs are shares of the time of a step of one row.
#[derive(Clone, Copy)]
pub struct Costs {
    pub row: f32,
    pub pass: f32,
    /// A deferred head's pass over all guesses.
    pub check: f32,
}

impl Costs {
    pub fn min(self, other: Self) -> Self {
        Self {
            row: self.row.min(other.row),
            pass: self.pass.min(other.pass),
            check: self.check.min(other.check),
        }
    }
}

/// Weighted sums over recent steps, where x is the load of a step's further rows and y its seconds.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: f32,
    x: f32,
    xx: f32,
    y: f32,
    xy: f32,
}

/// A step takes `seconds * (1 + row_cost * load)`.
struct Line {
    seconds: f32,
    row_cost: f32,
}

/// Fits a line through recent steps' times, by least squares.
pub struct StepTimer {
    row_cost_prior: f32,
    sums: Sums,
    pub passes: UsualTime,
    pub checks: UsualTime,
}

impl StepTimer {
    pub fn new(row_cost_prior: f32) -> Self {
        Self {
            row_cost_prior,
            sums: Sums::default(),
            passes: UsualTime::default(),
            checks: UsualTime::default(),
        }
    }

    fn line(&self) -> Option<Line> {
        let Sums { count, x, xx, y, xy } = self.sums;
        if count == 0.0 {
            return None;
        }
        let mean_rows = x / count;
        let mean_seconds = y / count;
        let prior = self.row_cost_prior * mean_seconds / (1.0 + self.row_cost_prior * mean_rows);
        let slope = (xy - x * mean_seconds + PRIOR_VARIANCE * prior) / (xx - x * mean_rows + PRIOR_VARIANCE);
        // A row cannot be free, or cost more than a step of its own.
        let slope = slope.clamp(mean_seconds * 1e-3, mean_seconds / (1.0 + mean_rows));
        let seconds = mean_seconds - slope * mean_rows;
        Some(Line { seconds, row_cost: slope / seconds })
    }

    pub fn costs(&self) -> Costs {
        match self.line() {
            Some(Line { seconds, row_cost }) => Costs {
                row: row_cost,
                pass: self.passes.seconds() / seconds,
                check: self.checks.seconds() / seconds,
            },
            None => Costs { row: self.row_cost_prior, pass: 0.0, check: 0.0 },
        }
    }

    pub fn record_step(&mut self, load: f32, time: Duration) {
        let x = load;
        let limit =
            self.line().map_or(f32::INFINITY, |line| MAX_SURPRISE * line.seconds * (1.0 + line.row_cost * x));
        let y = time.as_secs_f32().min(limit).max(1e-9);
        let old = self.sums;
        self.sums = Sums {
            count: old.count * MEMORY + 1.0,
            x: old.x * MEMORY + x,
            xx: old.xx * MEMORY + x * x,
            y: old.y * MEMORY + y,
            xy: old.xy * MEMORY + x * y,
        };
    }
}

/// A running mean of some job's time.
#[derive(Default)]
pub struct UsualTime(Option<f32>);

impl UsualTime {
    fn seconds(&self) -> f32 {
        self.0.unwrap_or(0.0)
    }

    pub fn record(&mut self, time: Duration) {
        let seconds = time.as_secs_f32();
        let usual = self.0.unwrap_or(seconds);
        self.0 = Some(usual + (seconds.min(MAX_SURPRISE * usual) - usual) / 4.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_the_costs_whatever_it_first_assumed() {
        for (first, row) in [(0.01, 0.3), (0.25, 0.02)] {
            let mut timer = StepTimer::new(first);
            for load in [0.0, 8.0, 3.0, 15.0, 1.0].into_iter().cycle().take(200) {
                timer.record_step(load, Duration::from_secs_f32(0.05 * (1.0 + row * load)));
                timer.passes.record(Duration::from_millis(5));
            }
            let costs = timer.costs();
            assert!((costs.row - row).abs() < 0.01 && (costs.pass - 0.1).abs() < 0.01);
        }
    }
}
