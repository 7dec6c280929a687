//! What a further row and a pass of the MTP head cost on this device, learnt as it runs.

use std::time::Duration;

/// About the last 50 steps count.
const MEMORY: f32 = 0.98;
/// How much the first estimate counts for, beside the summed variance of the rows seen.
const PRIOR_VARIANCE: f32 = 8.0;
/// A slower step than this many times the usual was interrupted.
const MAX_SURPRISE: f32 = 2.0;

/// Costs in steps of one row.
#[derive(Clone, Copy)]
pub struct Costs {
    pub row: f32,
    pub pass: f32,
}

impl Costs {
    pub fn min(self, other: Self) -> Self {
        Self { row: self.row.min(other.row), pass: self.pass.min(other.pass) }
    }
}

/// A line through recent steps' times, by least squares.
pub struct Pace {
    first_row_cost: f32,
    /// The weighted sums of 1, x, x², y and xy, for x further rows and y seconds.
    sums: [f32; 5],
    pass_seconds: Option<f32>,
}

impl Pace {
    pub fn new(first_row_cost: f32) -> Self {
        Self { first_row_cost, sums: [0.0; 5], pass_seconds: None }
    }

    /// The seconds of one row, and the cost of each further one.
    fn line(&self) -> Option<(f32, f32)> {
        let [count, x, xx, y, xy] = self.sums;
        let (rows, seconds) = (count > 0.0).then(|| (x / count, y / count))?;
        let prior = self.first_row_cost * seconds / (1.0 + self.first_row_cost * rows);
        let slope = (xy - x * seconds + PRIOR_VARIANCE * prior) / (xx - x * rows + PRIOR_VARIANCE);
        // A row cannot be free, or cost more than a step of its own.
        let slope = slope.clamp(seconds * 1e-3, seconds / (1.0 + rows));
        Some((seconds - slope * rows, slope / (seconds - slope * rows)))
    }

    pub fn costs(&self) -> Costs {
        let unknown = Costs { row: self.first_row_cost, pass: 0.0 };
        self.line()
            .map_or(unknown, |(seconds, row)| Costs { row, pass: self.pass_seconds.unwrap_or(0.0) / seconds })
    }

    pub fn record_step(&mut self, rows: usize, time: Duration) {
        let x = (rows - 1) as f32;
        let limit =
            self.line().map_or(f32::INFINITY, |(seconds, row)| MAX_SURPRISE * seconds * (1.0 + row * x));
        let y = time.as_secs_f32().min(limit).max(1e-9);
        self.sums
            .iter_mut()
            .zip([1.0, x, x * x, y, x * y])
            .for_each(|(sum, term)| *sum = *sum * MEMORY + term);
    }

    pub fn record_pass(&mut self, time: Duration) {
        let (seconds, usual) = (time.as_secs_f32(), self.pass_seconds.unwrap_or(time.as_secs_f32()));
        self.pass_seconds = Some(usual + (seconds.min(MAX_SURPRISE * usual) - usual) / 4.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_the_costs_whatever_it_first_assumed() {
        for (first, row) in [(0.01, 0.3), (0.25, 0.02)] {
            let mut pace = Pace::new(first);
            for rows in [1, 9, 4, 16, 2].into_iter().cycle().take(200) {
                pace.record_step(rows, Duration::from_secs_f32(0.05 * (1.0 + row * (rows - 1) as f32)));
                pace.record_pass(Duration::from_millis(5));
            }
            let costs = pace.costs();
            assert!((costs.row - row).abs() < 0.01 && (costs.pass - 0.1).abs() < 0.01);
        }
    }
}
