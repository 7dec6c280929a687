//! The reference interpreter. It defines the right answer and makes no effort to be fast:
//! values are f32, sums are f64, and numbers are rounded only where the IR says so.

mod experts;
mod image;
mod rows;
mod state;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rows::Matrix;
use state::State;

use crate::experts::{members, stack_len};
use crate::image::{Coordinates, GROUP_PATCHES, ImageSize, ImageSpan};
use crate::number::round;
use crate::operands::{attention, conv, delta_rule, kv_append};
use crate::step::Step;
use crate::tensor::{Tensor, WeightError, Weights};
use crate::{Function, Module, Op, Type, Value};

/// One vector for each row.
pub type Rows = Vec<Vec<f32>>;

#[derive(Clone)]
enum Data<'w> {
    Tokens,
    /// Its rows are decoded as they are read, so that the largest weights fit in memory.
    Matrix(Arc<Matrix<'w>>),
    Stack(Arc<[Matrix<'w>]>),
    Rows(Arc<Rows>),
    State(Arc<State>),
}

impl<'w> Data<'w> {
    fn matrix(&self) -> &Matrix<'w> {
        match self {
            Self::Matrix(matrix) => matrix,
            _ => unreachable!("the verifier expects a matrix here"),
        }
    }

    fn stack(&self) -> &[Matrix<'w>] {
        match self {
            Self::Stack(stack) => stack,
            _ => unreachable!("the verifier expects a stack here"),
        }
    }

    fn rows(&self) -> &Rows {
        match self {
            Self::Rows(rows) => rows,
            _ => unreachable!("the verifier expects numbers here"),
        }
    }

    fn state(&self) -> &State {
        match self {
            Self::State(state) => state,
            _ => unreachable!("the verifier expects a state here"),
        }
    }
}

/// One entry point of a verified module, with the state of one sequence.
#[derive(Clone)]
pub struct Interpreter<'w> {
    function: Function,
    leaves: HashMap<Value, Data<'w>>,
    states: Vec<Data<'w>>,
    /// The sequence's images, in order.
    pub images: Vec<ImageSpan>,
}

impl<'w> Interpreter<'w> {
    pub fn new(module: &Module, entry: &Function, weights: &'w dyn Weights) -> Result<Self, WeightError> {
        let function = module.inline(entry);
        let mut leaves = HashMap::new();
        for node in function.nodes.iter().filter(|node| node.op.is_leaf()) {
            leaves.insert(node.results[0], leaf(&node.op, function.ty(node.results[0]), weights)?);
        }
        let states = function
            .states(&function.params)
            .map(|state| Data::State(Arc::new(State::empty(function.ty(state)))))
            .collect();
        Ok(Self { function, leaves, states, images: vec![] })
    }

    /// Runs a step. `inputs` are the entry's activation parameters; the result is all that it
    /// returns besides state. A row of a `top` value is read by [`crate::step::Top::from_words`].
    pub fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows> {
        let results = self.results(&self.function, step, inputs);
        let (states, outputs): (Vec<Data>, Vec<Data>) =
            results.into_iter().partition(|data| matches!(data, Data::State(_)));
        if !states.is_empty() {
            self.states = states;
        }
        outputs.iter().map(|data| data.rows().clone()).collect()
    }

    /// Runs a function whose rows are the patches of one image.
    pub fn encode(&mut self, size: ImageSize, inputs: &[Rows]) -> Vec<Rows> {
        self.images = vec![ImageSpan { start: 0, size }];
        self.step(&Step::default(), inputs)
    }

    /// Runs only the ops of a step that its states depend on.
    pub fn advance(&mut self, step: &Step, inputs: &[Rows]) {
        let mut function = self.function.clone();
        function.results = self.function.states(&self.function.results).collect();
        let mut needed: HashSet<Value> = function.results.iter().copied().collect();
        for node in self.function.nodes.iter().rev() {
            if node.results.iter().any(|result| needed.contains(result)) {
                needed.extend(&node.inputs);
            }
        }
        function.nodes.retain(|node| node.results.iter().any(|result| needed.contains(result)));
        self.states = self.results(&function, step, inputs);
    }

