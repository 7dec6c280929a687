//! Takes the samples through the model, and rounds each weight just before they reach it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use eitri_gptq::Inputs;
use eitri_ir::number::finite_max_magnitude;
use eitri_ir::{DRAFT, Format, Function, Module, Node, Op, STEP, Value};
use indexmap::IndexSet;
use rayon::prelude::*;

use super::host::{Host, Walk};
use super::stages::{cut, for_every_row};
use super::store::Calibrated;
use crate::passes::quantize::{input_scale_of, kv_scales};
use crate::progress;

/// What a walk is to do.
pub struct Job<'a> {
    pub host: Host<'a>,
    /// The formats of all weights but those of routers.
    pub formats: &'a HashMap<String, Format>,
    /// Whether activations and the KV cache get scales.
    pub fits_scales: bool,
}

impl Job<'_> {
    pub fn run(&self, definition: &Module, samples: &[Vec<u32>], calibrated: &mut Calibrated) -> Result<()> {
        let entry = |name| definition.function(name).map(|entry| for_every_row(&definition.inline(entry)));
        let step = entry(STEP).context("the model has no step")?;
        let mut walks: Vec<Walk> = samples.iter().map(|tokens| Walk::new(tokens)).collect();
        self.walk(&step, &mut walks, calibrated)?;

        // The MTP layer's row takes a token and the hidden vector before it.
        let Some(draft) = entry(DRAFT) else { return Ok(()) };
        let hidden = step.results[0];
        for walk in &mut walks {
            let mut rows = walk.values.remove(&hidden).expect("the walk ended with the hidden vectors");
            rows.truncate(rows.len() - step.ty(hidden).width());
            *walk = Walk { tokens: &walk.tokens[1..], values: HashMap::from([(draft.params[1], rows)]) };
        }
        self.walk(&draft, &mut walks, calibrated)
    }

    /// It leaves the walks with the entry point's hidden vectors.
    fn walk(&self, entry: &Function, walks: &mut [Walk], calibrated: &mut Calibrated) -> Result<()> {
        let watched = entry.nodes.iter().flat_map(|node| self.watched(node));
        let mut goals = Vec::from_iter(watched.copied().collect::<IndexSet<Value>>());
        goals.push(entry.results[0]);
        let stages = cut(entry, &goals);
        let compiled =
            self.host.compile(&stages.iter().map(|stage| (stage, self.formats)).collect::<Vec<_>>())?;
        let (last, others) = compiled.split_last().expect("the hidden vectors have a stage");
        let bar = progress::steps(&format!("calibrating {}", entry.name), others.len());
        for compiled in bar.wrap_iter(others.iter()) {
            let goal = compiled.stage.goal;
            compiled.run(&compiled.pack(calibrated)?, walks)?;
            let rows: Vec<&[f32]> = walks.iter().flat_map(|walk| walk.rows(goal)).collect();
            self.study(entry, goal, &rows, calibrated)?;
            walks.iter_mut().for_each(|walk| walk.leave(compiled.stage));
        }
        last.run(&last.pack(calibrated)?, walks)
    }

    /// The inputs of a node that the walk must stop at.
    fn watched<'n>(&self, node: &'n Node) -> &'n [Value] {
        match node.op {
            Op::Linear => &node.inputs[..1],
            Op::ExpertLinear if self.fits_scales => &node.inputs[..1],
            Op::KvAppend if self.fits_scales => &node.inputs[1..],
            _ => &[],
        }
    }

    /// Fits the scales of a value, and rounds the weights that it is multiplied by.
    fn study(&self, entry: &Function, x: Value, rows: &[&[f32]], calibrated: &mut Calibrated) -> Result<()> {
        let max =
            rows.par_iter().map(|row| finite_max_magnitude(row)).try_reduce(|| 0.0, |a, b| Some(a.max(b)));
        let mut inputs = None;
        for node in entry.nodes.iter().filter(|node| self.watched(node).contains(&x)) {
            if node.op == Op::KvAppend {
                for (&value, part) in node.inputs[1..].iter().zip(kv_scales::SCALES) {
                    if let Some(name) = kv_scales::scale_name(entry, value, part).filter(|_| value == x) {
                        let max = finite(max, &name)?;
                        calibrated.fit_scale(name, max, Format::E4m3);
                    }
                }
                continue;
            }
            // A constant has no name to keep a scale under, and nothing to gain from its rounding.
            let Some(name) = entry.weight_name(node.inputs[1]) else { continue };
            let format = self.formats.get(name).copied().unwrap_or(Format::Bf16);
            let max = finite(max, name)?;
            if self.fits_scales {
                calibrated.fit_scale(input_scale_of(name), max, format);
            }
            let ty = entry.ty(node.inputs[1]);
            if node.op == Op::Linear && format == Format::Nvfp4 && calibrated.awaits_rounding(name, ty)? {
                calibrated.round(name, ty, inputs.get_or_insert_with(|| Inputs::of(rows)))?;
            }
        }
        Ok(())
    }
}

fn finite(max: Option<f32>, name: &str) -> Result<f32> {
    max.with_context(|| format!("the values for `{name}` are not finite; check the checkpoint's weights"))
}
