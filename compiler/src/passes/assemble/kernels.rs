//! Compiles each distinct op once, and stores each distinct kernel once.

use anyhow::{Context, Result};
use eitri_ir::Signature;
use eitri_ir::artifact::{Arg, ArtifactWriter, Cubin, Kernel, Launch, Span};
use eitri_kernels_gen::{Code, KernelError, Lowering, Stage, Target};
use indexmap::map::Entry;
use indexmap::{IndexMap, IndexSet};
use rayon::prelude::*;

use super::ptxas::Ptxas;
use super::tied::TiedTables;
use crate::passes::fuse::Fusions;
use crate::progress;

pub struct Kernels {
    target: Target,
    tied: TiedTables,
    by_op_and_bucket: IndexMap<(Signature, usize), Lowered>,
}

pub struct Lowered {
    pub lowering: Lowering,
    /// Each stage's index in the artifact's kernels.
    kernels: Vec<usize>,
}

impl Lowered {
    pub fn launches(&self, args: Vec<Arg>) -> impl Iterator<Item = Launch> {
        self.kernels.iter().map(move |&kernel| Launch { kernel, args: args.clone(), prefetch: None })
    }
}

impl Kernels {
    pub fn new(target: Target, tied: TiedTables) -> Self {
        Self { target, tied, by_op_and_bucket: IndexMap::new() }
    }

    pub fn request(&mut self, signature: Signature, max_rows: usize) -> Result<&Lowering, KernelError> {
        let lowered = match self.by_op_and_bucket.entry((signature, max_rows)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (signature, _) = new.key();
                let lowering =
                    self.target.lower_tied(signature, max_rows, self.tied.layout_for(signature))?;
                new.insert(Lowered { lowering, kernels: vec![] })
            }
        };
        Ok(&lowered.lowering)
    }

    /// An op counts once for each bucket.
    pub fn len(&self) -> usize {
        self.by_op_and_bucket.len()
    }

    pub fn get(&self, signature: &Signature, max_rows: usize) -> &Lowered {
        &self.by_op_and_bucket[&(signature.clone(), max_rows)]
    }

    /// Compiles and writes all that was requested.
    pub fn compile(
        &mut self,
        fusions: &Fusions,
        ptxas: Option<&Ptxas>,
        out: &mut ArtifactWriter,
    ) -> Result<Vec<Kernel>> {
        let stages: Vec<&Stage> =
            self.by_op_and_bucket.values().flat_map(|lowered| &lowered.lowering.stages).collect();
        let bar = progress::steps("generating kernels", stages.len());
        let codes: Vec<Code> = stages
            .into_par_iter()
            .map(|stage| (stage.generate)().inspect(|_| bar.inc(1)))
            .collect::<Result<_, _>>()?;
        drop(bar);

        // Many ops have the same code in every bucket.
        let distinct: IndexSet<&Code> = codes.iter().collect();
        let written = write_codes(&distinct, ptxas, out)?;
        let mut indices = codes.iter().filter_map(|code| distinct.get_index_of(code));
        let mut table = IndexMap::new();
        for ((signature, _), lowered) in &mut self.by_op_and_bucket {
            for (stage, index) in lowered.lowering.stages.iter().zip(&mut indices) {
                let entry = table.entry((signature, index, stage.schedule));
                lowered.kernels.push(entry.index());
                entry.or_insert_with(|| Kernel {
                    name: stage.name.clone(),
                    ir: signature.module().to_string(),
                    fusions: fusions
                        .get(&signature.op)
                        .into_iter()
                        .flatten()
                        .map(|&rule| rule.into())
                        .collect(),
                    code: written[index].0,
                    entry_offset: distinct[index].entry_offset,
                    schedule: stage.schedule,
                    cubins: written[index].1.clone(),
                });
            }
        }
        Ok(table.into_values().collect())
    }
}

fn write_codes(
    codes: &IndexSet<&Code>,
    ptxas: Option<&Ptxas>,
    out: &mut ArtifactWriter,
) -> Result<Vec<(Span, Vec<Cubin>)>> {
    let mut write = |bytes: &[u8]| out.blob(bytes).context("cannot write the artifact");
    let mut written: Vec<(Span, Vec<Cubin>)> =
        codes.iter().map(|code| Ok((write(&code.bytes)?, vec![]))).collect::<Result<_>>()?;
    let Some(ptxas) = ptxas else { return Ok(written) };

    let jobs: Vec<(usize, &str)> = (0..codes.len())
        .flat_map(|index| ptxas.architectures.iter().map(move |&name| (index, name)))
        .collect();
    let bar = progress::steps("assembling kernels", jobs.len());
    let assemble = |&(index, architecture): &(usize, &str)| {
        ptxas.assemble(&codes[index].bytes, architecture).inspect(|_| bar.inc(1))
    };
    let assembled: Vec<_> = jobs.par_iter().with_max_len(1).map(assemble).collect::<Result<_>>()?;
    for ((index, architecture), one) in jobs.into_iter().zip(assembled) {
        let architecture = architecture.into();
        let code = write(&one.cubin)?;
        written[index].1.push(Cubin {
            architecture,
            code,
            registers: one.registers,
            spill_bytes: one.spill_bytes,
        });
    }
    Ok(written)
}
