//! Checks that all that a manifest points at is there, so that no reader of it needs to.

use super::{Arg, Entry, Manifest, Span};

/// It says what is missing, if anything is.
pub(super) fn check(manifest: &Manifest, file_bytes: usize) -> Result<(), &'static str> {
    let kernels = &manifest.kernels;
    let codes = kernels.iter().map(|kernel| kernel.code);
    let cubins = kernels.iter().flat_map(|kernel| &kernel.cubins).map(|cubin| cubin.code);
    let others = [Some(manifest.ir), manifest.definition, manifest.weights, manifest.model.tokenizer];
    if !codes.chain(cubins).chain(others.into_iter().flatten()).all(|span| span.lies_within(file_bytes)) {
        return Err("its manifest points beyond its end");
    }

    // Without weights, and in a check, the runner makes as many as the launches ask for.
    let weight_bytes = manifest.weights.map_or(usize::MAX, |span| span.len);
    let all_are_whole = manifest.entries.iter().all(|entry| is_whole(entry, kernels.len(), weight_bytes))
        && manifest.checks.iter().all(|check| is_whole(&check.entry, kernels.len(), usize::MAX))
        && manifest.shortlist.iter().all(|shortlist| shortlist.head.lies_within(weight_bytes));
    if all_are_whole { Ok(()) } else { Err("its plans name a kernel, a state or weights that it lacks") }
}

fn is_whole(entry: &Entry, kernels: usize, weight_bytes: usize) -> bool {
    let is_there = |arg: &Arg| match *arg {
        Arg::Weights(span) => span.lies_within(weight_bytes),
        Arg::State(state) => state < entry.states.len(),
        Arg::Descriptor | Arg::Arena(_) => true,
    };
    !entry.plans.is_empty()
        && entry.launches().all(|launch| launch.kernel < kernels && launch.args.iter().all(is_there))
}

impl Span {
    fn lies_within(self, bytes: usize) -> bool {
        self.offset.checked_add(self.len).is_some_and(|end| end <= bytes)
    }
}
