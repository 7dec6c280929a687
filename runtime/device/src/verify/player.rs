//! Takes a check's program through its script.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use eitri_ir::artifact::{Check, Launch};
use eitri_ir::cost::KernelOp;
use eitri_ir::interp::Rows;
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::tensor::RandomWeights;

use super::script::{Action, IMAGES, MAIN, SEQUENCES, Share};
use crate::check_weights::CheckWeights;
use crate::device::Device;
use crate::program::{Capacity, Part, Program, Sequence};

/// The rows of each result of a step.
pub type Results = Vec<Rows>;

pub struct Player {
    pub program: Program,
    pages: Vec<u32>,
    /// A fill ends before the first of these kernels.
    attention: HashSet<usize>,
}

impl Player {
    pub fn new(
        device: &Device,
        check: &Check,
        kernels: &[KernelOp],
        weights: &RandomWeights,
        script: &[Action],
    ) -> Result<Self> {
        let positions: usize =
            script.iter().flat_map(Action::shares).map(|share| share.step.rows.len()).sum();
        // Reversed pages and slots show whether kernels follow the descriptor.
        let pages: Vec<u32> = (0..(SEQUENCES * positions.div_ceil(PAGE_TOKENS)) as u32).rev().collect();
        let capacity = Capacity { pages: pages.len(), slots: SEQUENCES, sequences: SEQUENCES };
        let program = device.check_program(check, &CheckWeights::pack(check, weights)?, capacity)?;
        let attends = |&index: &usize| kernels[index].signature.op.scores().is_some();
        Ok(Self { program, pages, attention: (0..kernels.len()).filter(attends).collect() })
    }

    /// Goes back to the script's start.
    pub fn rewind(&mut self) -> Result<()> {
        (0..SEQUENCES).try_for_each(|slot| self.program.set_slot(slot, None))
    }

    /// A fill has no results.
    pub fn play(&mut self, action: &Action) -> Result<Results> {
        let shares = action.shares();
        let parts: Vec<Part> = shares
            .iter()
            .map(|share| Part { sequence: sequence(&self.pages, share.sequence), step: &share.step })
            .collect();
        let all_rows = |index: usize| shares.iter().flat_map(|share| share.inputs[index].concat()).collect();
        let inputs: Vec<Vec<f32>> = (0..shares[0].inputs.len()).map(all_rows).collect();
        let inputs: Vec<&[f32]> = inputs.iter().map(Vec::as_slice).collect();
        if let Action::Fill(_) = action {
            self.program.run_until(parts[0], &inputs, |launch| self.attention.contains(&launch.kernel))?;
            return Ok(vec![]);
        }
        self.program.run(&parts, &inputs, None)?;
        let rows_of = |index| self.program.output(index).map(<[f32]>::to_vec).collect();
        let results = (0..self.program.result_count()).map(rows_of).collect();
        self.program.commit(&shares.iter().map(|share| share.step.rows.len() - 1).collect::<Vec<_>>())?;
        if shares[0].settles {
            self.program.settle()?;
        }
        Ok(results)
    }

    /// Decodes the accepted rows of a tree or a forest one by one, and says whether each has the bits that it had
    /// in `together`. Without a state the rows do not depend on each other, so the last one stands for the path.
    pub fn decodes_alike(&mut self, shares: &[Share], together: &Results, has_state: bool) -> Result<bool> {
        let mut first_row = 0;
        let mut is_alike = true;
        for share in shares {
            let rows = share.step.rows.len();
            let path: Vec<usize> =
                share.step.lineage(rows - 1).take(if has_state { rows } else { 1 }).collect();
            for &row in path.iter().rev() {
                let alone = self.play(&Action::Step(vec![share.row_alone(row)]))?;
                let own: Results = together.iter().map(|all| vec![all[first_row + row].clone()]).collect();
                is_alike &= have_same_bits(&alone, &own);
            }
            first_row += rows;
        }
        Ok(is_alike)
    }

    /// The launches before it run first, since a kernel that follows routes cannot take whatever memory holds.
    pub fn time(&mut self, share: &Share, launch: &Launch) -> Result<Duration> {
        let part = Part { sequence: sequence(&self.pages, MAIN), step: &share.step };
        let inputs: Vec<Vec<f32>> = share.inputs.iter().map(|rows| rows.concat()).collect();
        let inputs: Vec<&[f32]> = inputs.iter().map(Vec::as_slice).collect();
        self.program.run_until(part, &inputs, |next| next == launch)?;
        self.program.time(part.sequence, &share.step, launch)
    }
}

pub fn have_same_bits(a: &Results, b: &Results) -> bool {
    let [a, b] = [a, b].map(|results| results.iter().flatten().flatten().map(|number| number.to_bits()));
    a.eq(b)
}

fn sequence(pages: &[u32], index: usize) -> Sequence<'_> {
    let own_pages = pages.len() / SEQUENCES;
    Sequence { pages: &pages[index * own_pages..][..own_pages], slot: SEQUENCES - 1 - index, images: &IMAGES }
}
