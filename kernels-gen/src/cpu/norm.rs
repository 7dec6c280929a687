//! RMS, L2 and layer normalisation, alone and as steps of other kernels.

use eitri_ir::Signature;
use eitri_ir::number::BLOCK;
use eitri_ir::{L2Norm, RmsNorm};

use super::activations::each_block;
use super::frame::{Frame, by_rows};
use super::{Checked, Stage, whole_blocks, whole_groups};
use crate::emit::{Float, Int, Ptr};
use crate::norm::Norm;

pub fn stage(signature: &Signature) -> Checked<Stage> {
    let x = &signature.inputs[0];
    let norm = Norm::of(&signature.op)?;
    let run = norm.run_len(signature);
    whole_blocks("the length that is normalised", &[run])?;
    whole_groups(signature, run)?;
    let width = x.width();
    let stage = Stage::new(by_rows(x.extent()), move |f| {
        f.each_row(|row| f.k.each_by(0..width, run, |start| normalise_run(f, norm, row, start, run)));
    });
    // A layer norm keeps its centred run there.
    Ok(stage.with_scratch(if matches!(norm, Norm::Layer { .. }) { run * size_of::<f32>() } else { 0 }))
}

fn normalise_run<'k>(f: &Frame<'k>, norm: Norm, row: Int<'k>, start: Int<'k>, run: usize) {
    let into = |output: usize| {
        let out = f.output(output).starting_at(start);
        move |column: Int<'k>, block: Float<'k>| out.store(row, column, block)
    };
    match norm {
        Norm::L2(norm) => l2_norm(f.input(0).at(row, start), norm, into(0)),
        Norm::Rms(norm) => {
            rms_norm(f.input(0).at(row, start), run, f.pointer(Norm::RMS_WEIGHT), norm, into(0))
        }
        Norm::Layer { norm, has_bias } => {
            let x = f.input(0).starting_at(start);
            let sums = f
                .k
                .fold(0..run, BLOCK, &[f.k.zeros(BLOCK)], |column, sums| vec![sums[0] + x.load(row, column)]);
            let mean = sums[0].sum() / run as f32;
            each_block(f.k, run, |column| f.scratch.words(column).store(x.load(row, column) - mean));
            rms_norm(f.scratch, run, f.pointer(Norm::RMS_WEIGHT), norm, |column, block| {
                let bias = || f.pointer(Norm::LAYER_BIAS).words(start + column).floats(BLOCK);
                into(0)(column, if has_bias { block + bias() } else { block });
            });
        }
        Norm::AddRms(norm) => {
            let [residual, x] = [0, 1].map(|input| f.input(input).starting_at(start));
            let put_sum = into(0);
            each_block(f.k, run, |column| put_sum(column, residual.load(row, column) + x.load(row, column)));
            rms_norm(f.output(0).at(row, start), run, f.pointer(Norm::ADD_RMS_WEIGHT), norm, into(1));
        }
    }
}

/// Normalises `len` floats at `x`, and gives each block to `put` with its column.
pub fn rms_norm<'k>(
    x: Ptr<'k>,
    len: usize,
    weight: Ptr<'k>,
    norm: RmsNorm,
    put: impl FnOnce(Int<'k>, Float<'k>),
) {
    let factor = x.k.float(1.0) / (sum_of_squares(x, len) / len as f32 + norm.eps.0 as f32).sqrt();
    each_block(x.k, len, |column| {
        let [x, weight] = [x, weight].map(|values| values.words(column).floats(BLOCK));
        put(column, x * factor * (weight + norm.offset.0 as f32));
    });
}

pub fn l2_norm<'k>(x: Ptr<'k>, norm: L2Norm, put: impl FnOnce(Int<'k>, Float<'k>)) {
    let factor = x.k.float(1.0) / (sum_of_squares(x, norm.dim) + norm.eps.0 as f32).sqrt();
    each_block(x.k, norm.dim, |column| put(column, x.words(column).floats(BLOCK) * factor));
}

fn sum_of_squares(x: Ptr<'_>, len: usize) -> Float<'_> {
    let sums = x.k.fold(0..len, BLOCK, &[x.k.zeros(BLOCK)], |column, sums| {
        let block = x.words(column).floats(BLOCK);
        vec![block.mul_add(block, sums[0])]
    });
    sums[0].sum()
}
