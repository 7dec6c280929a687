//! The one cost model: what an op must move and multiply, and how long a target takes over that.
//!
//! Fusion chooses a program by it, and `inspect`, `verify` and `bench` report by it.

use crate::artifact::{Kernel, Manifest, Roofline, Schedule};
use crate::experts::expected_in_use;
use crate::gpu::{GpuSpec, Product};
use crate::layout::Strips;
use crate::step::Step;
use crate::{Extent, Format, Module, Op, Signature, Type};

/// The sizes of a step.
#[derive(Clone, Copy)]
pub struct StepSize {
    pub rows: usize,
    /// The rows that ask for logits.
    pub picked: usize,
    /// The tokens before the step, in each of its sequences.
    pub committed: usize,
    pub is_tree: bool,
    pub sequences: usize,
}

impl StepSize {
    pub fn of(step: &Step) -> Self {
        Self {
            rows: step.rows.len(),
            picked: step.picked().count(),
            committed: step.committed,
            is_tree: step.is_tree,
            sequences: 1,
        }
    }

    /// A draft tree, in which every row asks for logits.
    pub const fn tree(rows: usize, committed: usize) -> Self {
        Self { rows, picked: rows, committed, is_tree: true, sequences: 1 }
    }

    /// A prefill chunk or a decoded token, in which the last row asks for logits.
    pub const fn chain(rows: usize, committed: usize) -> Self {
        Self { rows, picked: 1, committed, is_tree: false, sequences: 1 }
    }

    /// A forest of `count` steps like this one.
    pub const fn times(self, count: usize) -> Self {
        Self {
            rows: count * self.rows,
            picked: count * self.picked,
            sequences: count * self.sequences,
            ..self
        }
    }

    fn count(self, extent: Extent) -> usize {
        extent.count(self.rows, self.picked)
    }
}

/// What one launch has to do. All of an op's work counts towards its main stage.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Each operand and result counts once. What passes between an op's stages is left out.
    pub bytes: usize,
    /// The multiplications and additions of its matrix products.
    pub operations: usize,
}

impl Work {
    /// The work of the launch of an op that is called `kernel_name`. The main stage has the op's own name.
    pub fn of_stage(signature: &Signature, kernel_name: &str, size: StepSize) -> Self {
        if kernel_name != signature.op.name() {
            return Self::default();
        }
        Self { bytes: bytes_moved(signature, size, |_| true), operations: 2 * products(signature, size) }
    }
}

/// The speeds of one target.
#[derive(Clone, Copy)]
pub struct CostModel {
    bytes_per_second: f64,
    launch_seconds: f64,
}

impl CostModel {
    /// CPUs differ too much for their times to be modelled, so only fusion uses these nominal figures.
    /// What it needs is their ratio: waking the threads takes about as long as reading 64 kB.
    pub const CPU: Self = Self { bytes_per_second: 32e9, launch_seconds: 2e-6 };

    pub fn of(roofline: &Roofline) -> Self {
        Self {
            bytes_per_second: f64::from(roofline.gigabytes_per_second) * 1e9,
            launch_seconds: f64::from(roofline.launch_microseconds) * 1e-6,
        }
    }

    /// A launch takes its fixed cost, and then whichever of memory and the tensor cores takes longer.
    pub fn seconds(self, work: Work, tensor_teraflops: Option<u32>) -> f64 {
        let moving = work.bytes as f64 / self.bytes_per_second;
        let multiplying =
            tensor_teraflops.map_or(0.0, |rate| work.operations as f64 / (f64::from(rate) * 1e12));
        self.launch_seconds + moving.max(multiplying)
    }
}

impl Schedule {
    /// The rate of the tensor cores that the kernel multiplies on, if it uses any.
    pub fn tensor_teraflops(self) -> Option<u32> {
        match self {
            Self::Gpu { tensor_teraflops, .. } => tensor_teraflops,
            Self::Cpu { .. } => None,
        }
    }
}

