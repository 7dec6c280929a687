//! The GPU targets in the simulator. For each test, this binary runs itself again under
//! `gpu-sim exec`, so the runtime goes through cudarc as it does on hardware.

mod drafts;
mod exactness;
mod experts;
mod kernels;
mod models;
mod replay;
mod reuse;
mod scales;
mod traffic;
mod vision;

use std::env;
use std::process::Command;

use eitri::Options;
use eitri::passes::quantize::Precision;
use eitri_ir::Format;
use eitri_ir::gpu::{self, GpuSpec};
use eitri_kernels_gen::Target;
use eitri_tests::binaries::{installed, simulated};
use eitri_tests::fixtures;
use libtest_mimic::{Arguments, Trial};
use tempfile::NamedTempFile;

const TEST_VARIABLE: &str = "EITRI_SIMULATED_TEST";

pub const W4A16: Precision = Precision { activations: Format::Bf16, ..fixtures::W4A16 };
pub const W8A16: Precision = Precision { weights: Format::Fp8, ..W4A16 };
pub const SIXTEEN: Precision = Precision { weights: Format::Bf16, ..W4A16 };

/// A target on a simulated device, under one schedule.
#[derive(Clone, Copy)]
pub struct Bench {
    pub gpu: &'static GpuSpec,
    arch: &'static str,
    pub seed: u64,
    rounds_loosely: bool,
}

impl Bench {
    pub fn options(self, precision: Precision) -> Options {
        Options { target: Target::Gpu(self.gpu), ..fixtures::options(precision) }
    }
}

const THOR: Bench = Bench { gpu: gpu::THOR, arch: "sm_110", seed: 1, rounds_loosely: false };
const ORIN: Bench = Bench { gpu: gpu::SM80, arch: "sm_87", seed: 2, ..THOR };
const SPARK: Bench = Bench { gpu: gpu::SM120, arch: "sm_121", seed: 8, ..THOR };
const RTX: Bench = Bench { arch: "sm_120", seed: 9, ..SPARK };
const HOPPER: Bench = Bench { gpu: gpu::SM90, arch: "sm_90", seed: 10, ..THOR };
/// What rests on equal bits, or on a tolerance that hardware must meet, runs with hardware's rounding.
const LOOSE_THOR: Bench = Bench { rounds_loosely: true, ..THOR };
const LOOSE_ORIN: Bench = Bench { rounds_loosely: true, ..ORIN };
const LOOSE_SPARK: Bench = Bench { rounds_loosely: true, ..SPARK };
const LOOSE_RTX: Bench = Bench { rounds_loosely: true, ..RTX };

/// Between them, these two have all kernels but the matmul and the attention that `sm120` adds.
const BOTH: &[Bench] = &[THOR, ORIN];
const LOOSE: &[Bench] = &[LOOSE_THOR, LOOSE_ORIN];
/// Spark and an RTX card run the same code, so each takes some of the tests of those kernels.
const ALL: &[Bench] = &[THOR, ORIN, RTX];
const ALL_LOOSE: &[Bench] = &[LOOSE_THOR, LOOSE_ORIN, LOOSE_SPARK];
const SCHEDULES: &[Bench] = &[
    THOR,
    ORIN,
    Bench { seed: 3, ..THOR },
    Bench { seed: 4, ..THOR },
    Bench { arch: "sm_89", seed: 5, ..ORIN },
    Bench { arch: "sm_110", seed: 6, ..ORIN },
    Bench { arch: "sm_120", seed: 7, ..ORIN },
    SPARK,
    RTX,
    HOPPER,
];

type Test = (&'static str, fn(Bench), &'static [Bench]);

macro_rules! tests {
    ($($module:ident::$name:ident on $benches:expr,)*) => {
        &[$((concat!(stringify!($module), "::", stringify!($name)), $module::$name, $benches)),*]
    };
}

