//! Files of each released format still work. Never regenerate them: they stand for what users have stored.

use eitri_ir::artifact::Artifact;
use eitri_ir::interp::Interpreter;
use eitri_ir::number::{Nvfp4, TensorScale, max_magnitude};
use eitri_ir::tensor::{SourceTensor, WeightError, Weights};
use eitri_ir::{Format, Module, STEP, Type};
use eitri_tests::api::{CHAT, COMPLETIONS, chat, greedy, with};
use eitri_tests::binaries::{Server, compile_with, runner, simulated, succeed};
use eitri_tests::compare::assert_within;
use eitri_tests::fixtures::{self, Case};
use eitri_tests::forests;
use eitri_tests::properties::matches_the_goldens;
use eitri_tests::runners::{Compiled, Runner};
use eitri_tests::vision::{data_url, image_file, image_part};
use serde_json::json;
use tempfile::TempDir;

const QUICKLY: [&str; 4] = ["--context", "0", "--repeats", "1"];

/// Weights as `v1.eitri` has them, with each block scaled by its largest magnitude.
struct Fitted<'a>(&'a dyn Weights);

impl Weights for Fitted<'_> {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        let given = self.0.find(name, ty)?;
        let values = given.values(0..ty.shape().iter().product());
        let fitted =
            || SourceTensor::Nvfp4(Nvfp4::encode(&values, TensorScale::fitting(max_magnitude(&values))));
        Ok(if ty.format() == Format::Nvfp4 { fitted() } else { given })
    }
}

#[test]
fn a_version_1_artifact_and_its_ir_text_still_work() {
    let path = fixtures::path("formats/v1.eitri");
    let case = Case::named("short");
    let artifact = Artifact::open(&path).unwrap();
    let module: Module = artifact.text(artifact.manifest.ir).parse().unwrap();
    module.verify().unwrap();

    let (_, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    let weights = Fitted(&checkpoint);
    let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &weights).unwrap();
    let logits =
        |runner: &mut dyn Runner| runner.prefill(&case.sequence(), &[40, 1], &case.logit_positions).1;
    assert_within(&logits(&mut Compiled::load(&path, STEP, 2)), &logits(&mut interpreter), 0.1, "logits");
    let (reply, _) = succeed(runner().arg("run").arg(&path).args([
        "-p",
        "List the tests.",
        "--reasoning",
        "off",
        "--max-tokens",
        "8",
    ]));
    assert!(reply.len() > 20 && case.greedy.first.text.starts_with(reply.trim_end()), "{reply}");
}

#[test]
fn a_version_1_definition_compiles_to_the_golden_logits() {
    let flags = format!("--weights bf16 --graph {}", fixtures::path("formats/v1.ir").display());
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), &flags).0;
    matches_the_goldens(&[Case::named("short")], |entry| Compiled::load(&artifact, entry, 2), 0.1);
}

#[test]
fn a_version_1_thor_artifact_passes_its_checks_and_runs() {
    let path = fixtures::path("formats/v1-thor.eitri");
    let on_thor = |command: &str, flags: &[&str]| {
        succeed(&mut simulated("sm_110", &[], runner().arg(command).arg(&path).args(flags)))
    };
    let (checks, _) = on_thor("verify", &[["--prefill-rows", "65"].as_slice(), &QUICKLY].concat());
    assert!(checks.contains("kernels match the interpreter"));
    assert!(
        on_thor("run", &["-p", "Hello", "--max-tokens", "3", "--context", "64"])
            .1
            .contains("reply: 3 tokens")
    );
}

#[test]
fn a_version_1_artifact_gets_the_limits_and_needs_that_it_did_not_record() {
    let manifest = Artifact::open(&fixtures::path("formats/v1-thor.eitri")).unwrap().manifest;
    let limits = manifest.limits;
    assert_eq!((limits.page_tokens, limits.max_rows, limits.max_tree_rows), (64, 2048, 64));
    assert_eq!((limits.max_picked, limits.max_snapshots, limits.max_segments), (64, 4, 1));
    assert!(manifest.requires.is_empty());
    let gpu = manifest.device.gpu.unwrap();
    assert_eq!((gpu.min_sm, gpu.max_sm, gpu.min_driver), (110, Some(110), 13_000));
}

