//! Compiles each distinct op once, and stores each distinct kernel once.

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, ArtifactWriter, Kernel, Launch};
use eitri_kernels_gen::cpu::{self, Code, Isa, Lowering, Stage};
use eitri_kernels_gen::{KernelError, Signature};
use indexmap::IndexMap;
use indexmap::map::Entry;
use rayon::prelude::*;

use crate::progress;

#[derive(Default)]
pub struct Kernels {
    by_op_and_bucket: IndexMap<(Signature, usize), Lowered>,
}

pub struct Lowered {
    pub lowering: Lowering,
    /// Each stage's index in the artifact's kernels.
    kernels: Vec<usize>,
}

impl Lowered {
    pub fn launches(&self, args: Vec<Arg>) -> impl Iterator<Item = Launch> {
        self.kernels.iter().map(move |&kernel| Launch { kernel, args: args.clone() })
    }
}

impl Kernels {
    pub fn request(&mut self, signature: Signature, max_rows: usize) -> Result<&Lowering, KernelError> {
        let lowered = match self.by_op_and_bucket.entry((signature, max_rows)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let lowering = cpu::lower(&new.key().0, max_rows)?;
                new.insert(Lowered { lowering, kernels: vec![] })
            }
        };
        Ok(&lowered.lowering)
    }

    pub fn get(&self, signature: &Signature, max_rows: usize) -> &Lowered {
        &self.by_op_and_bucket[&(signature.clone(), max_rows)]
    }

    /// Compiles and writes all that was requested.
    pub fn compile(&mut self, isa: Isa, out: &mut ArtifactWriter) -> Result<Vec<Kernel>> {
        let bar = progress::steps("generating kernels", self.by_op_and_bucket.len());
        let ops: Vec<_> = self.by_op_and_bucket.iter().collect();
        let compile_op = |((signature, _), lowered): (&(Signature, usize), &Lowered)| {
            let codes = lowered.lowering.stages.iter().map(|stage| stage.compile(signature, isa)).collect();
            bar.inc(1);
            codes
        };
        let codes: Vec<Vec<Code>> = ops.into_par_iter().map(compile_op).collect::<Result<_, _>>()?;

        // Most ops have the same kernels in every bucket.
        let mut table = IndexMap::new();
        for (((signature, _), lowered), codes) in self.by_op_and_bucket.iter_mut().zip(codes) {
            for (stage, code) in lowered.lowering.stages.iter().zip(codes) {
                let entry = table.entry((signature, code, stage.grid, stage.scratch_bytes));
                lowered.kernels.push(entry.index());
                if let Entry::Vacant(new) = entry {
                    let kernel = write_kernel(signature, stage, &new.key().1, out)?;
                    new.insert(kernel);
                }
            }
        }
        Ok(table.into_values().collect())
    }
}

fn write_kernel(
    signature: &Signature,
    stage: &Stage,
    code: &Code,
    out: &mut ArtifactWriter,
) -> Result<Kernel> {
    let name = signature.op.name();
    Ok(Kernel {
        name: if stage.suffix.is_empty() { name } else { format!("{name}.{}", stage.suffix) },
        ir: signature.module().to_string(),
        code: out.blob(&code.bytes).context("cannot write the artifact")?,
        entry_offset: code.entry_offset,
        grid: stage.grid,
        scratch_bytes: stage.scratch_bytes,
    })
}
