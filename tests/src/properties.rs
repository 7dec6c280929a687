//! What must hold on every target.

use std::path::Path;

use eitri_device::verify::{self, Options};
use eitri_device::{Device, Sequence};
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::{Snapshot, Step};
use eitri_ir::{DRAFT, Module, STEP};

use crate::compare::{assert_within, max_error};
use crate::fixtures::Case;
use crate::random::{self, RandomWeights};
use crate::runners::{CHUNK, Compiled, HIDDEN, LOGITS, Runner};

/// Compares a fixture's logits, and its MTP layer's, with transformers'. It returns each case's largest error.
pub fn matches_the_goldens<R: Runner>(cases: &[Case], fresh: impl Fn(&str) -> R, tolerance: f32) -> Vec<f32> {
    let mut errors = vec![0.0; cases.len()];
    for (case, error) in cases.iter().zip(&mut errors) {
        let golden = case.golden();
        let mut check = |actual, name: &str| {
            let name = format!("{}.{name}", case.name);
            assert_within(actual, &golden.rows(&name), tolerance, &name);
            *error = max_error(actual, &golden.rows(&name)).max(*error);
        };
        let tokens = case.sequence();
        let (hidden, logits) = fresh(STEP).prefill(&tokens, &[CHUNK], &case.logit_positions);
        check(&logits, &format!("logits.{}", case.variant));
        if !case.has_mtp_logits() {
            continue;
        }

        let mut draft = fresh(DRAFT);
        let mut done = 0;
        let mut depth1 = vec![];
        let mut depth2 = vec![];
        for &row in &case.mtp_rows {
            let mut results = vec![];
            while done <= row {
                let end = (row + 1).min(done + CHUNK);
                results = draft
                    .step(&Step::chain(done, &tokens[done + 1..=end], true), &[hidden[done..end].to_vec()]);
                done = end;
            }
            depth1.append(&mut results[LOGITS]);
            // As a tree that is never committed, the deeper draft leaves no trace.
            let deeper = Step { is_tree: true, ..Step::chain(done, &[tokens[row + 2]], true) };
            depth2.append(&mut draft.step(&deeper, &[vec![results[HIDDEN].pop().unwrap()]])[LOGITS]);
        }
        check(&depth1, "mtp.depth1");
        check(&depth2, "mtp.depth2");
    }
    errors
}

/// Checks every kernel of an artifact against the interpreter, as `verify` judges them.
pub fn kernels_are_right(path: &Path, prefill_rows: usize, seed: u64) {
    let device = Device::open(Artifact::open(path).unwrap(), None).unwrap();
    let manifest = &device.artifact.manifest;
    let options = Options {
        prefill_rows,
        context: 0,
        seed,
        compares_with_plain_decoding: false,
        repeats: 0,
        takes_times: false,
    };
    let mut unseen: Vec<usize> = manifest.launches().map(|launch| launch.kernel).collect();
    for check in &manifest.checks {
        let context = format!("with {} in {}", manifest.formats, check.ir);
        for finding in
            verify::run(&device, check, options).unwrap_or_else(|error| panic!("{error:#} {context}"))
        {
            assert!(
                !finding.difference.is_wrong,
                "{} rows are off by {} {context}",
                finding.rows, finding.difference.error
            );
            unseen.retain(|&kernel| kernel != finding.kernel);
        }
    }
    assert_eq!(unseen, [0; 0]);
}

/// A sequence that goes on from a snapshot gets what the interpreter does from the rows up to it.
pub fn snapshots_hold_their_rows(module: &Module, compiled: &mut Compiled, rows: usize, tolerance: f32) {
    let entry = module.function(STEP).unwrap();
    let mut source = random::seeded("snapshots");
    let widths = entry.types(&entry.params).into_iter().filter(|ty| !ty.is_state()).map(|ty| ty.width());
    let inputs: Vec<Rows> = widths.map(|width| random::rows(&mut source, rows + 2, width)).collect();
    let some = |rows: std::ops::Range<usize>| -> Vec<Rows> {
        inputs.iter().map(|all| all[rows.clone()].to_vec()).collect()
    };

    let snapshots = [(0, 0), (rows / 2, 2), (rows - 3, 3), (rows - 1, 4)]
        .map(|(row, slot)| Snapshot { row: row as u32, slot });
    compiled.program.set_slot(Compiled::SLOT, None).unwrap();
    compiled
        .step(&Step { snapshots: snapshots.into(), ..Step::chain(0, &vec![0; rows], false) }, &some(0..rows));
    let mut interpreter = Interpreter::new(module, entry, &RandomWeights).unwrap();
    let expected = interpreter.step(&Step::chain(0, &vec![0; rows + 2], false), &some(0..rows + 2)).remove(0);

    for Snapshot { row, slot } in
        snapshots.into_iter().chain([Snapshot { row: rows as u32 - 1, slot: Compiled::SLOT as u32 }])
    {
        let next = row as usize + 1;
        let flat: Vec<Vec<f32>> = some(next..next + 2).iter().map(|rows| rows.concat()).collect();
        let sequence = Sequence::new(&[], slot as usize);
        let step = Step::chain(next, &[0; 2], false);
        compiled.program.step(sequence, &step, &flat.iter().map(Vec::as_slice).collect::<Vec<_>>()).unwrap();
        let actual = compiled.program.output(0).map(<[f32]>::to_vec).collect();
        assert_within(
            &actual,
            &expected[next..next + 2].to_vec(),
            tolerance,
            &format!("after row {row} of {rows}"),
        );
    }
}
