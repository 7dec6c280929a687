//! The elementwise ops, row by row.

use eitri_ir::Signature;
use eitri_ir::layout::WeightLayout;

use super::Stage;
use super::activations::each_block;
use super::frame::by_rows;
use crate::Checked;
use crate::elementwise::{Elementwise, Operands};

pub fn stage(signature: &Signature, tied: Option<&WeightLayout>) -> Checked<Stage> {
    let op = Elementwise::of(signature, tied)?;
    let extent = signature.outputs[0].extent();
    let width = signature.outputs[0].width();
    Ok(Stage::new(by_rows(extent), move |f| {
        let operands = Operands {
            step: f.step,
            load: &|input, row, column| f.input(input).load(row, column),
            pointer: &|input| f.pointer(input),
        };
        let out = f.output(0);
        f.each_row(|row| {
            each_block(f.k, width, |column| out.store(row, column, operands.block(&op, row, column)))
        });
    }))
}
