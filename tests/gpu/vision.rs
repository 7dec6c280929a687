//! The vision tower and the positions of images.

use eitri::Options;
use eitri_tests::{fixtures, vision};

use crate::{Bench, SIXTEEN};

pub fn the_tower_and_the_logits_match_the_goldens(bench: Bench) {
    let artifact = fixtures::compile(&fixtures::path("tiny-vision"), bench.options(SIXTEEN));
    vision::artifact_matches_the_goldens(&artifact, [vision::BF16_TOLERANCE, 0.1]);
}

pub fn the_real_towers_kernels_are_right(bench: Bench) {
    let folder = vision::slice_of_the_real_tower();
    vision::assert_tower_verifies(&vision::compile_without_weights(folder.path(), bench.options(SIXTEEN)), 0);
}

/// The image has more patches than a matmul's tile.
pub fn unfused_kernels_are_right(bench: Bench) {
    let options = Options { fuse: false, ..bench.options(SIXTEEN) };
    vision::assert_tower_verifies(
        &vision::compile_without_weights(&fixtures::path("tiny-vision"), options),
        290,
    );
}