/// The longest come first.
const TESTS: &[Test] = tests! {
    traffic::a_verify_step_of_the_27b_is_near_the_floor on &[THOR],
    traffic::one_row_of_the_35b_is_near_the_floor on BOTH,
    traffic::an_expert_is_read_once_however_many_rows_chose_it on &[THOR],
    kernels::with_the_27b_mixers_and_mlp on ALL,
    kernels::with_the_27b_hidden_size on ALL_LOOSE,
    exactness::a_tree_gives_the_logits_of_plain_decoding on ALL_LOOSE,
    exactness::a_forest_gives_the_logits_of_lone_decoding on ALL_LOOSE,
    exactness::trees_and_forests_match_decoding_with_the_27b_heads on LOOSE,
    models::sixteen_bits_match_the_goldens on LOOSE,
    models::block_fp8_matches_the_goldens on LOOSE,
    models::yarn_matches_the_goldens on LOOSE,
    vision::the_tower_and_the_logits_match_the_goldens on &[LOOSE_THOR, LOOSE_ORIN, LOOSE_SPARK],
    experts::logits_and_choices_match_the_goldens on LOOSE,
    experts::trees_and_forests_give_the_logits_of_lone_decoding on ALL_LOOSE,
    experts::kernels_are_right_in_every_format on ALL_LOOSE,
    experts::kernels_are_right_with_the_35b_sizes on &[LOOSE_THOR, LOOSE_RTX],
    experts::a_router_breaks_ties_by_number_and_survives_nan on BOTH,
    models::w4a4_is_as_close_as_modelopt on ALL,
    scales::mixed_fp8_is_close_to_the_goldens on &[LOOSE_THOR, LOOSE_SPARK],
    scales::experts_with_four_bit_inputs_are_close_to_the_goldens on &[LOOSE_RTX],
    models::every_format_follows_the_interpreter on ALL,
    models::published_checkpoints_keep_their_numbers on BOTH,
    reuse::drafts_change_no_bit_of_any_history on &[LOOSE_THOR],
    reuse::company_changes_no_bit_of_any_reply on &[LOOSE_THOR],
    reuse::state_comes_back_from_the_disk_with_the_same_bits on &[THOR],
    reuse::restored_state_is_the_interpreters on &[THOR],
    reuse::a_round_of_fixed_shape_waits_once on &[THOR],
    drafts::listed_tokens_have_the_whole_heads_logits on ALL,
    drafts::a_step_that_wants_nothing_writes_the_same_keys_and_values on BOTH,
    exactness::an_accepted_path_reaches_whatever_comes_next on LOOSE,
    exactness::a_restored_slot_has_its_sources_state_whatever_comes_next on BOTH,
    replay::the_machine_code_moves_what_the_ptx_moves on &[THOR],
    kernels::in_every_format on ALL_LOOSE,
    kernels::under_each_schedule on SCHEDULES,
    kernels::unfused on ALL,
    kernels::a_tied_embedding_reads_the_heads_weights on ALL,
    kernels::the_ops_of_other_families on LOOSE,
    kernels::attention_and_delta_net_in_ragged_chains_and_trees on ALL,
    kernels::snapshots_are_taken_inside_a_chain on BOTH,
    kernels::nvfp4_rounding_matches_modelopt on BOTH,
    kernels::top_k_breaks_ties_by_id_and_survives_nan on &[THOR],
    kernels::a_block_goes_through_many_tiles on ALL,
    exactness::a_chunk_that_is_cut_between_tiles_keeps_its_bits on ALL_LOOSE,
    exactness::prefill_does_not_depend_on_what_memory_held on &[LOOSE_THOR, LOOSE_SPARK],
    models::random_weights_give_finite_and_varied_logits on BOTH,
    models::the_gemma_example_matches_transformers on BOTH,
    models::too_little_memory_is_refused on &[THOR],
};

/// These run only with `--ignored`. The first two take minutes, and the rest repeat a test on further GPUs.
const SLOW_TESTS: &[Test] = tests! {
    kernels::at_the_27b_dimensions on &[THOR, ORIN, SPARK, RTX, HOPPER],
    experts::kernels_are_right_at_the_35b_dimensions on &[THOR, ORIN, SPARK, RTX],
    exactness::a_tree_gives_the_logits_of_plain_decoding on &[LOOSE_RTX],
    exactness::a_forest_gives_the_logits_of_lone_decoding on &[LOOSE_RTX],
    exactness::trees_and_forests_match_decoding_with_the_27b_heads on &[LOOSE_SPARK, LOOSE_RTX],
    replay::the_machine_code_moves_what_the_ptx_moves on &[SPARK, Bench { gpu: gpu::SM80, ..SPARK }],
    experts::logits_and_choices_match_the_goldens on &[LOOSE_SPARK, LOOSE_RTX],
    experts::trees_and_forests_give_the_logits_of_lone_decoding on &[LOOSE_RTX],
    models::w4a4_is_as_close_as_modelopt on &[SPARK],
    vision::the_tower_and_the_logits_match_the_goldens on &[LOOSE_RTX, Bench { rounds_loosely: true, ..HOPPER }],
    vision::the_real_towers_kernels_are_right on &[THOR, ORIN, SPARK, HOPPER],
    vision::unfused_kernels_are_right on ALL,
    scales::mixed_fp8_is_close_to_the_goldens on &[LOOSE_RTX],
    scales::experts_with_four_bit_inputs_are_close_to_the_goldens on &[LOOSE_SPARK],
};

fn named(tests: &'static [Test]) -> impl Iterator<Item = (String, fn(Bench), Bench)> {
    tests.iter().flat_map(|&(name, test, benches)| {
        benches.iter().map(move |&bench| {
            (format!("{name}::{}_on_{}_seed_{}", bench.gpu.target, bench.arch, bench.seed), test, bench)
        })
    })
}

fn main() {
    let all = named(TESTS).chain(named(SLOW_TESTS));
    if let Ok(chosen) = env::var(TEST_VARIABLE) {
        let (_, test, bench) = all.into_iter().find(|(name, ..)| *name == chosen).unwrap();
        return test(bench);
    }
    let arguments = Arguments::from_args();
    let trial = |(name, _, bench): (String, _, Bench)| {
        let is_slow = named(SLOW_TESTS).any(|(slow, ..)| name == slow);
        Trial::test(name.clone(), move || {
            let counters = NamedTempFile::new()?;
            let seed = bench.seed.to_string();
            let mut flags = vec!["--seed", &seed, "--counters", counters.path().to_str().unwrap()];
            flags.extend(bench.rounds_loosely.then_some("--loose-rounding"));
            let output = simulated(bench.arch, &flags, &Command::new(env::current_exe()?))
                .env(TEST_VARIABLE, &name)
                .env("PTXAS", installed("ptxas"))
                .output()?;
            let [printed, complaints] =
                [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            if arguments.nocapture {
                print!("{name}:\n{printed}");
            }
            // The simulator also reports faults in work that nothing waited for.
            if output.status.success() && complaints.is_empty() {
                Ok(())
            } else {
                Err((printed + &complaints).into())
            }
        })
        .with_ignored_flag(is_slow)
    };
    libtest_mimic::run(&arguments, all.map(trial).collect()).exit();
}
