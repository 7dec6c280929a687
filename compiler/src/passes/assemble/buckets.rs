//! Which plans a function gets, and which kernels those launch.

use eitri_ir::image::MAX_PATCHES;
use eitri_ir::step::MAX_PICKED;
use eitri_ir::{ENCODE, Function, SHORTLIST, WHOLE_HEAD};
use eitri_kernels_gen::Target;

/// A runner takes the one plan that holds its largest image, and so no more memory than that needs.
const IMAGE_BUCKETS: [usize; 7] = [1024, 2048, 4096, 8192, 16_384, 32_768, MAX_PATCHES];

/// The most rows of each plan, fewest first.
pub fn of_plans(function: &Function, target: Target) -> &'static [usize] {
    let all = target.buckets();
    match function.name.as_str() {
        ENCODE => &IMAGE_BUCKETS,
        // A head takes only rows that ask for logits, so it needs no larger plan than theirs.
        WHOLE_HEAD | SHORTLIST => &all[..=all.partition_point(|&rows| rows < MAX_PICKED)],
        _ => all,
    }
}

/// The most rows of the kernels in a plan. All of a tower's plans share the kernels of the largest, whose
/// temporaries grow in proportion to the rows.
pub fn of_kernels(function: &Function, plan_rows: usize) -> usize {
    if function.name == ENCODE { MAX_PATCHES } else { plan_rows }
}
