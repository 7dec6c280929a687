//! The aarch64 runner under qemu. Each test takes the folder that it and the simulator were built into.

use std::path::{Path, PathBuf};
use std::process::Command;

use eitri_tests::api::{CHAT, COMPLETIONS, chat, greedy, token_ids, with};
use eitri_tests::binaries::{Server, assert_refused, bundle, compile_with, succeed};
use eitri_tests::emulated::{QEMU, emulated, emulated_with_i8mm};
use eitri_tests::fixtures::{self, Case};
use eitri_tests::vision::{data_url, image_file, image_part};
use serde_json::json;
use tempfile::TempDir;

/// Returns the bundle's folder, and the paths of the runner and the artifact in it.
fn bundled(built: &Path, flags: &str) -> (TempDir, [PathBuf; 2]) {
    let folder = TempDir::new().unwrap();
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), flags).0;
    succeed(&mut bundle(&artifact, built.join("eitri-runner"), folder.path()));
    let files = ["eitri-runner".as_ref(), artifact.file_name().unwrap()].map(|name| folder.path().join(name));
    (folder, files)
}

pub fn a_cpu_bundle_gives_the_golden_tokens(built: &Path) {
    let (folder, [runner, artifact]) = bundled(built, "--cpu neon --weights bf16");
    let server = Server::start_with(emulated(&runner), &artifact, &[]);
    for Case { name, ids, greedy: golden, .. } in Case::all() {
        let reply = server.post(COMPLETIONS, &greedy(ids, golden.first.ids.len()));
        assert_eq!(token_ids(&reply), golden.first.ids, "{name}");
    }

    let for_x86 = fixtures::path("formats/v1.eitri");
    assert_refused(emulated(&runner).arg("serve").arg(&for_x86), &["for x86_64 CPUs", "--cpu neon"]);
    assert_refused(&mut bundle(&for_x86, &runner, folder.path()), &["needs a runner for x86_64"]);
    let mut older = Command::new(QEMU);
    assert_refused(
        older.args(["-cpu", "cortex-a72"]).arg(&runner).arg("serve").arg(&artifact),
        &["lacks (dotprod)"],
    );
}

pub fn neon_gives_the_bits_of_x86_in_every_format(built: &Path) {
    let model = fixtures::path("tiny-hybrid");
    let runner = built.join("eitri-runner");
    let request = with(greedy(Case::named("len63").ids, 24), json!({ "logprobs": 20 }));
    for flags in [
        "",
        "--no-fuse",
        "--activations 16",
        "--activations nvfp4 --kv fp8",
        "--weights fp8",
        "--weights bf16",
    ] {
        let [neon, own] = ["--cpu neon", ""].map(|cpu| compile_with(&model, &format!("{flags} {cpu}")).0);
        let servers = [
            Server::start_with(emulated(&runner), &neon, &["--draft", "mtp"]),
            Server::start(&own, &["--draft", "off"]),
        ];
        let [actual, expected] = servers.map(|server| server.post(COMPLETIONS, &request)["choices"].take());
        assert_eq!(expected[0]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 24);
        assert_eq!(actual, expected, "{flags}");
        if flags.is_empty() {
            succeed(emulated(&runner).arg("verify").arg(&neon).args(["--prefill-rows", "20"]));
        }
    }
}

pub fn i8mm_is_used_only_where_the_core_has_it(built: &Path) {
    let (_folder, [runner, artifact]) = bundled(built, "--cpu neon-i8mm");
    succeed(emulated_with_i8mm(&runner).arg("verify").arg(&artifact).args([
        "--prefill-rows",
        "23",
        "--context",
        "0",
    ]));
    let flags = ["--depths", "0", "--prefill-tokens", "1"];
    let (table, _) = succeed(emulated_with_i8mm(&runner).arg("bench").arg(&artifact).args(flags));
    assert!(table.contains("multiply-adds of bytes"), "{table}");
    assert_refused(emulated(&runner).arg("serve").arg(&artifact), &["lacks (i8mm)", "--cpu neon"]);
}

pub fn neon_sees_an_image_with_the_bits_of_x86(built: &Path) {
    let model = fixtures::path("tiny-vision");
    let parts = json!([image_part(&data_url(&image_file("wide.jpg"))), { "type": "text", "text": "Why?" }]);
    let request = with(chat(parts), json!({ "max_tokens": 8, "logprobs": true, "top_logprobs": 20 }));
    for flags in ["", "--weights bf16"] {
        let [neon, own] = ["--cpu neon", ""].map(|cpu| compile_with(&model, &format!("{flags} {cpu}")).0);
        let servers =
            [Server::start_with(emulated(&built.join("eitri-runner")), &neon, &[]), Server::start(&own, &[])];
        let [actual, expected] = servers.map(|server| server.post(CHAT, &request)["choices"].take());
        assert!(!expected[0]["logprobs"]["content"].as_array().unwrap().is_empty());
        assert_eq!(actual, expected, "{flags}");
    }
}

pub fn a_thor_bundle_gives_the_golden_tokens(built: &Path) {
    let (_folder, [runner, artifact]) = bundled(built, "--target thor --weights bf16");
    let runner = emulated(&runner);
    let mut command = emulated(&built.join("gpu-sim"));
    command.args(["exec", "--arch", "sm_110", "--"]).arg(runner.get_program()).args(runner.get_args());
    let server = Server::start_with(command, &artifact, &["--context", "256", "--draft", "mtp"]);
    let case = Case::named("short");
    let golden = case.greedy.first.ids;
    assert_eq!(token_ids(&server.post(COMPLETIONS, &greedy(case.ids, golden.len()))), golden);
}
