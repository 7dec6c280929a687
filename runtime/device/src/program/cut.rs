//! A plan that ends early, for a step that needs less than all of its results.

use anyhow::Result;
use eitri_ir::artifact::{Kernel, Launch, Plan, Span};
use eitri_ir::cost::KernelOp;
use eitri_ir::{Extent, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    Whole,
    /// No row asks for logits.
    BeforeHead,
    /// Only the states matter. The last layer then writes keys and values, and runs neither attention nor its MLP.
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
        let mut launches = plan.launches[..=last.unwrap_or(0)].to_vec();
        drop_needless_prefetches(&mut launches);
        Plan { launches, ..plan.clone() }
    }
}

/// Empties each prefetch that asks for the weights of a launch that was cut.
fn drop_needless_prefetches(launches: &mut [Launch]) {
    let read: Vec<Span> = launches.iter().flat_map(Launch::weights).collect();
    for asked in launches.iter_mut().filter_map(|launch| launch.prefetch.as_mut()) {
        if !read.iter().any(|span| (span.offset..span.offset + span.len).contains(&asked.offset)) {
            asked.len = 0;
        }
    }
}
