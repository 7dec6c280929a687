//! The elementwise ops, row by row.

use eitri_ir::Signature;

use super::Stage;
use super::activations::each_block;
use super::frame::by_rows;
use crate::Checked;
use crate::elementwise::{Operands, check};

pub fn stage(signature: &Signature) -> Checked<Stage> {
    check(signature)?;
    let (signature, extent) = (signature.clone(), signature.outputs[0].extent());
    Ok(Stage::new(by_rows(extent), move |f| {
        let operands = Operands {
            step: f.step,
            load: &|input, row, column| f.input(input).load(row, column),
            weight: &|input| f.pointer(input),
        };
        let (out, width) = (f.output(0), signature.outputs[0].width());
        f.each_row(|row| {
            each_block(f.k, width, |column| out.store(row, column, operands.block(&signature, row, column)))
        });
    }))
}
