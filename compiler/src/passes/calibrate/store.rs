//! What calibration has made so far, as a source of weights.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use eitri_gptq::Inputs;
use eitri_ir::number::{BLOCK, NVFP4_RANGE, Nvfp4, TensorScale, e4m3};
use eitri_ir::tensor::{SourceTensor, WeightError, Weights};
use eitri_ir::{Format, Type};

use crate::passes::quantize::input_scale_of;

/// Other text will have larger values than the samples, and E4M3 has range to spare.
const HEADROOM: f32 = 2.0;
/// This many rows of a weight are in memory as f32 at a time.
const ROWS_AT_ONCE: usize = 8192;

/// The model's weights, overlaid with the scales and the rounded weights that calibration made.
pub struct Calibrated<'a> {
    weights: &'a dyn Weights,
    scales: HashMap<String, f32>,
    /// Where each rounded weight lies in `spill`: its codes and then its scales.
    rounded: HashMap<String, (Range<usize>, TensorScale)>,
    spill: File,
    spilled: usize,
}

impl<'a> Calibrated<'a> {
    /// Rounded weights wait in a nameless file in `folder`, so that memory does not grow with the model.
    pub fn new(weights: &'a dyn Weights, folder: &Path) -> Result<Self> {
        let spill =
            tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { weights, scales: HashMap::new(), rounded: HashMap::new(), spill, spilled: 0 })
    }

    /// Makes a scale large enough for values up to `max`, which are to be rounded to `format`.
    pub fn fit_scale(&mut self, name: String, max: f32, format: Format) {
        let range = if format == Format::Nvfp4 { NVFP4_RANGE } else { e4m3::MAX };
        let scale = self.scales.entry(name).or_default();
        *scale = scale.max(HEADROOM * max.max(f32::EPSILON) / range);
    }

    /// Adapts the input scale of a weight that was to be NVFP4, and gets eight bits after all.
    pub fn widen_input(&mut self, weight: &str) {
        if let Some(scale) = self.scales.get_mut(&input_scale_of(weight)) {
            *scale *= NVFP4_RANGE / e4m3::MAX;
        }
    }

    /// Whether a weight is neither quantized in the checkpoint nor rounded here.
    pub fn awaits_rounding(&self, name: &str, ty: &Type) -> Result<bool> {
        Ok(self.weights.find(name, ty)?.format().is_none() && !self.rounded.contains_key(name))
    }

    pub fn round(&mut self, name: &str, ty: &Type, inputs: &Inputs) -> Result<()> {
        let given = self.weights.find(name, ty)?;
        let len = ty.shape().iter().product::<usize>();
        let tensor_scale = TensorScale::fitting(given.checked_max(name, len)?);
        let part_len = ROWS_AT_ONCE * ty.width();
        let parts = (0..len).step_by(part_len).map(|first| given.values(first..len.min(first + part_len)));
        spill(&mut self.spill, parts.flat_map(|part| inputs.round(&part, tensor_scale)))
            .context("cannot keep the rounded weights; make room beside the artifact")?;
        let start = self.spilled;
        self.spilled += len / 2 + len / BLOCK;
        self.rounded.insert(name.into(), (start..self.spilled, tensor_scale));
        Ok(())
    }
}

fn spill(file: &mut File, runs: impl Iterator<Item = Nvfp4<'static>>) -> io::Result<()> {
    let mut block_scales = vec![];
    for run in runs {
        file.write_all(&run.codes)?;
        block_scales.extend_from_slice(&run.block_scales);
    }
    file.write_all(&block_scales)
}

impl Weights for Calibrated<'_> {
    /// Whoever asks for another format than NVFP4 gets the original weight.
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        match (self.rounded.get(name), self.scales.get(name)) {
            (Some((place, tensor_scale)), _) if ty.format() == Format::Nvfp4 => {
                let mut codes = vec![0; place.len()];
                let lost = |error| WeightError {
                    name: name.into(),
                    problem: format!("cannot be read back: {error}"),
                };
                self.spill.read_exact_at(&mut codes, place.start as u64).map_err(lost)?;
                let block_scales = codes.split_off(ty.shape().iter().product::<usize>() / 2).into();
                Ok(SourceTensor::Nvfp4(Nvfp4 {
                    codes: codes.into(),
                    block_scales,
                    tensor_scale: *tensor_scale,
                }))
            }
            (_, Some(&scale)) => Ok(SourceTensor::from_f32(&[scale])),
            _ => self.weights.find(name, ty),
        }
    }

    /// Scales that were fitted here replace all of the checkpoint's.
    fn scale(&self, name: &str) -> Result<Option<f32>, WeightError> {
        if self.scales.is_empty() { self.weights.scale(name) } else { Ok(self.scales.get(name).copied()) }
    }
}