    fn results(&self, function: &Function, step: &Step, inputs: &[Rows]) -> Vec<Data<'w>> {
        let mut inputs = inputs.iter();
        let mut states = self.states.iter();
        let args = self.function.params.iter().map(|&param| match self.function.ty(param) {
            Type::Tokens => Data::Tokens,
            ty if ty.is_state() => states.next().expect("one state for each parameter").clone(),
            // A step of text needs no embeddings of images.
            _ => Data::Rows(Arc::new(inputs.next().cloned().unwrap_or_default())),
        });
        run(function, args.collect(), self.leaves.clone(), step, &self.images)
    }

    /// Commits the path of the last step, a tree, that ends at row `accepted`.
    pub fn commit(&mut self, tree: &Step, accepted: usize) {
        for state in &mut self.states {
            *state = Data::State(Arc::new(state.state().commit(tree, accepted)));
        }
    }
}

/// A vector is one row, and a filter has one for each channel.
fn leaf<'w>(op: &Op, ty: &Type, weights: &'w dyn Weights) -> Result<Data<'w>, WeightError> {
    let matrix = |op: &Op, ty: &Type| {
        Ok(Matrix { tensor: Tensor::of_leaf(op, ty, weights)?, rows: ty.shape()[0], width: ty.width() })
    };
    let shape = ty.shape();
    if stack_len(op, ty).is_some() {
        return members(op, ty)
            .iter()
            .map(|(op, ty)| matrix(op, ty))
            .collect::<Result<_, _>>()
            .map(Data::Stack);
    }
    if shape.len() == 2 {
        return Ok(Data::Matrix(Arc::new(matrix(op, ty)?)));
    }
    let len: usize = shape.iter().product();
    let width = if shape.len() > 1 { len / shape[0] } else { len };
    let values = Tensor::of_leaf(op, ty, weights)?.values(0..len);
    Ok(Data::Rows(Arc::new(values.chunks(width).map(<[f32]>::to_vec).collect())))
}

fn run<'w>(
    function: &Function,
    args: Vec<Data<'w>>,
    mut values: HashMap<Value, Data<'w>>,
    step: &Step,
    images: &[ImageSpan],
) -> Vec<Data<'w>> {
    values.extend(function.params.iter().copied().zip(args));
    for node in function.nodes.iter().filter(|node| !node.op.is_leaf()) {
        let inputs: Vec<Data> = node.inputs.iter().map(|input| values[input].clone()).collect();
        let results = match node.op.definition(&function.types(&node.inputs)) {
            Some(definition) => {
                run(&definition.expect("the verifier typed this node"), inputs, HashMap::new(), step, images)
            }
            None => evaluate(&node.op, &inputs, step, images),
        };
        values.extend(node.results.iter().copied().zip(results));
    }
    function.results.iter().map(|result| values[result].clone()).collect()
}