/// The bytes that an op reads and writes, among the values whose types `counts` accepts.
pub fn bytes_moved(signature: &Signature, size: StepSize, counts: fn(&Type) -> bool) -> usize {
    let mut bits = 0.0;
    for (types, access) in [(&signature.inputs, Access::Read), (&signature.outputs, Access::Write)] {
        for ty in types.iter().filter(|ty| counts(ty)) {
            bits += elements_moved(signature, ty, access, size) as f64 * bits_per_element(ty);
        }
    }
    (bits / 8.0) as usize
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

fn elements_moved(signature: &Signature, ty: &Type, access: Access, size: StepSize) -> usize {
    let op = &signature.op;
    // A tree leaves conv and recurrent states alone until its commit.
    let is_deferred = access == Access::Write && size.is_tree && *op != Op::Commit;
    match *ty {
        Type::Tokens => size.rows,
        Type::Weight { .. } if op.reads_a_table() => size.rows * ty.width(),
        // Steps are taken to be text.
        Type::Rows { .. } if *op == Op::EmbedOrInput && access == Access::Read => 0,
        Type::Weight { ref shape, .. } => match (signature.routing(), &shape[..]) {
            (Some([experts, chosen]), &[_, outputs, depth]) => {
                (expected_in_use(experts, chosen, size.rows) * (outputs * depth) as f64).round() as usize
            }
            _ => shape.iter().product(),
        },
        Type::Rows { width, .. } if *op == Op::Pick => size.picked * width,
        Type::Rows { extent, width, .. } => size.count(extent) * width,
        Type::Top { k } => size.picked * (2 * k + 1),
        Type::Routes { chosen, .. } => size.rows * 2 * chosen,
        Type::Kv { heads, dim, .. } => {
            let positions = match (op, access) {
                (Op::Attention(_) | Op::FusedAttention(_), _) => {
                    size.sequences * earlier_keys(op, size) + size.rows
                }
                (Op::Commit, _) | (_, Access::Write) => size.rows,
                (_, Access::Read) => 0,
            };
            positions * 2 * heads * dim
        }
        Type::Conv { .. } | Type::Recurrent { .. } if is_deferred => 0,
        Type::Conv { channels, taps } => size.sequences * channels * (taps - 1),
        Type::Recurrent { heads, key_dim, value_dim } => size.sequences * heads * key_dim * value_dim,
    }
}

/// How many of a sequence's committed positions attention reads.
fn earlier_keys(op: &Op, size: StepSize) -> usize {
    op.scores().and_then(|scores| scores.window).map_or(size.committed, |window| window.min(size.committed))
}

fn bits_per_element(ty: &Type) -> f64 {
    match *ty {
        // An int8 weight has one f32 scale for each row.
        Type::Weight { format: Format::Int8, .. } => 8.0 + 32.0 / ty.width() as f64,
        _ => ty.format().bits(),
    }
}

fn products(signature: &Signature, size: StepSize) -> usize {
    let Signature { op, inputs, .. } = signature;
    let elements = |ty: &Type| ty.shape().iter().product::<usize>();
    if let Some([experts, chosen]) = signature.routing() {
        let stacks = inputs.iter().filter(|ty| ty.shape().len() == 3);
        return size.rows * chosen * stacks.map(elements).sum::<usize>() / experts;
    }
    match op {
        Op::Linear | Op::Matmul(_) => {
            let weights: usize = inputs[1..].iter().map(elements).sum();
            size.count(inputs[0].extent()) * weights
        }
        Op::Attention(_) | Op::FusedAttention(_) => {
            let mean_keys = earlier_keys(op, size) + size.rows / size.sequences / 2;
            size.rows * mean_keys * 2 * inputs[0].width()
        }
        Op::PatchAttention(_) => size.rows * size.rows * 2 * signature.outputs[0].width(),
        // Each row recalls from a recurrent state, updates it and reads it.
        _ => {
            let states = inputs.iter().filter(|ty| matches!(ty, Type::Recurrent { .. }));
            size.rows * 3 * states.map(elements).sum::<usize>()
        }
    }
}

/// An artifact's kernel, with the op that it computes.
pub struct KernelOp<'a> {
    pub kernel: &'a Kernel,
    pub signature: Signature,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the IR of the kernel `{name}`: {cause}")]
pub struct UnreadableKernel {
    name: String,
    cause: String,
}

impl<'a> KernelOp<'a> {
    pub fn all(kernels: &'a [Kernel]) -> Result<Vec<Self>, UnreadableKernel> {
        kernels.iter().map(Self::of).collect()
    }

    fn of(kernel: &'a Kernel) -> Result<Self, UnreadableKernel> {
        let unreadable = |cause: String| UnreadableKernel { name: kernel.name.clone(), cause };
        let module = kernel.ir.parse::<Module>().map_err(|error| unreadable(error.to_string()))?;
        let signature = Signature::of_module(&module).ok_or_else(|| unreadable("it has no op".into()))?;
        Ok(Self { kernel, signature })
    }

    /// The types of the first operand and the first result, for people to read.
    pub fn shape(&self) -> String {
        format!("{} -> {}", self.signature.inputs[0], self.signature.outputs[0])
    }

    pub fn is_main_stage(&self) -> bool {
        self.kernel.name == self.signature.op.name()
    }

    pub fn work(&self, size: StepSize) -> Work {
        Work::of_stage(&self.signature, &self.kernel.name, size)
    }

    /// The rate of its tensor cores on any GPU that runs `target`.
    pub fn teraflops_on(&self, product: &Product, target: &str) -> Option<u32> {
        let stored = self.kernel.schedule.tensor_teraflops()?;
        let target = GpuSpec::named(target)?;
        let format = self.signature.inputs[0].format();
        let has_like_operands =
            Strips::of(&self.signature).is_some_and(|(_, strips)| strips.format == format);
        Some(if product == target.product {
            stored
        } else if has_like_operands && target.matmul.multiplies_small_floats() {
            product.teraflops(format)
        } else {
            product.mma_sync_teraflops
        })
    }

    pub fn modelled_seconds(&self, size: StepSize, roofline: &Roofline) -> f64 {
        CostModel::of(roofline).seconds(self.work(size), self.kernel.schedule.tensor_teraflops())
    }
}

impl Manifest {
    /// Replaces the speeds that it was stored with by those of another GPU that runs it.
    pub fn price_for(&mut self, product: &Product) -> Result<(), UnreadableKernel> {
        let rate = |kernel: &KernelOp| kernel.teraflops_on(product, &self.device.target);
        let rates: Vec<Option<u32>> = KernelOp::all(&self.kernels)?.iter().map(rate).collect();
        for (kernel, rate) in self.kernels.iter_mut().zip(rates) {
            if let Schedule::Gpu { tensor_teraflops, .. } = &mut kernel.schedule {
                *tensor_teraflops = rate;
            }
        }
        self.roofline = Some(product.roofline());
        Ok(())
    }
}
