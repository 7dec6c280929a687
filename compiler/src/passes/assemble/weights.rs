//! Packs each distinct weight once, in the order of first use, with one op's or one expert's worth in memory at a time.

use std::io::{self, Read};

use anyhow::{Context, Result};
use eitri_ir::artifact::{ArtifactWriter, Span};
use eitri_ir::layout::Packed;
use eitri_ir::tensor::Weights;
use eitri_ir::{Format, Function, Node, Op};
use eitri_kernels_gen::Packing;
use indexmap::IndexMap;

use crate::progress;

/// A GPU's memory moves whole lines of 128 bytes, two at a time.
pub const ALIGNMENT: usize = 256;
const UNWRITABLE: &str = "cannot write the artifact";

/// Returns `None` if one of the weights is a parameter rather than a leaf.
fn packed(function: &Function, node: &Node, packing: &Packing) -> Option<Packed> {
    let leaf = |&input| {
        let leaf = function.producer(input)?;
        Some((leaf.op.clone(), function.ty(input).clone()))
    };
    let leaves = node.inputs[packing.inputs.clone()].iter().map(leaf).collect::<Option<_>>()?;
    Some(Packed { layout: packing.layout.clone(), leaves })
}

#[derive(Default)]
pub struct PackedWeights {
    spans: IndexMap<Packed, Span>,
}

impl PackedWeights {
    pub fn request(&mut self, function: &Function, node: &Node, packing: &Packing) -> Result<()> {
        let packed = packed(function, node, packing).with_context(|| {
            format!("@{} takes a weight as a parameter; load it with `weight`", function.name)
        })?;
        let span = Span { offset: self.bytes().next_multiple_of(ALIGNMENT), len: packed.bytes() };
        self.spans.entry(packed).or_insert(span);
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.spans.last().map_or(0, |(_, span)| span.offset + span.len)
    }

    /// Checks that the weights exist with the right shapes, without reading them.
    pub fn check(&self, weights: &dyn Weights) -> Result<()> {
        for (leaf, ty) in self.spans.keys().flat_map(Packed::parts).flat_map(|part| part.leaves) {
            if let Op::Weight { name } = leaf {
                weights.find(&name, &ty.with_format(Format::F32))?;
            }
        }
        Ok(())
    }

    pub fn write(&self, weights: &dyn Weights, out: &mut ArtifactWriter) -> Result<Span> {
        let bar = progress::steps("packing weights", self.bytes());
        let mut end = 0;
        let span = out.stream(|out| {
            for (packed, span) in &self.spans {
                io::copy(&mut io::repeat(0).take((span.offset - end) as u64), out).context(UNWRITABLE)?;
                for part in packed.parts() {
                    part.layout.write(&part.tensors(weights)?, out).context(UNWRITABLE)?;
                }
                end = span.offset + span.len;
                bar.set_position(end as u64);
            }
            anyhow::Ok(())
        })?;
        assert_eq!(span.len, self.bytes(), "a layout wrote other than its size");
        Ok(span)
    }

    pub fn span(&self, function: &Function, node: &Node, packing: &Packing) -> Span {
        self.spans[&packed(function, node, packing).expect("the weights were requested")]
    }

    pub fn into_list(self) -> Vec<(Span, Packed)> {
        self.spans.into_iter().map(|(packed, span)| (span, packed)).collect()
    }
}