fn evaluate<'w>(op: &Op, inputs: &[Data<'w>], step: &Step, images: &[ImageSpan]) -> Vec<Data<'w>> {
    let position = |row: usize| step.committed + step.lineage(row).count() - 1;
    let x = |index: usize| inputs[index].rows();
    let vector = |index: usize| &inputs[index].rows()[0][..];
    let each = |f: &dyn Fn(&[f32]) -> Vec<f32>| x(0).iter().map(|row| f(row)).collect();
    let pairs = |f: fn(&[f32], &[f32]) -> Vec<f32>| x(0).iter().zip(x(1)).map(|(a, b)| f(a, b)).collect();
    let with_state =
        |(rows, state): (Rows, State)| vec![Data::Rows(Arc::new(rows)), Data::State(Arc::new(state))];
    let result: Rows = match op {
        Op::Embed => step.rows.iter().map(|row| inputs[1].matrix().row(row.token as usize)).collect(),
        Op::EmbedOrInput => {
            let embed = |row: usize| match Coordinates::at(position(row), images).is_image {
                0 => inputs[1].matrix().row(step.rows[row].token as usize),
                _ => x(2)[row].clone(),
            };
            (0..step.rows.len()).map(embed).collect()
        }
        Op::Linear => rows::linear(x(0), inputs[1].matrix()),
        Op::RmsNorm(norm) => each(&|row| rows::rms_norm(row, vector(1), norm)),
        Op::L2Norm(norm) => each(&|row| rows::l2_norm(row, norm)),
        Op::LayerNorm { eps } => each(&|row| rows::layer_norm(row, vector(1), *eps)),
        Op::Add => pairs(|a, b| a.iter().zip(b).map(|(a, b)| a + b).collect()),
        Op::Bias => each(&|row| row.iter().zip(vector(1)).map(|(x, bias)| x + bias).collect()),
        Op::Mul => pairs(|a, b| a.iter().zip(b).map(|(a, b)| a * b).collect()),
        Op::MulRows => pairs(|row, factor| row.iter().map(|x| x * factor[0]).collect()),
        Op::Silu => each(&|row| row.iter().map(|&x| x * rows::sigmoid(x)).collect()),
        Op::Sigmoid => each(&|row| row.iter().map(|&x| rows::sigmoid(x)).collect()),
        Op::Gelu { tanh } => each(&|row| row.iter().map(|&x| rows::gelu(x.into(), *tanh) as f32).collect()),
        Op::Scale { factor } => each(&|row| row.iter().map(|&x| x * factor.0 as f32).collect()),
        Op::SoftCap { limit } => {
            each(&|row| row.iter().map(|&x| rows::soft_cap(x.into(), *limit) as f32).collect())
        }
        Op::Decay => each(&|row| rows::decay(row, vector(1), vector(2))),
        Op::Concat => pairs(|a, b| [a, b].concat()),
        Op::Slice(slice) => each(&|row| {
            row.chunks(slice.period).flat_map(|run| &run[slice.start..][..slice.len]).copied().collect()
        }),
        Op::Rope(rope) => {
            let images = if rope.axes.is_some() { images } else { &[] };
            let axes = |row: usize| Coordinates::at(position(row), images).axes;
            x(0).iter().enumerate().map(|(row, values)| rows::rope(values, axes(row), rope)).collect()
        }
        Op::Quantize { to } => {
            each(&|row| round(row, *to, if to.has_tensor_scale() { vector(1)[0] } else { 1.0 }))
        }
        Op::Widen => x(0).clone(),
        Op::Route { chosen } => each(&|row| experts::route(row, *chosen)),
        Op::ExpertLinear => experts::linear(x(0), inputs[1].stack(), x(2)),
        Op::Combine => pairs(experts::combine),
        Op::AddGrid => image::add_grid(x(0), inputs[1].matrix(), images[0].size),
        Op::PatchAttention(op) => image::attention(x(0), op, images[0].size),
        Op::Merge => x(0).chunks(GROUP_PATCHES).map(<[Vec<f32>]>::concat).collect(),
        Op::Pick => step.picked().map(|row| x(0)[row].clone()).collect(),
        Op::TopK { k } => each(&|row| rows::top_k(row, *k)),
        Op::Attention(scores) => {
            state::attention(x(attention::QUERIES), inputs[attention::CACHE].state(), scores, step)
        }
        Op::KvAppend => {
            use kv_append::{CACHE, KEYS, VALUES};
            let cache = state::kv_append(inputs[CACHE].state(), x(KEYS), x(VALUES), step);
            return vec![Data::State(Arc::new(cache))];
        }
        Op::Conv => {
            return with_state(state::conv(x(conv::X), x(conv::FILTER), inputs[conv::HISTORY].state(), step));
        }
        Op::DeltaRule => {
            use delta_rule::{BETA, DECAY, KEYS, QUERIES, STATE, VALUES};
            let streams = [QUERIES, KEYS, VALUES, DECAY, BETA].map(x);
            return with_state(state::delta_rule(streams, inputs[STATE].state(), step));
        }
        Op::Weight { .. } | Op::Constant { .. } | Op::Call { .. } | Op::Commit => {
            unreachable!("`{}` is not evaluated within a step", op.name())
        }
        Op::FusedNorm(_)
        | Op::FusedLayerNorm { .. }
        | Op::Matmul(_)
        | Op::RopeAppend(_)
        | Op::FusedAttention(_)
        | Op::GatedDelta(_)
        | Op::ExpertSwiglu { .. }
        | Op::FusedCombine => {
            unreachable!("`{}` is evaluated through its definition", op.name())
        }
    };
    vec![Data::Rows(Arc::new(result))]
}
