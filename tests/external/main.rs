//! Tests that need files from outside the repository.
//!
//! Those that need a folder which the user provides are reported as ignored without it. Those that need
//! the hub fail without it, since they alone run real weights.

mod aarch64;
mod agents;
mod layouts;
mod mlperf;
mod qwen36;
mod smollm2;

use std::env;
use std::path::{Path, PathBuf};

use libtest_mimic::{Arguments, Completion, Trial};

type Test = fn(&Path);

fn main() {
    let qwen36_files = || test_data("qwen36");
    let dataset = || test_data("mlperf");
    // The longest come first, so that no core is left idle at the end.
    let trials = vec![
        trial("mlperf_cache_in_order", dataset, mlperf::the_cache_is_near_the_ideal_over_all_turns),
        trial("mlperf_bfcl", dataset, mlperf::every_bfcl_request_is_served),
        trial("smollm2_quality", dataset, smollm2::the_default_is_close_to_the_model),
        on_smollm2("smollm2_matches_transformers", smollm2::matches_transformers),
        on_smollm2("smollm2_answers_on_thor", smollm2::answers_on_thor),
        trial("qwen36_is_built_in", qwen36_files, qwen36::the_built_in_definitions_are_the_published_ones),
        trial("qwen36_fuses_to_eight_ops_a_layer", qwen36_files, qwen36::fuses_to_eight_ops_a_layer),
        trial("qwen36_templates", qwen36_files, qwen36::templates_render_as_transformers_renders_them),
        trial("qwen36_templates_take_images", qwen36_files, qwen36::templates_take_images),
        trial("qwen36_layouts_27b", qwen36_files, layouts::the_27b_loads_and_plans),
        trial("qwen36_layouts_35b", qwen36_files, layouts::the_35b_loads_and_plans),
        trial("mlperf_lookup", dataset, mlperf::lookup_guesses_the_recorded_calls),
        trial("mlperf_trees", dataset, mlperf::the_mlperf_tree_beats_a_chain),
        trial("mlperf_deferred_head", dataset, mlperf::the_deferred_head_drafts_as_well_as_the_full_one),
        trial("mlperf_cache_interleaved", dataset, mlperf::the_cache_is_near_the_ideal_when_interleaved),
        trial("agent_claude_code", installed_agents, agents::claude_code_finishes_a_tool_loop),
        trial("agent_codex", installed_agents, agents::codex_finishes_a_tool_loop),
        trial("aarch64_cpu_goldens", cross_built, aarch64::a_cpu_bundle_gives_the_golden_tokens),
        trial("aarch64_cpu_bits", cross_built, aarch64::neon_gives_the_bits_of_x86_in_every_format),
        trial("aarch64_cpu_i8mm", cross_built, aarch64::i8mm_is_used_only_where_the_core_has_it),
        trial("aarch64_cpu_vision", cross_built, aarch64::neon_sees_an_image_with_the_bits_of_x86),
        trial("aarch64_thor_goldens", cross_built, aarch64::a_thor_bundle_gives_the_golden_tokens),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn on_smollm2(name: &str, test: Test) -> Trial {
    Trial::test(name, move || {
        test(&smollm2::download());
        Ok(())
    })
}

fn cross_built() -> Result<PathBuf, String> {
    env::var_os("EITRI_AARCH64").map(PathBuf::from).ok_or("scripts/test-aarch64 runs it".into())
}

fn installed_agents() -> Result<PathBuf, String> {
    env::var_os("EITRI_AGENTS").map(PathBuf::from).ok_or("scripts/test-agents runs it".into())
}

fn test_data(name: &str) -> Result<PathBuf, String> {
    let folder = env::var_os("EITRI_TEST_DATA").map(|root| Path::new(&root).join(name));
    folder.filter(|folder| folder.is_dir()).ok_or(format!("EITRI_TEST_DATA names no folder with {name}/"))
}

fn trial(name: &str, find: fn() -> Result<PathBuf, String>, test: Test) -> Trial {
    Trial::ignorable_test(name, move || match find() {
        Ok(folder) => {
            test(&folder);
            Ok(Completion::Completed)
        }
        Err(reason) => Ok(Completion::ignored_with(reason)),
    })
}
