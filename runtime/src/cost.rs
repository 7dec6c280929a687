//! What an op must move and multiply, and the time that a roofline gives that.

use anyhow::{Context, Result};
use eitri_ir::artifact::{Kernel, Roofline, Schedule};
use eitri_ir::step::Step;
use eitri_ir::{Extent, Format, Module, Op, Signature, Type};

/// The sizes of a step.
#[derive(Clone, Copy)]
pub struct Load {
    pub rows: usize,
    pub picked: usize,
    pub committed: usize,
    pub is_tree: bool,
}

impl Load {
    pub fn of(step: &Step) -> Self {
        Self {
            rows: step.rows.len(),
            picked: step.picked().count(),
            committed: step.committed,
            is_tree: step.is_tree,
        }
    }

    fn count(self, extent: Extent) -> usize {
        if extent == Extent::Picked { self.picked } else { self.rows }
    }
}

/// A kernel with its op.
pub struct Costed<'a> {
    pub kernel: &'a Kernel,
    pub signature: Signature,
}

impl<'a> Costed<'a> {
    pub fn all(kernels: &'a [Kernel]) -> Result<Vec<Self>> {
        let read = |kernel: &'a Kernel| {
            let signature = kernel.ir.parse::<Module>().ok().as_ref().and_then(Signature::of_module);
            Ok(Self {
                kernel,
                signature: signature.with_context(|| format!("cannot read the IR of `{}`", kernel.name))?,
            })
        };
        kernels.iter().map(read).collect()
    }

    /// The first operand and the first result.
    pub fn shape(&self) -> String {
        [&self.signature.inputs[0], &self.signature.outputs[0]].map(Type::to_string).join(" -> ")
    }

    /// An op's work counts towards its main stage.
    pub fn is_main_stage(&self) -> bool {
        self.kernel.name == self.signature.op.name()
    }

    /// Each operand and result once. What passes between an op's stages is left out.
    pub fn bytes(&self, load: Load) -> usize {
        self.bytes_of(load, |_| true)
    }

    /// The part of that which is values of some types.
    pub fn bytes_of(&self, load: Load, counts: fn(&Type) -> bool) -> usize {
        let Signature { op, inputs, outputs } = &self.signature;
        let attends = matches!(op, Op::Attention | Op::FusedAttention(_));
        let elements = |ty: &Type, is_input: bool| match *ty {
            Type::Tokens => load.rows,
            Type::Weight { .. } if *op == Op::Embed => load.rows * ty.width(),
            Type::Weight { ref shape, .. } => shape.iter().product(),
            Type::Rows { width, .. } if *op == Op::Pick => load.picked * width,
            Type::Rows { extent, width, .. } => load.count(extent) * width,
            Type::Top { k } => load.picked * (2 * k + 1),
            Type::Kv { heads, dim, .. } if attends => (load.committed + load.rows) * 2 * heads * dim,
            Type::Kv { heads, dim, .. } => {
                usize::from(!is_input || *op == Op::Commit) * load.rows * 2 * heads * dim
            }
            _ if !is_input && load.is_tree && *op != Op::Commit => 0,
            Type::Conv { channels, taps } => channels * (taps - 1),
            Type::Recurrent { heads, key_dim, value_dim } => heads * key_dim * value_dim,
        };
        let values = inputs.iter().map(|ty| (ty, true)).chain(outputs.iter().map(|ty| (ty, false)));
        let bits: f64 = values
            .filter(|(ty, _)| counts(ty))
            .map(|(ty, is_input)| elements(ty, is_input) as f64 * bits_of(ty))
            .sum();
        if self.is_main_stage() { (bits / 8.0) as usize } else { 0 }
    }

    /// The multiplications and additions of its matrix products.
    fn operations(&self, load: Load) -> usize {
        let Signature { op, inputs, .. } = &self.signature;
        let size = |ty: &Type| ty.shape().iter().product::<usize>();
        let products = match op {
            Op::Linear | Op::Matmul(_) => {
                load.count(inputs[0].extent()) * inputs[1..].iter().map(size).sum::<usize>()
            }
            Op::Attention | Op::FusedAttention(_) => {
                load.rows * (load.committed + load.rows / 2) * 2 * inputs[0].width()
            }
            _ => {
                load.rows
                    * 3
                    * inputs.iter().filter(|ty| matches!(ty, Type::Recurrent { .. })).map(size).sum::<usize>()
            }
        };
        if self.is_main_stage() { 2 * products } else { 0 }
    }

    /// A launch, and then whichever of memory and the tensor cores takes longer.
    pub fn modelled_seconds(&self, load: Load, roofline: &Roofline) -> f64 {
        let multiplying = match self.kernel.schedule {
            Schedule::Gpu { tensor_teraflops: Some(rate), .. } => {
                self.operations(load) as f64 / (f64::from(rate) * 1e12)
            }
            _ => 0.0,
        };
        let moving = self.bytes(load) as f64 / (f64::from(roofline.gigabytes_per_second) * 1e9);
        f64::from(roofline.launch_microseconds) * 1e-6 + moving.max(multiplying)
    }
}

fn bits_of(ty: &Type) -> f64 {
    match *ty {
        Type::Weight { format: Format::Int8, .. } => 8.0 + 32.0 / ty.width() as f64,
        _ => ty.format().bits(),
    }
}
