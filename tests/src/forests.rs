//! Sequences that share steps get the bits that each gets in steps of its own.

use eitri_device::{Part, Program, Sequence};
use eitri_ir::interp::Rows;
use eitri_ir::step::Step;
use rand::RngExt;

use crate::compare::assert_same_bits;
use crate::random;
use crate::runners::{CAPACITY, Compiled, VOCABULARY};

/// One sequence's share of a step, with its inputs.
struct Share {
    sequence: usize,
    step: Step,
    inputs: Vec<Rows>,
    accepted: usize,
}

/// Each sequence gets a prompt of its length. Then each of `forests` gives each sequence's rows in one step,
/// where zero leaves it out. `widths` are those of the entry point's inputs.
pub fn compare(runners: [Compiled; 2], widths: &[usize], prompts: [usize; 4], forests: &[[usize; 4]]) {
    let [mut together, mut alone] = runners.map(|runner| runner.program);
    let mut source = random::seeded("forests");
    let mut committed = [0; 4];
    let mut share = |sequence: usize, rows: usize, may_be_tree: bool| {
        let is_tree = may_be_tree && source.random_bool(0.7);
        let step = random::step(&mut source, committed[sequence], rows, is_tree, VOCABULARY);
        let inputs = widths.iter().map(|&width| random::rows(&mut source, rows, width)).collect();
        let accepted = if is_tree { source.random_range(0..rows) } else { rows - 1 };
        committed[sequence] += step.lineage(accepted).count();
        Share { sequence, step, inputs, accepted }
    };
    for (sequence, rows) in prompts.into_iter().enumerate().filter(|&(_, rows)| rows > 0) {
        let prompt = [share(sequence, rows, false)];
        run(&mut together, &prompt);
        run(&mut alone, &prompt);
    }
    for (round, sizes) in forests.iter().enumerate() {
        let present = (0..4).filter(|&sequence| sizes[sequence] > 0);
        let mut forest: Vec<Share> = present.map(|sequence| share(sequence, sizes[sequence], true)).collect();
        let turn = round % forest.len();
        forest.rotate_left(turn);
        let lone: Vec<Vec<Rows>> = forest.chunks(1).map(|one| run(&mut alone, one)).collect();
        for (result, actual) in run(&mut together, &forest).iter().enumerate() {
            let expected = lone.iter().flat_map(|results| results[result].clone()).collect();
            assert_same_bits(actual, &expected, &format!("result {result} of the forest {sizes:?}"));
        }
    }
}

fn run(program: &mut Program, forest: &[Share]) -> Vec<Rows> {
    // The sequences' pages alternate.
    let tables = [0, 1, 2, 3].map(|first| (first..CAPACITY.pages as u32).step_by(4).collect::<Vec<_>>());
    let parts: Vec<Part> = forest
        .iter()
        .map(|share| Part {
            sequence: Sequence::new(&tables[share.sequence], share.sequence),
            step: &share.step,
        })
        .collect();
    let input = |index: usize| forest.iter().flat_map(|share| share.inputs[index].concat()).collect();
    let inputs: Vec<Vec<f32>> = (0..forest[0].inputs.len()).map(input).collect();
    program.run(&parts, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), None).unwrap();
    let results =
        (0..program.result_count()).map(|index| program.output(index).map(<[f32]>::to_vec).collect());
    let results = results.collect();
    program.commit(&forest.iter().map(|share| share.accepted).collect::<Vec<_>>()).unwrap();
    results
}
