//! A plan that ends early, for a step that needs less than all of its results.

use anyhow::Result;
use eitri_ir::artifact::{Kernel, Plan};
use eitri_ir::cost::KernelOp;
use eitri_ir::{Extent, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    Whole,
    /// No row asks for logits.
    BeforeHead,
    /// Only the states matter. An MTP layer then writes keys and values, and runs neither attention nor its MLP.
    AfterStates,
}

impl Cut {
    pub const ALL: [Self; 3] = [Self::Whole, Self::BeforeHead, Self::AfterStates];

    /// Each cut of each plan, in the order of [`Cut::ALL`].
    pub(crate) fn all_of(plans: &[Plan], kernels: &[Kernel]) -> Result<Vec<Plan>> {
        let kernels = KernelOp::all(kernels)?;
        let all = Self::ALL.into_iter().flat_map(|cut| plans.iter().map(move |plan| (cut, plan)));
        Ok(all.map(|(cut, plan)| cut.of(plan, &kernels)).collect())
    }

    pub(super) fn index(self, plan: usize, plans: usize) -> usize {
        self as usize * plans + plan
    }

    /// The plan up to its last launch that makes something which is needed.
    pub fn of(self, plan: &Plan, kernels: &[KernelOp]) -> Plan {
        let is_needed = |ty: &Type| match self {
            Self::Whole => true,
            Self::BeforeHead => ty.extent() == Extent::Rows,
            Self::AfterStates => ty.is_state(),
        };
        let last = plan
            .launches
            .iter()
            .rposition(|launch| kernels[launch.kernel].signature.outputs.iter().any(is_needed));
        Plan { launches: plan.launches[..=last.unwrap_or(0)].into(), ..plan.clone() }
    }
}
