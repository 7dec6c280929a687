//! The interpreter and compiled code behind one interface.

use std::num::NonZero;
use std::path::Path;

use eitri_device::{Capacity, Device, Program, Sequence, check_host};
use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::image::ImageSpan;
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::Step;
use eitri_ir::{Module, STEP};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use rand::seq::SliceRandom;
use tempfile::NamedTempFile;

use crate::random::{RandomWeights, seeded};

/// The results of a model's entry points.
pub const HIDDEN: usize = 0;
pub const LOGITS: usize = 1;
/// Modules that are not models take token ids below this.
pub const VOCABULARY: u32 = 50;
pub const CAPACITY: Capacity = Capacity { pages: 72, slots: 5, sequences: 4 };
/// A prefill chunk that every target takes.
pub const CHUNK: usize = 256;

pub trait Runner {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows>;
    fn commit(&mut self, tree: &Step, accepted: usize);

    /// Feeds a sequence from its start in chunks of the given sizes, over and over. Returns every
    /// row's hidden vector, and the logits at `positions`.
    fn prefill(&mut self, tokens: &[u32], chunks: &[usize], positions: &[usize]) -> (Rows, Rows) {
        let mut hidden = vec![];
        let mut logits = vec![];
        for &size in chunks.iter().cycle() {
            let done = hidden.len();
            if done == tokens.len() {
                break;
            }
            let mut step = Step::chain(done, &tokens[done..tokens.len().min(done + size)], false);
            for (position, row) in (done..).zip(&mut step.rows) {
                row.wants_logits = positions.contains(&position);
            }
            let mut results = self.step(&step, &[]);
            hidden.append(&mut results[HIDDEN]);
            logits.append(&mut results[LOGITS]);
        }
        (hidden, logits)
    }
}

impl Runner for Interpreter<'_> {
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
    pub pages: Vec<u32>,
    pub images: Vec<ImageSpan>,
}

impl Compiled {
    pub const SLOT: usize = 1;

    pub fn load(artifact: &Path, entry: &str, threads: usize) -> Self {
        Self::with_capacity(artifact, entry, threads, CAPACITY)
    }

    pub fn with_capacity(artifact: &Path, entry: &str, threads: usize, capacity: Capacity) -> Self {
        let device = Device::open(Artifact::open(artifact).unwrap(), NonZero::new(threads)).unwrap();
        let mut pages: Vec<u32> = (0..capacity.pages as u32).collect();
        pages.shuffle(&mut seeded("pages"));
        Self { program: device.program(entry, capacity).unwrap(), pages, images: vec![] }
    }

    /// Compiles and loads the module's `step`, over [`RandomWeights`].
    pub fn of_module(module: &Module, target: Target) -> Self {
        let artifact = NamedTempFile::new().unwrap().into_temp_path();
        let model = ModelInfo { vocabulary: VOCABULARY as usize, ..ModelInfo::default() };
        eitri::compile_module(module, Some(&RandomWeights), model, target, &artifact).unwrap();
        Self::load(&artifact, STEP, 2)
    }
}

impl Runner for Compiled {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows> {
        let inputs: Vec<Vec<f32>> = inputs.iter().map(|rows| rows.concat()).collect();
        let inputs: Vec<&[f32]> = inputs.iter().map(Vec::as_slice).collect();
        let sequence = Sequence { pages: &self.pages, slot: Self::SLOT, images: &self.images };
        self.program.step(sequence, step, &inputs).unwrap();
        (0..self.program.result_count())
            .map(|index| self.program.output(index).map(<[f32]>::to_vec).collect())
            .collect()
    }

    fn commit(&mut self, _: &Step, accepted: usize) {
        self.program.commit(&[accepted]).unwrap();
    }
}

/// The instruction sets that this machine can execute.
pub fn runnable_isas() -> Vec<Target> {
    Isa::ALL.into_iter().filter(|isa| check_host(&isa.needs()).is_ok()).map(Target::Cpu).collect()
}
