//! NEON kernels, run under qemu, give the same bits as this machine's own.

use eitri::Options;
use eitri_ir::Format;
use eitri_ir::STEP;
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_tests::compare::assert_same_bits;
use eitri_tests::emulated::Emulated;
use eitri_tests::fixtures::{self, DEFAULT, SIXTEEN, W4A4, W4A16, W8A8};
use eitri_tests::random;
use eitri_tests::runners::{Compiled, Runner};

/// These are row counts, and whether each step is a tree. They meet both buckets, and a commit.
const SHORT: &[(usize, bool)] = &[(9, false), (4, true), (1, false)];
/// These also have a tree in the larger bucket, which crosses a page's end.
const LONG: &[(usize, bool)] = &[(55, false), (13, true), (7, true), (1, false)];

/// These meet every tile of a matmul.
const TILES: &[(usize, bool)] = &[(15, false), (2, true), (1, false), (3, true)];

fn compare(options: Options, script: &[(usize, bool)]) {
    compare_on(Isa::Neon, options, script);
}

fn compare_on(isa: Isa, options: Options, script: &[(usize, bool)]) {
    let mut neon = Emulated::load(&fixtures::tiny_hybrid(Options { target: Target::Cpu(isa), ..options }));
    let mut own = Compiled::load(&fixtures::tiny_hybrid(options), STEP, 1);
    let mut source = random::seeded("neon");
    let mut committed = 0;
    for &(rows, is_tree) in script {
        let step = random::step(&mut source, committed, rows, is_tree, 2000);
        let expected = own.step(&step, &[]);
        let actual = neon.step(&step, &[]);
        assert_eq!(actual.len(), expected.len());
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_same_bits(actual, expected, &format!("result {index} of {rows} rows after {committed}"));
        }
        if is_tree {
            own.commit(&step, rows - 1);
            neon.commit(&step, rows - 1);
        }
        committed += step.lineage(rows - 1).count();
    }
}

#[test]
fn with_the_default_formats() {
    compare(Options { head: Some(Format::Int8), ..fixtures::options(DEFAULT) }, LONG);
}

#[test]
fn in_every_tile_with_and_without_i8mm() {
    for isa in [Isa::Neon, Isa::NeonI8mm] {
        compare_on(isa, Options { head: Some(Format::Int8), ..fixtures::options(DEFAULT) }, TILES);
    }
}

#[test]
fn without_fusion() {
    compare(Options { fuse: false, ..fixtures::options(DEFAULT) }, SHORT);
}

#[test]
fn with_four_bit_activations_and_an_fp8_cache() {
    compare(fixtures::options(W4A4), LONG);
}

#[test]
fn with_weights_that_are_multiplied_as_floats() {
    for precision in [W4A16, W8A8, SIXTEEN] {
        compare(fixtures::options(precision), SHORT);
    }
}
