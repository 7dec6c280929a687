//! `bundle`, and its refusals. `external/aarch64.rs` serves bundles with a real aarch64 runner.

use std::fs;
use std::path::Path;
use std::process::Command;

use eitri_tests::api::{COMPLETIONS, greedy, token_ids};
use eitri_tests::binaries::{Server, assert_refused, bundle, client, compile_with, eitri, runner, succeed};
use eitri_tests::fixtures::{self, Case};
use tempfile::TempDir;

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<String> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_bundle_has_what_a_device_needs_and_replaces_nothing() {
    let folder = TempDir::new().unwrap();
    let artifact = folder.path().join("my 100% $model.eitri");
    let out = folder.path().join("new/bundle");
    fs::copy(fixtures::path("formats/v1.eitri"), &artifact).unwrap();
    succeed(&mut bundle(&artifact, runner().get_program(), &out));
    assert_eq!(
        names_in(&out),
        ["SHA256SUMS", "eitri-runner", "eitri.service", "my 100% $model.eitri", "tokenizer"]
    );
    let (checked, _) =
        succeed(Command::new("sha256sum").current_dir(&out).args(["--check", "--strict", "SHA256SUMS"]));
    assert_eq!(checked.matches(": OK").count(), 5);
    succeed(client("bundled_tokenizer.py").arg(out.join("tokenizer")).arg(fixtures::path("tiny-hybrid")));
    let unit = fs::read_to_string(out.join("eitri.service")).unwrap();
    assert!(
        unit.contains(r#"ExecStart=/opt/eitri/eitri-runner serve "/opt/eitri/my 100%% $$model.eitri""#),
        "{unit}"
    );

    fs::remove_file(&artifact).unwrap();
    let case = Case::named("short");
    let bundled = out.join("my 100% $model.eitri");
    let server = Server::start_with(Command::new(out.join("eitri-runner")), &bundled, &[]);
    assert_eq!(token_ids(&server.post(COMPLETIONS, &greedy(case.ids, 8))), case.greedy.first.ids[..8]);
    assert_refused(&mut bundle(&bundled, runner().get_program(), &out), &["exists", "another --output"]);
    assert_eq!(names_in(&out).len(), 5);
}

#[test]
fn a_model_from_the_cache_is_bundled_under_its_own_name() {
    let cache = TempDir::new().unwrap();
    let out = TempDir::new().unwrap();
    succeed(
        bundle(&fixtures::path("tiny-hybrid"), runner().get_program(), out.path())
            .env("XDG_CACHE_HOME", cache.path()),
    );
    assert!(out.path().join("tiny-hybrid.eitri").is_file());
}

#[test]
fn a_runner_that_the_device_cannot_use_is_refused() {
    let folder = TempDir::new().unwrap();
    let own = runner().get_program().to_owned();
    let out = folder.path().join("bundle");
    let cpu = fixtures::path("formats/v1.eitri");
    let neon = compile_with(&fixtures::path("tiny-hybrid"), "--cpu neon").0;
    for artifact in [&*neon, &fixtures::path("formats/v1-thor.eitri")] {
        assert_refused(&mut bundle(artifact, &own, &out), &["is for x86_64", "needs a runner for aarch64"]);
    }
    assert_refused(runner().arg("serve").arg(&neon), &["for aarch64 CPUs", "--cpu avx2"]);
    assert_refused(&mut bundle(&cpu, eitri().get_program(), &out), &["another program", "eitri-runner"]);
    assert_refused(&mut bundle(&cpu, &cpu, &out), &["not a whole Linux program"]);
    let cut = folder.path().join("cut");
    fs::write(&cut, &fs::read(&own).unwrap()[..100_000]).unwrap();
    assert_refused(&mut bundle(&cpu, &cut, &out), &["not a whole Linux program"]);
    assert_refused(&mut bundle(&cpu, "missing", &out), &["cannot use missing as the runner"]);
    assert!(!out.exists());
}

/// The settings are those that systemd.service(5) and systemd.unit(5) describe.
#[test]
fn the_unit_starts_cuda_after_a_reboot_and_does_not_loop() {
    let out = TempDir::new().unwrap();
    let (artifact, _) = compile_with(&fixtures::path("tiny-llama"), "--target sm80 --no-weights");
    let (_, said) = succeed(&mut bundle(&artifact, runner().get_program(), out.path()));
    assert!(said.contains("the runner needs glibc 2.3"), "{said}");
    let unit = fs::read_to_string(out.path().join("eitri.service")).unwrap();
    let (general, service) = unit.split_once("[Service]").unwrap();
    let has = |section: &str, setting: &str| section.lines().any(|line| line == setting);
    assert!(has(service, "ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0"), "{unit}");
    assert!(has(general, "StartLimitIntervalSec=30min") && has(general, "RequiresMountsFor=/opt/eitri"));
    assert!(has(service, "TimeoutStopSec=15min"));

    let mistyped =
        runner().arg("serve").arg(&artifact).arg("--prot=1").output().unwrap().status.code().unwrap();
    assert!(has(service, &format!("RestartPreventExitStatus={mistyped}")), "{unit}");
}
