//! The bytes that the 27B and the 35B move in one step, by the simulator's counters.

use std::{env, fs};

use eitri_device::Capacity;
use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::number::{BLOCK, Nvfp4, TensorScale};
use eitri_ir::step::{PAGE_TOKENS, Step};
use eitri_ir::tensor::{RandomWeights, SourceTensor, WeightError, Weights};
use eitri_ir::{Format, Module, Op, Type};
use eitri_kernels_gen::Target;
use eitri_tests::api::with;
use eitri_tests::fixtures::W4A4;
use eitri_tests::models::{define, slice_of_the_27b, slice_of_the_35b};
use eitri_tests::random;
use eitri_tests::runners::{Compiled, Runner};
use gpu_sim::driver::COUNTERS_VARIABLE;
use gpu_sim::{Counters, Traffic};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::Bench;

const ROWS: usize = 16;
const CONTEXT: usize = 13_500;
const VOCABULARY: usize = 248_320;
/// The LM head has most of the weights that are simulated, so one part of it stands for the whole.
const HEAD_PARTS: usize = 20;

/// The floor follows from the published dimensions: 4.5 bits for each weight of a linear, FP8 KV, and f32
/// states.
const FLOOR: usize = {
    let mlp = 3 * 5120 * 17408;
    let delta = 5120 * (10240 + 6144 + 2 * 48) + 6144 * 5120;
    let attention = 5120 * (12288 + 2 * 1024) + 6144 * 5120;
    let weights = (64 * mlp + 48 * delta + 16 * attention + VOCABULARY * 5120) * 9 / 16;
    weights + 16 * CONTEXT * 2 * 4 * 256 + 48 * (48 * 128 * 128 + 3 * 10240) * 4
};

/// A longer context would only hide waste.
const SHORT_CONTEXT: usize = 100;

/// The same for one row of the 35B. It takes eight experts and the shared one, its routers have 16 bits, and
/// it writes the states that it reads.
const FLOOR_35B: usize = {
    let experts = 9 * 3 * 2048 * 512;
    let delta = 2048 * (8192 + 4096 + 2 * 32) + 4096 * 2048;
    let attention = 2048 * (8192 + 2 * 512) + 4096 * 2048;
    let weights = (40 * experts + 30 * delta + 10 * attention + VOCABULARY * 2048) * 9 / 16;
    let routers = 40 * 257 * 2048 * 2;
    weights + routers + 10 * SHORT_CONTEXT * 2 * 2 * 256 + 2 * 30 * (32 * 128 * 128 + 3 * 8192) * 4
};

/// Traffic does not depend on the weights' values, and quantizing real ones would take most of the time.
struct ZeroMatrices;

impl Weights for ZeroMatrices {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        if ty.format() != Format::Nvfp4 {
            return RandomWeights(0).find(name, ty);
        }
        let len: usize = ty.shape().iter().product();
        Ok(SourceTensor::Nvfp4(Nvfp4 {
            codes: vec![0; len / 2].into(),
            block_scales: vec![0; len / BLOCK].into(),
            tensor_scale: TensorScale::Multiplier(1.0),
        }))
    }
}

pub fn a_verify_step_of_the_27b_is_near_the_floor(bench: Bench) {
    let module = whole_model(slice_of_the_27b(), 64, bench);
    let mut tree: Step = random::step(&mut random::seeded("tree"), CONTEXT, ROWS, true, 1);
    for row in tree.rows.iter_mut() {
        row.wants_logits = true;
    }
    let (launches, moved) = whole_step(&module, &tree, bench, |name, part| {
        let distinct = part.reads_each_weight_once(name, 0);
        assert!((part.weight_bytes - 2048..=part.weight_bytes).contains(&distinct));
    });
    println!("{} times the floor of {FLOOR}", moved as f64 / FLOOR as f64);
    assert!(launches < 8 * 64 && (FLOOR..=FLOOR * 105 / 100).contains(&moved));
}

pub fn one_row_of_the_35b_is_near_the_floor(bench: Bench) {
    let module = whole_model(slice_of_the_35b(), 40, bench);
    let step = Step::chain(SHORT_CONTEXT, &[0], true);
    let (_, moved) = whole_step(&module, &step, bench, |name, part| _ = part.reads_each_weight_once(name, 0));
    println!("{} times the floor of {FLOOR_35B}", moved as f64 / FLOOR_35B as f64);
    assert!((FLOOR_35B..=FLOOR_35B * 110 / 100).contains(&moved));
}

