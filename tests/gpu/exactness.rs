//! A row of a tree or a forest has the bits that plain decoding gives it.

use eitri::Options;
use eitri_device::{Place, Sequence};
use eitri_ir::STEP;
use eitri_ir::interp::Rows;
use eitri_ir::step::{MAX_PENDING_ROWS, Snapshot, Step};
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures::{self, Case, W4A4};
use eitri_tests::regions::{Attention, DeltaNet, region};
use eitri_tests::runners::{Compiled, LOGITS, Runner};
use eitri_tests::{forests, random};

use crate::{Bench, W4A16};

const SPARE_SLOT: usize = 0;

/// After the same prefill, one runner takes trees. The other decodes two paths of each, row by
/// row: one that it then forgets, and the accepted one.
pub fn compare(runners: [Compiled; 2], prompt: &[u32], widths: &[usize], result: usize, trees: &[usize]) {
    let [mut drafted, mut plain] = runners;
    let mut source = random::seeded("trees");
    let inputs = |source: &mut _, rows| -> Vec<Rows> {
        widths.iter().map(|&width| random::rows(source, rows, width)).collect()
    };
    let prefill = Step::chain(0, prompt, false);
    let given = inputs(&mut source, prompt.len());
    drafted.step(&prefill, &given);
    plain.step(&prefill, &given);

    let mut committed = prompt.len();
    for &rows in trees {
        let mut tree = random::step(&mut source, committed, rows, true, 50);
        for row in tree.rows.iter_mut() {
            row.wants_logits = true;
        }
        let given = inputs(&mut source, rows);
        let together = drafted.step(&tree, &given).swap_remove(result);
        let deepest = (0..rows).max_by_key(|&row| tree.lineage(row).count()).unwrap();

        let decode = |plain: &mut Compiled, path: &[usize]| {
            for &row in path {
                let position = committed + tree.lineage(row).count() - 1;
                let own: Vec<Rows> = given.iter().map(|all| vec![all[row].clone()]).collect();
                let alone = plain
                    .step(&Step::chain(position, &[tree.rows[row].token], true), &own)
                    .swap_remove(result);
                assert_same_bits(
                    &vec![together[row].clone()],
                    &alone,
                    &format!("row {row} of {rows} after {committed}"),
                );
            }
        };
        let [forgotten, accepted] = [rows * 2 / 3, deepest].map(|leaf| {
            let mut path: Vec<usize> = tree.lineage(leaf).collect();
            path.reverse();
            path
        });
        let shared = forgotten.iter().zip(&accepted).take_while(|(a, b)| a == b).count();
        decode(&mut plain, &accepted[..shared]);
        plain.program.set_slot(SPARE_SLOT, Some(Compiled::SLOT)).unwrap();
        decode(&mut plain, &forgotten[shared..]);
        plain.program.set_slot(Compiled::SLOT, Some(SPARE_SLOT)).unwrap();
        decode(&mut plain, &accepted[shared..]);
        drafted.commit(&tree, deepest);
        committed += tree.lineage(deepest).count();
    }
}

pub fn a_tree_gives_the_logits_of_plain_decoding(bench: Bench) {
    for (precision, trees) in [(W4A4, &[16, 64, 5][..]), (W4A16, &[23])] {
        let artifact = fixtures::tiny_hybrid(bench.options(precision));
        let runners = [(); 2].map(|()| Compiled::load(&artifact, STEP, 1));
        compare(runners, &Case::named("unicode_tools").ids[..90], &[], LOGITS, trees);
    }
}

pub fn a_forest_gives_the_logits_of_lone_decoding(bench: Bench) {
    let fused = bench.options(W4A4);
    let forests = [[1; 4], [5, 2, 0, 4], [3, 30, 9, 1], [1; 4]];
    for (options, forests) in [(fused, &forests[..]), (Options { fuse: false, ..fused }, &forests[1..])] {
        let artifact = fixtures::tiny_hybrid(options);
        let runners = [(); 2].map(|()| Compiled::load(&artifact, STEP, 1));
        forests::compare(runners, &[], [70, 0, 9, 1], forests);
    }
}

/// The context is long enough for every split of the keys to go round again.
pub fn trees_and_forests_match_decoding_with_the_27b_heads(bench: Bench) {
    let delta_net =
        DeltaNet { key_heads: 1, heads: 3, key_dim: 128, value_dim: 128, taps: 4, ..DeltaNet::SMALL };
    let regions = [
        (region(|b| vec![Attention::qwen(24, 4, 256).build(b)]), 470),
        (region(|b| vec![Attention::sliding(100).build(b)]), 900),
        (region(|b| vec![delta_net.build(b)[0]]), 70),
    ];
    for (definition, context) in regions {
        let options = bench.options(W4A4);
        let module = eitri::optimise(&definition, options).unwrap();
        let entry = module.function(STEP).unwrap();
        let widths: Vec<usize> =
            entry.types(&entry.params).iter().filter(|ty| !ty.is_state()).map(|ty| ty.width()).collect();
        let runners = || [(); 2].map(|()| Compiled::of_module(&module, options.target));
        compare(runners(), &vec![0; context], &widths, 0, &[16, 50]);
        // The tree of 24 rows takes two tiles of queries, and its neighbours one.
        forests::compare(runners(), &widths, [70, 0, 3, 0], &[[24, 2, 3, 0], [1, 1, 1, 0]]);
    }
}

