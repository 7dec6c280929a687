//! Measures how much each group of weights harms the model's predictions by being NVFP4.
//!
//! A few short samples go through the model once as it is, and once more for each group. That group then has its
//! rounding error reversed and magnified, so that its effect stands out from the rounding of activations.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use eitri_ir::tensor::{Element, SourceTensor, Tensor, WeightError, Weights};
use eitri_ir::{Format, Module, Op, STEP, Type, Value, experts};
use half::bf16;
use indexmap::IndexSet;
use rayon::prelude::*;

use super::host::{CompiledStage, Host, Walk};
use super::stages::{Stage, cut, for_every_row};
use crate::passes::quantize::budget::Group;
use crate::progress;

/// So many samples are used, each with so many tokens.
const PROBES: usize = 4;
const PROBE_TOKENS: usize = 128;
/// A group's error is magnified this much.
const GAIN: f32 = 4.0;

/// The KL divergence that each group causes. `weights` are rounded as the artifact's would be.
pub fn measure(
    host: Host,
    definition: &Module,
    (weights, formats): (&dyn Weights, &HashMap<String, Format>),
    groups: &[Group],
    samples: &[Vec<u32>],
) -> Result<Vec<f64>> {
    let step = for_every_row(&definition.inline(definition.function(STEP).context("the model has no step")?));
    let logits = step.results[1];
    let inputs = step.nodes.iter().filter(|node| node.op == Op::Linear).map(|node| node.inputs[0]);
    let stages = cut(&step, &Vec::from_iter(inputs.chain([logits]).collect::<IndexSet<Value>>()));

    let widened: Vec<HashMap<String, Format>> =
        groups.iter().map(|group| with_int8(formats, group)).collect();
    let mut versions = vec![];
    for stage in &stages {
        versions.push((stage, formats));
        versions.extend(groups_in(stage, groups).map(|group| (stage, &widened[group])));
    }
    let mut compiled = host.compile(&versions)?.into_iter();
    let mut next = || compiled.next().expect("each version was compiled");

    // An odd distance meets more kinds of samples.
    let spaced = samples.iter().step_by((samples.len() / PROBES) | 1).take(PROBES);
    let mut plain: Vec<Walk> =
        spaced.map(|tokens| Walk::new(&tokens[..tokens.len().min(PROBE_TOKENS)])).collect();
    // A group's walks part from the plain ones at its first stage.
    let mut changed: Vec<Vec<Walk>> = vec![vec![]; groups.len()];
    let mut divergences = vec![0.0; groups.len()];
    let bar = progress::steps("measuring sensitivity", stages.len());
    for stage in bar.wrap_iter(stages.iter()) {
        let usual = next();
        let own: HashMap<usize, CompiledStage> =
            groups_in(stage, groups).map(|group| (group, next())).collect();
        for &group in own.keys() {
            if changed[group].is_empty() {
                changed[group] = plain.clone();
            }
        }
        let packed = usual.pack(weights)?;
        usual.run(&packed, &mut plain)?;
        for (group, walks) in changed.iter_mut().enumerate().filter(|(_, walks)| !walks.is_empty()) {
            match own.get(&group) {
                Some(own) => own.run(&own.pack(&Magnified::new(weights, &groups[group]))?, walks)?,
                None => usual.run(&packed, walks)?,
            }
            if stage.goal == logits {
                divergences[group] = divergence(&plain, walks, logits) / f64::from(GAIN * GAIN);
            }
            walks.iter_mut().for_each(|walk| walk.leave(stage));
        }
        plain.iter_mut().for_each(|walk| walk.leave(stage));
    }
    Ok(divergences)
}

fn with_int8(formats: &HashMap<String, Format>, group: &Group) -> HashMap<String, Format> {
    let mut formats = formats.clone();
    formats.extend(group.weights.iter().map(|(name, _)| (name.clone(), Format::Int8)));
    formats
}

/// The indices of the groups that a stage has weights of.
fn groups_in(stage: &Stage, groups: &[Group]) -> impl Iterator<Item = usize> {
    let is_loaded = |(name, _): &(String, Type)| {
        stage.function.nodes.iter().any(|node| matches!(&node.op, Op::Weight { name: own } if own == name))
    };
    (0..groups.len()).filter(move |&group| groups[group].weights.iter().any(is_loaded))
}

/// The mean over all rows.
fn divergence(plain: &[Walk], changed: &[Walk], logits: Value) -> f64 {
    let pairs: Vec<_> =
        plain.iter().zip(changed).flat_map(|(p, q)| p.rows(logits).zip(q.rows(logits))).collect();
    let each: Vec<f64> = pairs.par_iter().map(|(p, q)| row_divergence(p, q)).collect();
    each.iter().sum::<f64>() / each.len() as f64
}

/// Half the variance of the change in the logits is the KL divergence, to second order.
fn row_divergence(plain: &[f32], changed: &[f32]) -> f64 {
    /// Tokens that are this far behind the best are too rare to count.
    const NEGLIGIBLE: f32 = 12.0;
    let best = plain.iter().copied().fold(f32::MIN, f32::max);
    let mut moments = [0.0; 3];
    for (&logit, &other) in plain.iter().zip(changed).filter(|&(&logit, _)| logit > best - NEGLIGIBLE) {
        let weight = f64::from((logit - best).exp());
        let change = f64::from(other - logit);
        moments = [moments[0] + weight, moments[1] + weight * change, moments[2] + weight * change * change];
    }
    let [total, first, second] = moments;
    (second / total - (first / total).powi(2)) / 2.0
}

/// The weights of one group go from their rounded values past their true ones, [`GAIN`] times as far.
struct Magnified<'a> {
    weights: &'a dyn Weights,
    names: HashSet<String>,
}

impl<'a> Magnified<'a> {
    fn new(weights: &'a dyn Weights, group: &Group) -> Self {
        let members = group
            .weights
            .iter()
            .flat_map(|(name, ty)| experts::members(&Op::Weight { name: name.clone() }, ty));
        let name_of = |(leaf, _)| if let Op::Weight { name } = leaf { Some(name) } else { None };
        Self { weights, names: members.filter_map(name_of).collect() }
    }
}

impl Weights for Magnified<'_> {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        let given = self.weights.find(name, ty)?;
        if !self.names.contains(name) {
            return Ok(given);
        }
        let leaf = Op::Weight { name: name.into() };
        let rounded = Tensor::of_leaf(&leaf, &ty.with_format(Format::Nvfp4), self.weights)?;
        let width = ty.width();
        let mut bytes = vec![0; ty.shape()[0] * width * size_of::<bf16>()];
        bytes.par_chunks_mut(width * size_of::<bf16>()).enumerate().for_each(|(row, bytes)| {
            let range = row * width..(row + 1) * width;
            let pairs = given.values(range.clone()).into_iter().zip(rounded.values(range));
            for (place, (given, rounded)) in bytes.as_chunks_mut().0.iter_mut().zip(pairs) {
                *place = bf16::from_f32(rounded + GAIN * (given - rounded)).to_le_bytes();
            }
        });
        Ok(SourceTensor::Stored { element: Element::Bf16, bytes: bytes.into() })
    }
}
