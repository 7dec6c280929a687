//! How a step's work grows with its rows.
//!
//! In a dense model each further row adds the same. In a mixture of experts a row also brings in the
//! experts that no earlier row chose, so the first rows are the dearest.

use anyhow::{Context, Result};
use eitri_device::backend::RowPrior;
use eitri_ir::STEP;
use eitri_ir::artifact::Manifest;
use eitri_ir::cost::{KernelOp, StepSize, Work};
use eitri_ir::experts::expected_in_use;

/// The further rows of a step, each weighed by what it should cost beside the first of them.
/// By default they all weigh the same.
#[derive(Clone, Copy, Default)]
pub struct RowLoad {
    /// What a row costs apart from its experts, as a share of a step of one row.
    row_cost: f32,
    experts: Option<Experts>,
}

#[derive(Clone, Copy)]
struct Experts {
    count: usize,
    chosen: usize,
    /// The share of one row's step that goes to reading its experts.
    share: f32,
}

impl RowLoad {
    pub fn of(manifest: &Manifest, prior: RowPrior) -> Result<Self> {
        let kernels = KernelOp::all(&manifest.kernels)?;
        let plan = manifest.entry(STEP).and_then(|entry| entry.plans.first());
        let mut routing = None;
        let mut all_bytes = 0;
        let mut expert_bytes = 0;
        let mut tensor_seconds = 0.0;
        for launch in &plan.context("the artifact has no plan for a step; compile it again")?.launches {
            let kernel = &kernels[launch.kernel];
            let Work { bytes, operations } = kernel.work(StepSize::chain(1, 0));
            all_bytes += bytes;
            if let Some(found) = kernel.signature.routing() {
                routing = Some(found);
                expert_bytes += bytes;
            }
            if let RowPrior::Modelled(product) = prior
                && let Some(teraflops) = kernel.teraflops_on(product, &manifest.device.target)
            {
                tensor_seconds += operations as f32 / (teraflops as f32 * 1e12);
            }
        }
        let row_cost = match prior {
            RowPrior::Share(share) => share,
            RowPrior::Modelled(product) => {
                let memory_seconds = all_bytes as f32 / (product.gigabytes_per_second as f32 * 1e9);
                tensor_seconds / memory_seconds
            }
        };
        let share = expert_bytes as f32 / all_bytes as f32;
        Ok(Self { row_cost, experts: routing.map(|[count, chosen]| Experts { count, chosen, share }) })
    }

    /// What the second row should cost, as a share of a step of one row.
    pub fn first_cost(self) -> f32 {
        self.cost(2)
    }

    /// The load of all rows but the first.
    pub fn of_rows(self, rows: usize) -> f32 {
        match self.experts {
            Some(_) => self.cost(rows) / self.first_cost(),
            None => (rows - 1) as f32,
        }
    }

    /// The load that one more row adds to `rows` rows.
    pub fn of_next(self, rows: usize) -> f32 {
        self.of_rows(rows + 1) - self.of_rows(rows)
    }

    fn cost(self, rows: usize) -> f32 {
        let for_experts = self.experts.map_or(0.0, |Experts { count, chosen, share }| {
            share * (expected_in_use(count, chosen, rows) as f32 / chosen as f32 - 1.0)
        });
        self.row_cost * (rows - 1) as f32 + for_experts
    }
}