#[test]
fn a_version_2_artifact_still_takes_forests() {
    let path = fixtures::path("formats/v2.eitri");
    assert_eq!(Artifact::open(&path).unwrap().format_version(), 2);
    assert!(
        succeed(runner().arg("verify").arg(&path).args(QUICKLY)).0.contains("kernels match the interpreter")
    );
    let runners = [(); 2].map(|()| Compiled::load(&path, STEP, 1));
    forests::compare(runners, &[], [70, 0, 9, 1], &[[5, 2, 0, 1], [3, 30, 9, 1], [1; 4]]);
}

#[test]
fn a_version_3_artifact_still_defers_its_head_and_its_commits() {
    let path = fixtures::path("formats/v3-thor.eitri");
    assert_eq!(Artifact::open(&path).unwrap().format_version(), 3);
    let on_thor = |command: &str, flags: &str| {
        succeed(&mut simulated("sm_110", &[], runner().arg(command).arg(&path).args(flags.split(' ')))).0
    };
    assert!(
        on_thor("verify", "--prefill-rows 65 --context 0 --repeats 1")
            .contains("kernels match the interpreter")
    );
    let [drafted, plain] = ["mtp --draft-head deferred --draft-nodes 8", "off"]
        .map(|draft| on_thor("run", &format!("-p Hello --max-tokens 8 --context 128 --draft {draft}")));
    assert!(drafted == plain && plain.len() >= 8, "{drafted:?} and {plain:?}");
}

#[test]
fn a_version_4_artifact_still_routes_rows_to_its_experts() {
    let path = fixtures::path("formats/v4.eitri");
    assert_eq!(Artifact::open(&path).unwrap().format_version(), 4);
    let (checks, _) = succeed(runner().arg("verify").arg(&path).args(QUICKLY));
    assert!(checks.contains("expert-swiglu") && checks.contains("kernels match the interpreter"), "{checks}");
    let runners = [(); 2].map(|()| Compiled::load(&path, STEP, 1));
    forests::compare(runners, &[], [70, 0, 9, 1], &[[5, 2, 0, 1], [3, 30, 9, 1], [1; 4]]);
}

#[test]
fn a_version_1_disk_cache_still_resumes() {
    let artifact = fixtures::path("formats/v1.eitri");
    let folder = fixtures::copy_of("formats/v1-cache");
    let request = with(greedy(&Case::named("unicode_tools").ids[..80], 12), json!({ "logprobs": 0 }));
    let empty = TempDir::new().unwrap();
    let [stored, cold] = [&folder, &empty].map(|folder| {
        Server::start(&artifact, &["--cache-dir", folder.path().to_str().unwrap()])
            .post(COMPLETIONS, &request)
    });
    assert_eq!(stored["usage"]["prompt_tokens_details"]["cached_tokens"], 70);
    assert_eq!(stored["choices"], cold["choices"]);
}

#[test]
fn a_version_5_artifact_still_sees_and_its_version_2_disk_cache_resumes() {
    let artifact = fixtures::path("formats/v5.eitri");
    assert_eq!(Artifact::open(&artifact).unwrap().format_version(), 5);
    let (checks, _) = succeed(runner().arg("verify").arg(&artifact).args(QUICKLY));
    assert!(
        checks.contains("patch-attention") && checks.contains("kernels match the interpreter"),
        "{checks}"
    );

    let parts = json!([image_part(&data_url(&image_file("rgb.png"))), { "type": "text", "text": "Why?" }]);
    let request = with(chat(parts), json!({ "max_tokens": 12, "logprobs": true }));
    let folders = [fixtures::copy_of("formats/v2-cache"), TempDir::new().unwrap()];
    let [stored, cold] = folders.each_ref().map(|folder| {
        let server = Server::start(&artifact, &["--cache-dir", folder.path().to_str().unwrap()]);
        (server.post(CHAT, &request)["choices"].clone(), server.metric("images_encoded_total"))
    });
    assert_eq!(stored.0, cold.0);
    assert_eq!((stored.1, cold.1), (0.0, 1.0));
}

#[test]
fn a_version_6_artifact_still_multiplies_groups() {
    let path = fixtures::path("formats/v6.eitri");
    assert_eq!(Artifact::open(&path).unwrap().format_version(), 6);
    let (checks, _) = succeed(runner().arg("verify").arg(&path).args(QUICKLY));
    assert!(checks.contains("int8x64") && checks.contains("kernels match the interpreter"), "{checks}");
    let runners = [(); 2].map(|()| Compiled::load(&path, STEP, 1));
    forests::compare(runners, &[], [70, 0, 9, 1], &[[5, 2, 0, 1], [3, 30, 9, 1], [1; 4]]);
}