/// There are so few experts that each is chosen by about 27 rows.
pub fn an_expert_is_read_once_however_many_rows_chose_it(bench: Bench) {
    let module = whole_model(with(slice_of_the_35b(), json!({ "num_experts": 12 })), 4, bench);
    let part = Part::run(&module, "attention_layer", &Step::chain(0, &[0; 40], true), bench);
    // Each choice loads a tensor scale for each of its outputs.
    let scale_bytes = 40 * 8 * 2048 * size_of::<f32>();
    let distinct = part.reads_each_weight_once("12 experts", scale_bytes);
    // Thor normalises twice, for the experts' 16-bit rows and for the shared expert's NVFP4 rows.
    let norm_bytes = 2048 * size_of::<f32>();
    assert!((part.weight_bytes - 4096..=part.weight_bytes + norm_bytes).contains(&distinct));
}

fn whole_model(slice: Value, layers: usize, bench: Bench) -> Module {
    let sizes = json!({ "num_hidden_layers": layers, "full_attention_interval": 4, "vocab_size": VOCABULARY / HEAD_PARTS });
    eitri::optimise(&define(&with(slice, sizes)), bench.options(W4A4)).unwrap()
}

/// The launches of a step but the embedding's, and the bytes that they move. One layer of each kind stands for all.
fn whole_step(module: &Module, step: &Step, bench: Bench, check: impl Fn(&str, &Part)) -> (usize, usize) {
    let calls = |name: &str| {
        let nodes = module.function("step").unwrap().nodes.iter();
        nodes.filter(|node| matches!(&node.op, Op::Call { function, .. } if function == name)).count()
    };
    let mut launches = 0;
    let mut moved = 0;
    let mut loaded = 0;
    for name in ["delta_layer", "attention_layer", "final_norm", "head"] {
        let part = Part::run(module, name, step, bench);
        check(name, &part);
        let repeats = if name == "head" { HEAD_PARTS } else { calls(name) };
        for Counters { all, .. } in &part.launches {
            moved += repeats * (all.distinct_bytes_read + all.distinct_bytes_written);
            loaded += repeats * all.total_bytes_loaded;
        }
        launches += calls(name) * part.launches.len();
    }
    println!("{launches} launches move {moved} distinct bytes, and load {loaded} with repeats");
    (launches, moved)
}

/// What one function of a model did in a step.
struct Part {
    launches: Vec<Counters>,
    weight_bytes: usize,
}

impl Part {
    fn run(module: &Module, name: &str, step: &Step, bench: Bench) -> Self {
        let function = module.function(name).unwrap().clone();
        let artifact = NamedTempFile::new().unwrap().into_temp_path();
        let widths: Vec<usize> =
            function.types(&function.params).iter().filter(|ty| !ty.is_state()).map(Type::width).collect();
        let part = Module { functions: vec![function] };
        let model = ModelInfo { vocabulary: 1, ..ModelInfo::default() };
        eitri::compile_module(&part, Some(&ZeroMatrices), model, Target::Gpu(bench.gpu), &artifact).unwrap();

        let log = || fs::read_to_string(env::var(COUNTERS_VARIABLE).unwrap()).unwrap_or_default();
        let earlier = log().lines().count();
        let mut source = random::seeded(name);
        let rows = step.rows.len();
        let inputs: Vec<_> = widths.iter().map(|&width| random::rows(&mut source, rows, width)).collect();
        let capacity =
            Capacity { pages: (step.committed + rows).div_ceil(PAGE_TOKENS), slots: 2, sequences: 1 };
        Compiled::with_capacity(&artifact, name, 1, capacity).step(step, &inputs);
        Self {
            launches: log().lines().skip(earlier).map(|line| serde_json::from_str(line).unwrap()).collect(),
            weight_bytes: Artifact::open(&artifact).unwrap().manifest.weights.unwrap().len,
        }
    }

    /// Gives the bytes of weights that were read. A launch that reads more than a megabyte of them is a matmul.
    /// Only its small table of tensor scales, which each row reads, may be loaded again.
    fn reads_each_weight_once(&self, name: &str, spare_bytes: usize) -> usize {
        let of_weights = |launch: &Counters| {
            launch
                .allocations
                .iter()
                .find(|(size, _)| *size == self.weight_bytes)
                .map(|(_, traffic)| *traffic)
        };
        let weights: Vec<Traffic> = self.launches.iter().filter_map(of_weights).collect();
        for matmul in weights.iter().filter(|traffic| traffic.distinct_bytes_read > 1 << 20) {
            assert!(
                matmul.total_bytes_loaded < matmul.distinct_bytes_read * 103 / 100 + spare_bytes,
                "{name}: {matmul:?}"
            );
        }
        weights.iter().map(|traffic| traffic.distinct_bytes_read).sum()
    }
}
