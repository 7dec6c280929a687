//! The shortlist and the MTP layer's prefill on a GPU.

use eitri_tests::drafting;
use eitri_tests::fixtures::{self, W4A4};

use crate::{Bench, SIXTEEN, W8A16};

pub fn listed_tokens_have_the_whole_heads_logits(bench: Bench) {
    for precision in [W4A4, W8A16, SIXTEEN] {
        drafting::listed_tokens_have_the_whole_heads_logits(&fixtures::tiny_hybrid(bench.options(precision)));
    }
}

pub fn a_step_that_wants_nothing_writes_the_same_keys_and_values(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    drafting::a_step_that_wants_nothing_writes_the_same_keys_and_values(&artifact);
}
