//! A row's logits have the same bits however the work is cut, spread, fused or drafted.

use eitri::Options;
use eitri_device::{Part, Sequence};
use eitri_ir::step::{Snapshot, Step};
use eitri_ir::{DRAFT, STEP};
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures::{self, Case, DEFAULT, SIXTEEN, W4A4};
use eitri_tests::runners::{Compiled, LOGITS, Runner, runnable_isas};
use eitri_tests::{forests, random};

fn logits(runner: &mut Compiled, chunks: &[usize]) -> Vec<Vec<f32>> {
    let positions: Vec<usize> = (0..600).step_by(7).collect();
    runner.prefill(&Case::named("long_agent").ids[..600], chunks, &positions).1
}

#[test]
fn chunk_sizes_and_thread_counts_change_nothing() {
    for precision in [DEFAULT, W4A4, SIXTEEN] {
        let artifact = fixtures::tiny_hybrid(fixtures::options(precision));
        let expected = logits(&mut Compiled::load(&artifact, STEP, 1), &[256]);
        for (chunks, threads) in
            [(&[1][..], 1), (&[1], 2), (&[8], 3), (&[63], 2), (&[256], 5), (&[5, 100, 1, 17, 2], 2)]
        {
            let actual = logits(&mut Compiled::load(&artifact, STEP, threads), chunks);
            assert_same_bits(
                &actual,
                &expected,
                &format!("{precision} in chunks of {chunks:?} on {threads} threads"),
            );
        }
    }
}

#[test]
fn fusion_and_the_instruction_set_change_nothing() {
    for precision in [DEFAULT, W4A4, SIXTEEN] {
        let options = fixtures::options(precision);
        let run = |options| logits(&mut Compiled::load(&fixtures::tiny_hybrid(options), STEP, 2), &[100, 3]);
        let expected = run(options);
        assert_same_bits(
            &run(Options { fuse: false, ..options }),
            &expected,
            &format!("{precision} unfused"),
        );
        for isa in runnable_isas().into_iter().filter(|&isa| isa != options.target) {
            assert_same_bits(
                &run(Options { target: isa, ..options }),
                &expected,
                &format!("{precision} on {isa:?}"),
            );
        }
    }
}

#[test]
fn what_the_cache_held_before_changes_nothing() {
    let mut runner = Compiled::load(&fixtures::tiny_hybrid(fixtures::options(W4A4)), STEP, 2);
    let expected = logits(&mut runner, &[33]);
    runner.program.set_slot(Compiled::SLOT, None).unwrap();
    runner.prefill(&[7; 700], &[256], &[]);
    runner.program.set_slot(Compiled::SLOT, None).unwrap();
    assert_same_bits(&logits(&mut runner, &[33]), &expected, "logits over used pages");
}

#[test]
fn a_tree_gives_what_each_of_its_paths_gives_as_a_chain() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(W4A4));
    let [mut drafted, mut plain] = [(); 2].map(|()| Compiled::load(&artifact, STEP, 2));
    let mut tokens = Case::named("unicode_tools").ids[..230].to_vec();
    drafted.prefill(&tokens, &[256], &[]);
    let mut source = random::seeded("trees");
    for rows in [1, 6, 64, 8, 33, 64, 17, 40, 2] {
        let tree = random::step(&mut source, tokens.len(), rows, true, 2000);
        let path = |row: usize| -> Vec<u32> {
            let added: Vec<u32> = tree.lineage(row).map(|row| tree.rows[row].token).collect();
            tokens.iter().chain(added.iter().rev()).copied().collect()
        };
        let as_chain = |row: usize| {
            plain.program.set_slot(Compiled::SLOT, None).unwrap();
            plain.prefill(&path(row), &[256], &[path(row).len() - 1]).1.remove(0)
        };
        let expected = tree.picked().map(as_chain).collect();
        assert_same_bits(
            &drafted.step(&tree, &[])[LOGITS],
            &expected,
            &format!("a tree of {rows} after {}", tokens.len()),
        );
        drafted.commit(&tree, rows * 3 / 4);
        tokens = path(rows * 3 / 4);
    }
}

#[test]
fn a_forest_gives_each_sequence_what_it_gets_alone() {
    let sizes = [[1; 4], [3, 0, 2, 3], [16; 4], [1, 40, 1, 22], [0, 0, 63, 1], [5, 30, 7, 0], [2; 4], [1; 4]];
    for fuse in [true, false] {
        let artifact = fixtures::tiny_hybrid(Options { fuse, ..fixtures::options(W4A4) });
        for entry in [STEP, DRAFT] {
            let runners = [3, 1].map(|threads| Compiled::load(&artifact, entry, threads));
            let widths: Vec<usize> = runners[0].program.plan().inputs.iter().map(|port| port.words).collect();
            forests::compare(runners, &widths, [250, 0, 61, 127], &sizes);
        }
    }
}

#[test]
fn a_forest_that_does_not_fit_is_refused() {
    let refusal = |artifact: &std::path::Path, slots: &[usize], rows: usize| {
        let step = Step::chain(0, &vec![1; rows], true);
        let part = |&slot: &usize| Part { sequence: Sequence::new(&[0], slot), step: &step };
        let parts: Vec<Part> = slots.iter().map(part).collect();
        Compiled::load(artifact, STEP, 1).program.run(&parts, &[], None).unwrap_err().to_string()
    };
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    assert!(refusal(&artifact, &[0, 1], 33).contains("at most 64 rows"));
    assert!(refusal(&artifact, &[2, 2], 1).contains("two sequences have the state slot 2"));
    assert!(refusal(&artifact, &[0, 1, 2, 3, 4], 1).contains("1 to 4 sequences"));
    assert!(refusal(&fixtures::path("formats/v1.eitri"), &[0, 1], 1).contains("1 to 1 sequences"));
}

#[test]
fn a_step_that_does_not_fit_is_refused() {
    let mut program = Compiled::load(&fixtures::tiny_hybrid(fixtures::options(DEFAULT)), STEP, 1).program;
    let mut refusal = |pages: &[u32], slot, step: Step| {
        program.step(Sequence::new(pages, slot), &step, &[]).unwrap_err().to_string()
    };
    assert!(refusal(&[0], 0, Step::chain(64, &[1], true)).contains("needs 2 pages"));
    assert!(refusal(&[99], 0, Step::chain(0, &[1], true)).contains("pool of 72"));
    assert!(refusal(&[0], 5, Step::chain(0, &[1], true)).contains("slot 5"));
    for (row, slot, reason) in [(0, 5, "slot 5"), (0, 0, "own slot"), (1, 1, "its own rows")] {
        let step = Step { snapshots: vec![Snapshot { row, slot }], ..Step::chain(0, &[1], true) };
        assert!(refusal(&[0], 0, step).contains(reason));
    }
    assert!(refusal(&[0], 0, Step::chain(0, &[2048], true)).contains("vocabulary"));
    assert!(refusal(&[0], 0, Step::chain(0, &[], true)).contains("0 rows"));
    assert!(program.commit(&[0]).is_err());
}
