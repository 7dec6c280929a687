//! `--bits N`: gives eight bits to the NVFP4 weights that do most harm, until the average is N.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use eitri_ir::{Format, Module, Op, STEP, Type, Value};
use indexmap::IndexMap;

/// The weights that one input is multiplied by. They share a format, so that they stay one matmul.
pub struct Group {
    pub weights: Vec<(String, Type)>,
}

impl Group {
    /// `open` names the weights that may change. Those of the MTP layer do not, since no reply depends on them.
    pub fn all(definition: &Module, open: &HashSet<&str>) -> Vec<Self> {
        let mut groups: IndexMap<(Value, bool), Self> = IndexMap::new();
        let mut taken = HashSet::new();
        let Some(step) = definition.function(STEP).map(|step| definition.inline(step)) else { return vec![] };
        for node in step.nodes.iter().filter(|node| matches!(node.op, Op::Linear | Op::ExpertLinear)) {
            let weight = node.inputs[1];
            let name = step.weight_name(weight).filter(|name| open.contains(name));
            if let Some(name) = name.filter(|name| taken.insert(*name)) {
                let group = groups.entry((node.inputs[0], node.op.reads_experts()));
                group
                    .or_insert(Self { weights: vec![] })
                    .weights
                    .push((name.into(), step.ty(weight).clone()));
            }
        }
        groups.into_values().collect()
    }

    /// What it adds to the artifact to give the group eight bits, apart from padding.
    fn further_bytes(&self) -> usize {
        let parameters: usize = self.weights.iter().map(|(_, ty)| ty.shape().iter().product::<usize>()).sum();
        (parameters as f64 * (8.0 - Format::Nvfp4.bits()) / 8.0) as usize
    }
}

/// The bytes that an artifact's weights may take.
#[derive(Clone, Copy)]
pub struct Budget {
    bytes: usize,
    /// What is left of them with all groups in NVFP4.
    spare: usize,
}

impl Budget {
    pub fn new(bits: f64, definition: &Module, least_bytes: usize) -> Result<Self> {
        let parameters = definition.parameters().values().sum::<usize>() as f64;
        let bytes = (bits * parameters / 8.0) as usize;
        let least_bits = (800.0 * least_bytes as f64 / parameters).ceil() / 100.0;
        ensure!(
            bytes >= least_bytes,
            "with the other flags this model needs {least_bits} bits a weight; raise --bits, or give more of it \
             four bits with --head or --format"
        );
        Ok(Self { bytes, spare: bytes - least_bytes })
    }

    /// Chooses the groups that do most harm for their size. `bytes_with` gives the exact size with some groups.
    pub fn spend<'g>(
        self,
        groups: &'g [Group],
        harms: &[f64],
        bytes_with: impl Fn(&[&Group]) -> Result<usize>,
    ) -> Result<Vec<&'g Group>> {
        let worth = |&(group, harm): &(&Group, &f64)| harm / group.further_bytes() as f64;
        let mut ranked: Vec<(&Group, &f64)> = groups.iter().zip(harms).collect();
        ranked.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
        let mut spare = self.spare;
        let mut chosen = vec![];
        for (group, _) in ranked {
            if let Some(rest) = spare.checked_sub(group.further_bytes()) {
                spare = rest;
                chosen.push(group);
            }
        }
        while bytes_with(&chosen)? > self.bytes {
            chosen.pop();
        }
        Ok(chosen)
    }
}