/// The next step applies a path as it loads the state, if it can. One runner takes trees, and the other chains.
pub fn an_accepted_path_reaches_whatever_comes_next(bench: Bench) {
    let definition = region(|b| vec![DeltaNet::SMALL.build(b)[0]]);
    let options = bench.options(W4A4);
    let module = eitri::optimise(&definition, options).unwrap();
    let mut runners = [true, false].map(|is_tree| (is_tree, Compiled::of_module(&module, options.target)));
    let widths: Vec<usize> = runners[0].1.program.plan().inputs.iter().map(|port| port.words).collect();
    let mut source = random::seeded("paths");
    let mut inputs =
        |rows| -> Vec<Rows> { widths.iter().map(|&width| random::rows(&mut source, rows, width)).collect() };
    let chain = |rows| Step::chain(0, &vec![0; rows], true);

    type Interlude = fn(&mut Compiled, &[&[f32]]);
    let nothing: Interlude = |_, _| {};
    let another_sequence: Interlude = |runner, inputs| {
        let sequence = Sequence::new(&runner.pages, SPARE_SLOT);
        runner.program.step(sequence, &Step::chain(0, &[0], true), inputs).unwrap();
    };
    let a_trip_to_the_host: Interlude = |runner, _| {
        let (place, mut bytes) = (Place::Slot(Compiled::SLOT as u32), vec![]);
        runner.program.read(place, &mut bytes).unwrap();
        runner.program.write(place, &mut &bytes[..]).unwrap();
    };
    for (path_rows, interlude, next_rows) in [
        (MAX_PENDING_ROWS, nothing, 1),
        (MAX_PENDING_ROWS + 1, nothing, 20),
        (1, nothing, 70),
        (3, another_sequence, 2),
        (5, a_trip_to_the_host, 2),
    ] {
        let [path, other, next] = [path_rows, 1, next_rows].map(&mut inputs);
        let [actual, expected] = runners.each_mut().map(|(is_tree, runner)| {
            let step = Step { is_tree: *is_tree, ..chain(path_rows) };
            runner.step(&step, &path);
            runner.commit(&step, path_rows - 1);
            interlude(runner, &other.iter().map(|rows| &rows[0][..]).collect::<Vec<_>>());
            runner.step(&chain(next_rows), &next).swap_remove(0)
        });
        assert_same_bits(&actual, &expected, &format!("{next_rows} rows after a path of {path_rows}"));
    }
}

/// A chain reads a restored state from its source, if nothing has changed that. Reading a slot forces the copy.
pub fn a_restored_slot_has_its_sources_state_whatever_comes_next(bench: Bench) {
    let options = bench.options(W4A4);
    let module = eitri::optimise(&region(|b| vec![DeltaNet::SMALL.build(b)[0]]), options).unwrap();
    let mut runners =
        [false, true].map(|is_forced| (is_forced, Compiled::of_module(&module, options.target)));
    let widths: Vec<usize> = runners[0].1.program.plan().inputs.iter().map(|port| port.words).collect();
    let mut source = random::seeded("restores");
    let chain = |rows| Step::chain(0, &vec![0; rows], true);
    let to_the_source = vec![Snapshot { row: 0, slot: SPARE_SLOT as u32 }];
    for (slot, step) in [
        (Compiled::SLOT, chain(2)),
        (Compiled::SLOT, chain(70)),
        (Compiled::SLOT, Step { is_tree: true, ..chain(3) }),
        (Compiled::SLOT, Step { snapshots: to_the_source, ..chain(70) }),
        (SPARE_SLOT, chain(2)),
    ] {
        let [before, inputs] = [4, step.rows.len()].map(|rows| -> Vec<Vec<f32>> {
            widths.iter().map(|&width| random::rows(&mut source, rows, width).concat()).collect()
        });
        let [actual, expected] = runners.each_mut().map(|(is_forced, Compiled { program, pages, .. })| {
            let [before, inputs] =
                [&before, &inputs].map(|all| all.iter().map(Vec::as_slice).collect::<Vec<_>>());
            program.step(Sequence::new(pages, SPARE_SLOT), &chain(4), &before).unwrap();
            program.set_slot(Compiled::SLOT, Some(SPARE_SLOT)).unwrap();
            if *is_forced {
                program.read(Place::Slot(Compiled::SLOT as u32), &mut vec![]).unwrap();
            }
            program.step(Sequence::new(pages, slot), &step, &inputs).unwrap();
            let mut bytes: Vec<u8> = program.output(0).flatten().flat_map(|x| x.to_le_bytes()).collect();
            for slot in [Compiled::SLOT, SPARE_SLOT] {
                program.read(Place::Slot(slot as u32), &mut bytes).unwrap();
            }
            bytes
        });
        assert!(actual == expected, "{} rows in slot {slot}", step.rows.len());
    }
}

/// The scheduler relies on this when it cuts a chunk to let others run.
pub fn a_chunk_that_is_cut_between_tiles_keeps_its_bits(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let tokens = &Case::named("unicode_tools").ids[..201];
    let [whole, cut] =
        [201, 128].map(|rows| Compiled::load(&artifact, STEP, 1).prefill(tokens, &[rows], &[200]));
    assert_same_bits(&cut.0, &whole.0, "hidden vectors");
    assert_same_bits(&cut.1, &whole.1, "logits");
}

pub fn prefill_does_not_depend_on_what_memory_held(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let mut runner = Compiled::load(&artifact, STEP, 1);
    let tokens = &Case::named("unicode_tools").ids[..90];
    let mut logits = |tokens: &[u32]| {
        runner.program.set_slot(Compiled::SLOT, None).unwrap();
        runner.prefill(tokens, &[83], &[5, 82, 89]).1
    };
    let [first, _, again] = [tokens, &[7; 150], tokens].map(&mut logits);
    assert_same_bits(&again, &first, "logits over used memory");
}
