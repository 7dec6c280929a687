//! The bytes that the 27B moves in one step, by the simulator's counters.

use std::{env, fs};

use eitri_device::Capacity;
use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::number::{BLOCK, Nvfp4, TensorScale};
use eitri_ir::step::{PAGE_TOKENS, Step};
use eitri_ir::tensor::{RandomWeights, SourceTensor, WeightError, Weights};
use eitri_ir::{Format, Module, Op, Type};
use eitri_tests::fixtures::W4A4;
use eitri_tests::models::{define, slice_of_the_27b};
use eitri_tests::random;
use eitri_tests::runners::{Compiled, Runner};
use gpu_sim::driver::COUNTERS_VARIABLE;
use gpu_sim::{Counters, Traffic};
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
    let options = bench.options(W4A4);
    let mut config = slice_of_the_27b();
    config["num_hidden_layers"] = 64.into();
    config["full_attention_interval"] = 4.into();
    config["vocab_size"] = (VOCABULARY / HEAD_PARTS).into();
    let module = eitri::optimise(&define(&config), options).unwrap();
    let calls = |name: &str| {
        let nodes = module.function("step").unwrap().nodes.iter();
        nodes.filter(|node| matches!(&node.op, Op::Call { function, .. } if function == name)).count()
    };
    let mut all = Traffic::default();
    let mut launches = 0;
    let mut seen = 0;
    for name in ["delta_layer", "attention_layer", "final_norm", "head"] {
        let function = module.function(name).unwrap().clone();
        let artifact = NamedTempFile::new().unwrap().into_temp_path();
        let widths: Vec<usize> =
            function.types(&function.params).iter().filter(|ty| !ty.is_state()).map(Type::width).collect();
        let part = Module { functions: vec![function] };
        let model = ModelInfo { vocabulary: 1, ..ModelInfo::default() };
        eitri::compile_module(&part, Some(&ZeroMatrices), model, options.target, &artifact).unwrap();

        let mut source = random::seeded(name);
        let mut tree: Step = random::step(&mut source, CONTEXT, ROWS, true, 1);
        for row in tree.rows.iter_mut() {
            row.wants_logits = true;
        }
        let inputs: Vec<_> = widths.iter().map(|&width| random::rows(&mut source, ROWS, width)).collect();
        let capacity = Capacity { pages: (CONTEXT + ROWS).div_ceil(PAGE_TOKENS), slots: 2, sequences: 1 };
        Compiled::with_capacity(&artifact, name, 1, capacity).step(&tree, &inputs);

        let log = fs::read_to_string(env::var(COUNTERS_VARIABLE).unwrap()).unwrap();
        let counters: Vec<Counters> =
            log.lines().skip(seen).map(|line| serde_json::from_str(line).unwrap()).collect();
        reads_each_weight_once(
            name,
            &counters,
            Artifact::open(&artifact).unwrap().manifest.weights.unwrap().len,
        );
        let repeats = if name == "head" { HEAD_PARTS } else { calls(name) };
        for _ in 0..repeats {
            for launch in counters.iter() {
                all += launch.all;
            }
        }
        seen += counters.len();
        launches += calls(name) * counters.len();
    }
    let moved = all.distinct_bytes_read + all.distinct_bytes_written;
    println!(
        "{launches} launches and the embedding's; {all:?}; {moved} moved, {} times the floor of {FLOOR}",
        moved as f64 / FLOOR as f64
    );
    assert!(launches < 8 * 64 && (FLOOR..=FLOOR * 105 / 100).contains(&moved));
}

/// A launch that reads more than a megabyte of weights is a matmul. Only its small table of
/// tensor scales, which each row reads, may be loaded again.
fn reads_each_weight_once(name: &str, launches: &[Counters], weight_bytes: usize) {
    let of_weights = |launch: &Counters| {
        launch.allocations.iter().find(|(size, _)| *size == weight_bytes).map(|(_, traffic)| *traffic)
    };
    let weights: Vec<Traffic> = launches.iter().filter_map(of_weights).collect();
    let (distinct, loaded) = weights.iter().fold((0, 0), |(distinct, loaded), one| {
        (distinct + one.distinct_bytes_read, loaded + one.total_bytes_loaded)
    });
    println!(
        "{name}: {} launches; of {weight_bytes} bytes of weights, {distinct} are read, and {loaded} loaded in all",
        launches.len()
    );
    assert!((weight_bytes - 2048..=weight_bytes).contains(&distinct));
    for matmul in weights.iter().filter(|traffic| traffic.distinct_bytes_read > 1 << 20) {
        assert!(matmul.total_bytes_loaded < matmul.distinct_bytes_read * 103 / 100, "{name}: {matmul:?}");
    }
}
