//! The interpreter and compiled code behind one interface.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::{MAX_ROWS, Step};
use eitri_ir::{Module, STEP};
use eitri_kernels_gen::cpu::Isa;
use eitri_runtime::cpu::{Capacity, Device, Program, Sequence, check_host};
use rand::seq::SliceRandom;
use tempfile::NamedTempFile;

use crate::random::{RandomWeights, seeded};

/// The results of a model's entry points.
pub const HIDDEN: usize = 0;
pub const LOGITS: usize = 1;
/// The token ids of modules that are not models.
pub const VOCABULARY: u32 = 50;
const CAPACITY: Capacity = Capacity { pages: 32, slots: 2 };

pub trait Runner {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows>;
    fn commit(&mut self, tree: &Step, accepted: usize);

    /// Feeds a sequence from its start in chunks of the given sizes, over and over. Returns every
    /// row's hidden vector, and the logits at `positions`.
    fn prefill(&mut self, tokens: &[u32], chunks: &[usize], positions: &[usize]) -> (Rows, Rows) {
        let (mut hidden, mut logits) = (vec![], vec![]);
        for &size in chunks.iter().cycle() {
            let done = hidden.len();
            if done == tokens.len() {
                break;
            }
            let mut step =
                Step::chain(done, &tokens[done..tokens.len().min(done + size.min(MAX_ROWS))], false);
            (done..)
                .zip(&mut step.rows)
                .for_each(|(position, row)| row.wants_logits = positions.contains(&position));
            let mut results = self.step(&step, &[]);
            hidden.append(&mut results[HIDDEN]);
            logits.append(&mut results[LOGITS]);
        }
        (hidden, logits)
    }
}

impl Runner for Interpreter {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows> {
        Interpreter::step(self, step, inputs)
    }

    fn commit(&mut self, tree: &Step, accepted: usize) {
        Interpreter::commit(self, tree, accepted);
    }
}

/// Its pages are shuffled and its slot is not the first, so that kernels must follow the descriptor.
pub struct Compiled {
    pub program: Program,
    pages: Vec<u32>,
    outputs: usize,
}

impl Compiled {
    pub const SLOT: usize = 1;

    pub fn load(artifact: &Path, entry: &str, threads: usize) -> Self {
        let device: Arc<Device> =
            Device::load(Artifact::open(artifact).unwrap(), NonZero::new(threads).unwrap()).unwrap();
        let mut pages: Vec<u32> = (0..CAPACITY.pages as u32).collect();
        pages.shuffle(&mut seeded("pages"));
        let entries = &device.artifact.manifest.entries;
        let outputs =
            entries.iter().find(|candidate| candidate.name == entry).unwrap().plans[0].outputs.len();
        Self { program: Program::load(&device, entry, CAPACITY).unwrap(), pages, outputs }
    }

    /// The module's `step`, over [`RandomWeights`].
    pub fn of_module(module: &Module, isa: Isa) -> Self {
        let artifact = NamedTempFile::new().unwrap().into_temp_path();
        let model = ModelInfo { vocabulary: VOCABULARY as usize, ..ModelInfo::default() };
        eitri::compile_module(module, &RandomWeights, model, isa, &artifact).unwrap();
        Self::load(&artifact, STEP, 2)
    }
}

impl Runner for Compiled {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows> {
        let inputs: Vec<Vec<f32>> = inputs.iter().map(|rows| rows.concat()).collect();
        let inputs: Vec<&[f32]> = inputs.iter().map(Vec::as_slice).collect();
        self.program.step(Sequence { pages: &self.pages, slot: Self::SLOT }, step, &inputs).unwrap();
        (0..self.outputs).map(|index| self.program.output(index).map(<[f32]>::to_vec).collect()).collect()
    }

    fn commit(&mut self, _: &Step, accepted: usize) {
        self.program.commit(accepted).unwrap();
    }
}

/// The instruction sets that this machine can execute.
pub fn runnable_isas() -> Vec<Isa> {
    Isa::ALL.into_iter().filter(|isa| check_host(&isa.needs()).is_ok()).collect()
}
