//! Packs each distinct weight once, in the order of first use, with one op's worth in memory at a time.

use anyhow::{Context, Result};
use eitri_ir::artifact::{ArtifactWriter, Span};
use eitri_ir::tensor::{Tensor, Weights};
use eitri_ir::{Function, Node, Op, Type};
use eitri_kernels_gen::cpu::{Packing, WeightLayout};
use indexmap::IndexMap;

use crate::progress;

#[derive(PartialEq, Eq, Hash)]
struct Blob {
    layout: WeightLayout,
    leaves: Vec<(Op, Type)>,
}

impl Blob {
    /// `None` if one of the weights is a parameter rather than a leaf.
    fn of(function: &Function, node: &Node, packing: &Packing) -> Option<Self> {
        let leaf = |&input| {
            let leaf = function.nodes.iter().find(|node| node.results == [input])?;
            Some((leaf.op.clone(), function.ty(input).clone()))
        };
        let leaves = node.inputs[packing.inputs.clone()].iter().map(leaf).collect::<Option<_>>()?;
        Some(Self { layout: packing.layout.clone(), leaves })
    }

    fn elements(&self) -> usize {
        self.leaves.iter().map(|(_, ty)| ty.shape().iter().product::<usize>()).sum()
    }
}

#[derive(Default)]
pub struct PackedWeights {
    blobs: IndexMap<Blob, Option<Span>>,
}

impl PackedWeights {
    /// Checks that the weights exist with the right shapes, without reading them.
    pub fn request(
        &mut self,
        function: &Function,
        node: &Node,
        packing: &Packing,
        weights: &dyn Weights,
    ) -> Result<()> {
        let blob = Blob::of(function, node, packing).with_context(|| {
            format!("@{} takes a weight as a parameter; load it with `weight`", function.name)
        })?;
        for (leaf, ty) in &blob.leaves {
            if let Op::Weight { name } = leaf {
                weights.find(name, &ty.shape())?;
            }
        }
        self.blobs.insert(blob, None);
        Ok(())
    }

    pub fn write(&mut self, weights: &dyn Weights, out: &mut ArtifactWriter) -> Result<()> {
        let bar = progress::steps("packing weights", self.blobs.keys().map(Blob::elements).sum());
        for (blob, span) in &mut self.blobs {
            let tensors = blob.leaves.iter().map(|(leaf, ty)| Tensor::of_leaf(leaf, ty, weights));
            let tensors: Vec<Tensor> = tensors.collect::<Result<_, _>>()?;
            *span = Some(
                out.stream(|out| blob.layout.write(&tensors, out)).context("cannot write the artifact")?,
            );
            bar.inc(blob.elements() as u64);
        }
        Ok(())
    }

    pub fn span(&self, function: &Function, node: &Node, packing: &Packing) -> Span {
        Blob::of(function, node, packing)
            .and_then(|blob| self.blobs[&blob])
            .expect("the weights were written")
    }
}
