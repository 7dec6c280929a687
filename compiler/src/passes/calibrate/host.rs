//! Runs stages on this machine's cores, with the kernels that a CPU's artifact would have.

use std::collections::HashMap;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use eitri_device::{Capacity, CheckWeights, Device, Program, Sequence};
use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::step::{PAGE_TOKENS, Step};
use eitri_ir::tensor::Weights;
use eitri_ir::{Format, Function, Module, Value};
use eitri_kernels_gen::Target;
use rayon::prelude::*;

use super::stages::Stage;
use crate::host_isa;
use crate::passes::assemble::{Checks, Contents, assemble};
use crate::passes::fuse::{fuse, rules};
use crate::passes::quantize::{Precision, Recipe};

/// One sequence on its way through the stages.
#[derive(Clone)]
pub struct Walk<'t> {
    pub tokens: &'t [u32],
    /// Each value has its rows one after another.
    pub values: HashMap<Value, Vec<f32>>,
}

impl<'t> Walk<'t> {
    pub fn new(tokens: &'t [u32]) -> Self {
        Self { tokens, values: HashMap::new() }
    }

    pub fn rows(&self, value: Value) -> impl Iterator<Item = &[f32]> {
        let all = &self.values[&value];
        all.chunks(all.len() / self.tokens.len())
    }

    pub fn leave(&mut self, stage: &Stage) {
        self.values.retain(|value, _| !stage.spent.contains(value));
    }
}

/// What all who run the model on this machine need to know.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub vocabulary: usize,
    /// Temporary files go here, because the system's temporary folder may be held in memory.
    pub folder: &'a Path,
}

impl Host<'_> {
    /// Gives a plain module's weights these formats, and its activations those that run fastest with them.
    pub fn optimise(module: &Module, formats: &HashMap<String, Format>) -> Result<Module> {
        let precision = Precision { weights: Format::Bf16, activations: Format::Int8, kv: Format::F16 };
        let recipe =
            Recipe { sixteen: Format::F32, own_formats: formats.clone(), ..Recipe::uniform(precision) };
        Ok(fuse(&recipe.apply(module)?, &rules(), Self::target()?)?.module)
    }

    fn target() -> Result<Target> {
        let isa = host_isa().ok().context("calibration runs on this CPU, which has neither AVX2 nor NEON's dot products; compile on another machine")?;
        Ok(Target::Cpu(isa))
    }

    /// Opens an artifact so many times. Its file is deleted as soon as it is mapped.
    pub fn artifacts(self, module: &Module, contents: Contents, count: usize) -> Result<Vec<Artifact>> {
        let folder = tempfile::Builder::new().prefix(".eitri-calibration-").tempdir_in(self.folder);
        let folder = folder.with_context(|| format!("cannot write in {}", self.folder.display()))?;
        let path = folder.path().join("model.eitri");
        let model = ModelInfo { vocabulary: self.vocabulary, ..contents.model };
        assemble(module, Contents { model, ..contents }, Self::target()?, &path)?;
        (0..count).map(|_| Ok(Artifact::open(&path)?)).collect()
    }

    /// Compiles each stage for the formats beside it.
    pub fn compile<'s>(
        self,
        stages: &[(&'s Stage, &HashMap<String, Format>)],
    ) -> Result<Vec<CompiledStage<'s>>> {
        let optimise = |&(stage, formats): &(&Stage, _)| {
            let module = Self::optimise(&Module { functions: vec![stage.function.clone()] }, formats)?;
            Ok(module.inline(&module.functions[0]))
        };
        let functions: Vec<Function> = stages.par_iter().map(optimise).collect::<Result<_>>()?;
        let contents = Contents { checks: Checks::Given(functions), ..Contents::default() };
        let artifacts = self.artifacts(&Module::default(), contents, rayon::current_num_threads())?;
        let devices: Arc<[Device]> = artifacts
            .into_iter()
            .map(|artifact| Device::open(artifact, Some(NonZero::<usize>::MIN)))
            .collect::<Result<_>>()?;
        let compiled = |(check, &(stage, _))| CompiledStage { stage, check, devices: devices.clone() };
        Ok(stages.iter().enumerate().map(compiled).collect())
    }
}

pub struct CompiledStage<'s> {
    pub stage: &'s Stage,
    /// Its place among the checks of the devices' artifact.
    check: usize,
    /// Each has one thread and takes whole sequences, so that copying rows is done in parallel too.
    devices: Arc<[Device]>,
}

impl CompiledStage<'_> {
    pub fn pack(&self, weights: &dyn Weights) -> Result<CheckWeights> {
        CheckWeights::pack(&self.devices[0].artifact.manifest.checks[self.check], weights)
    }

    /// Adds the stage's outputs to each walk.
    pub fn run(&self, weights: &CheckWeights, walks: &mut [Walk]) -> Result<()> {
        if self.stage.outputs.is_empty() {
            return Ok(());
        }
        let longest = walks.iter().map(|walk| walk.tokens.len()).max().unwrap_or(0);
        let pages: Vec<u32> = (0..longest.div_ceil(PAGE_TOKENS) as u32).collect();
        let capacity = Capacity { pages: pages.len(), slots: 1, sequences: 1 };
        let waiting = Mutex::new(walks.iter_mut());
        let next = || waiting.lock().expect("taking a walk cannot panic").next();
        self.devices.par_iter().try_for_each(|device| {
            let check = &device.artifact.manifest.checks[self.check];
            let mut program = device.check_program(check, weights, capacity)?;
            while let Some(walk) = next() {
                self.run_one(&mut program, Sequence::new(&pages, 0), walk)?;
            }
            Ok(())
        })
    }

    fn run_one(&self, program: &mut Program, sequence: Sequence, walk: &mut Walk) -> Result<()> {
        let Stage { function, inputs, outputs, .. } = self.stage;
        let len = walk.tokens.len();
        let room = |&result: &Value| Vec::with_capacity(len * function.ty(result).width());
        let mut results: Vec<Vec<f32>> = function.results[..outputs.len()].iter().map(room).collect();
        program.set_slot(sequence.slot, None)?;
        for start in (0..len).step_by(program.max_rows()) {
            let end = len.min(start + program.max_rows());
            let chunk = |input: &Value| {
                let all = &walk.values[input];
                &all[start * all.len() / len..end * all.len() / len]
            };
            let chunks: Vec<&[f32]> = inputs.iter().map(chunk).collect();
            program.step(sequence, &Step::chain(start, &walk.tokens[start..end], false), &chunks)?;
            for (index, result) in results.iter_mut().enumerate() {
                program.output(index).for_each(|row| result.extend_from_slice(row));
            }
        }
        walk.values.extend(outputs.iter().copied().zip(results));
        Ok(())
    }
}
