//! Which layout each of an op's weights is packed in.

use std::ops::Range;

use eitri_ir::layout::{Strips, WeightLayout};
use eitri_ir::{Format, Signature, Type};

use crate::{Checked, tables};

/// Inputs of an op that are packed together. Each of their arguments points to the whole.
pub struct Packing {
    pub inputs: Range<usize>,
    pub layout: WeightLayout,
}

/// Only a matmul's layout depends on the target. An embedding that is `tied` to one takes its layout.
pub fn of(
    signature: &Signature,
    tied: Option<&WeightLayout>,
    matmul_layout: impl FnOnce(Strips) -> Checked<WeightLayout>,
) -> Checked<Vec<Packing>> {
    let merged = Strips::of(signature).map(|(_, strips)| strips);
    let mut packings = vec![];
    for (index, ty) in signature.inputs.iter().enumerate() {
        let Type::Weight { format, shape } = ty else { continue };
        let layout = match (&signature.op, format, &merged) {
            (_, _, Some(strips)) if strips.inputs().contains(&index) && *format == strips.format => continue,
            (_, _, Some(strips)) if strips.inputs().contains(&index) => {
                return Err("merged weights must share a format".into());
            }
            (op, ..) if op.reads_a_table() => tables::layout(ty, tied)?,
            (_, Format::F32, _) => {
                WeightLayout::Columns { rows: shape[0], columns: shape[1..].iter().product() }
            }
            _ => return Err(format!("the weight {ty} must be f32")),
        };
        packings.push(Packing { inputs: index..index + 1, layout });
    }
    if let Some(strips) = merged {
        packings.push(Packing { inputs: strips.inputs(), layout: matmul_layout(strips)? });
    }
    Ok(packings)
}
