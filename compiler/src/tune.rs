//! The part of a compile that runs the model on samples: calibration, and the choices of `--bits`.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use eitri_ir::tensor::Weights;
use eitri_ir::{Format, Module};
use eitri_kernels_gen::Target;

use crate::Options;
use crate::compile::quantize_and_fuse;
use crate::passes::assemble::plan;
use crate::passes::calibrate::{Calibrated, Job, Writer, sensitivity};
use crate::passes::quantize::budget::{Budget, Group};
use crate::passes::quantize::{Recipe, head_of};

pub const SELF_CALIBRATION_VARIABLE: &str = "EITRI_SELF_CALIBRATION";
/// A model writes this many tokens for itself. A small one has time for twice as many.
const OWN_TOKENS: usize = 8192;
const MAX_SMALL_PARAMETERS: usize = 200_000_000;

pub struct Tuning<'a> {
    pub definition: &'a Module,
    pub options: Options,
    /// Without any, the model writes its own.
    pub samples: Option<Vec<Vec<u32>>>,
    pub writer: Writer<'a>,
    pub bits: Option<f64>,
}

impl Tuning<'_> {
    /// Returns the calibrated weights, and adds the choices of `--bits` to the recipe.
    pub fn run<'w>(mut self, recipe: &mut Recipe<'w>) -> Result<Calibrated<'w>> {
        let Self { definition, .. } = self;
        let host = self.writer.host;
        let weights = recipe.weights.context("calibration needs weights")?;
        // Planning comes first, so that what has no kernel or no room is refused before the long work.
        let least_bytes = self.bytes_with(recipe, &[])?;
        let budget = self.bits.map(|bits| Budget::new(bits, definition, least_bytes)).transpose()?;
        let matrices = recipe.matrices(definition)?;
        let formats: HashMap<String, Format> =
            matrices.iter().map(|matrix| (matrix.name.clone(), matrix.format)).collect();
        let open = matrices.iter().filter(|matrix| {
            matrix.format == Format::Nvfp4
                && !matrix.is_published
                && !recipe.own_formats.contains_key(&matrix.name)
        });
        let mut open: HashSet<&str> = open.map(|matrix| matrix.name.as_str()).collect();
        // FP8 is further from an LM head than calibrated NVFP4 is.
        if let Some(head) = head_of(definition).filter(|_| self.eight_bits() == Format::Fp8) {
            open.remove(head.as_str());
        }
        let groups = Group::all(definition, &open);
        ensure!(
            budget.is_none() || !groups.is_empty(),
            "--bits chooses among the linears that this compile rounds to NVFP4, and there are none; leave it out"
        );

        let fits_scales = self.samples.is_some();
        let samples = match self.samples.take() {
            Some(samples) => samples,
            None => self.own_samples(weights, &formats)?,
        };
        let mut calibrated = Calibrated::new(weights, host.folder)?;
        Job { host, formats: &formats, fits_scales }.run(definition, &samples, &mut calibrated)?;

        if let Some(budget) = budget {
            let harms = sensitivity::measure(host, definition, (&calibrated, &formats), &groups, &samples)?;
            let chosen = budget.spend(&groups, &harms, |chosen| self.bytes_with(recipe, chosen))?;
            log::info!("{} of {} groups of linears get eight bits", chosen.len(), groups.len());
            self.widen(recipe, &chosen);
            for (name, _) in chosen.iter().flat_map(|group| &group.weights) {
                calibrated.widen_input(name);
            }
        }
        Ok(calibrated)
    }

    fn own_samples(&self, weights: &dyn Weights, formats: &HashMap<String, Format>) -> Result<Vec<Vec<u32>>> {
        let remedy = if self.bits.is_none() {
            format!("; {SELF_CALIBRATION_VARIABLE}=off skips that")
        } else {
            String::new()
        };
        log::info!("calibrating on text that the model writes{remedy}");
        let is_small = self.definition.active_parameters().values().sum::<usize>() <= MAX_SMALL_PARAMETERS;
        let tokens = if is_small { 2 * OWN_TOKENS } else { OWN_TOKENS };
        self.writer.write(self.definition, weights, formats, tokens)
    }

    fn eight_bits(&self) -> Format {
        if matches!(self.options.target, Target::Cpu(_)) { Format::Int8 } else { Format::Fp8 }
    }

    fn widen(&self, recipe: &mut Recipe, groups: &[&Group]) {
        let weights = groups.iter().flat_map(|group| &group.weights);
        recipe.own_formats.extend(weights.map(|(name, _)| (name.clone(), self.eight_bits())));
    }

    /// The size of the packed weights, if these groups have eight bits.
    fn bytes_with(&self, recipe: &Recipe, groups: &[&Group]) -> Result<usize> {
        let mut recipe = recipe.clone();
        self.widen(&mut recipe, groups);
        plan(&quantize_and_fuse(self.definition, &recipe, self.options)?.module, None, self.options.target)
    }
}
