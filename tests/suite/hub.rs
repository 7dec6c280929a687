//! Compiling by hub id, against a stand-in hub on loopback that serves the fixtures.

use std::fs;

use eitri_ir::DRAFT;
use eitri_ir::artifact::Artifact;
use eitri_tests::binaries::{assert_refused, eitri, succeed};
use eitri_tests::fixtures::{self, edit_json};
use eitri_tests::hub::{COMMIT, Hub, Mishap};
use eitri_tests::tensors::Tensors;
use tempfile::TempDir;

const ID: &str = "fixtures/tiny-hybrid";

fn weights() -> Vec<u8> {
    fs::read(fixtures::path("tiny-hybrid/model.safetensors")).unwrap()
}

fn assert_cached_whole(hub: &Hub, hub_home: &str) {
    let file = format!("{hub_home}/hub/models--fixtures--tiny-hybrid/snapshots/{COMMIT}/model.safetensors");
    assert!(fs::read(hub.home.path().join(file)).unwrap() == weights());
}

#[test]
fn a_model_is_downloaded_once_and_then_compiles_without_the_hub() {
    let hub = Hub::start();
    succeed(&mut hub.compile(ID));
    let model = Artifact::open(&hub.home.path().join("tiny-hybrid.eitri")).unwrap().manifest.model;
    assert_eq!((&model.name[..], model.revision.as_deref()), (ID, Some(COMMIT)));
    assert_eq!(hub.state().downloads.len(), 6);

    succeed(hub.compile(ID).arg("--dry-run"));
    for mishap in [Mishap::Busy, Mishap::Silence] {
        hub.state().head_mishaps = vec![mishap];
        let (_, log) = succeed(hub.compile(ID).arg("--dry-run").env("HF_HUB_ETAG_TIMEOUT", "1"));
        assert!(log.contains("warning: using the cached copy of fixtures/tiny-hybrid"), "{log}");
    }
    assert_eq!(hub.state().downloads.len(), 6);
}

#[test]
fn a_model_that_is_run_by_its_id_is_compiled_once() {
    let hub = Hub::start();
    let compiles = [(); 2].map(|()| succeed(hub.eitri().args(["inspect", ID])).1.contains("compiling"));
    assert_eq!(compiles, [true, false]);
}

#[test]
fn a_dry_run_needs_only_the_headers_and_says_what_it_says_of_a_folder() {
    for (fixture, ignores_ranges) in [
        ("tiny-moe", false),
        ("tiny-moe-nvfp4", true),
        ("tiny-hybrid-fp8", false),
        ("tiny-hybrid-nvfp4", false),
    ] {
        let hub = Hub::start();
        hub.state().ignores_ranges = ignores_ranges;
        let flags = ["--target", "thor", "--dry-run"];
        let by_id = succeed(hub.compile(&format!("fixtures/{fixture}")).args(flags));
        assert_eq!(by_id, succeed(eitri().arg("compile").arg(fixtures::path(fixture)).args(flags)));
        assert!(hub.weight_downloads().is_empty());
    }
}

#[test]
fn all_that_the_config_and_the_headers_can_tell_is_refused_before_the_download() {
    let refused = |folder: TempDir, flags: &[&str], phrase: &str| {
        let hub = Hub::start();
        hub.state().folder = Some(folder.path().into());
        assert_refused(hub.compile(ID).args(flags), &[phrase]);
        assert!(hub.weight_downloads().is_empty(), "{phrase}");
    };
    let with_config = |place: &str, value: serde_json::Value| {
        let folder = fixtures::copy_of("tiny-hybrid");
        edit_json(&folder.path().join("config.json"), |config| *config.pointer_mut(place).unwrap() = value);
        folder
    };
    refused(TempDir::new().unwrap(), &[], "check the id");
    refused(with_config("/model_type", "mamba".into()), &[], "`mamba`");
    refused(with_config("/text_config/intermediate_size", 256.into()), &[], "implies [256, 192]");
    refused(fixtures::copy_of("tiny-hybrid"), &["--target", "thor", "--activations", "int8"], "for the CPU");

    let scales = "model.language_model.layers.1.mlp.up_proj.weight_scale_inv";
    let grouped =
        Tensors::changed("tiny-hybrid-fp8", |tensors| tensors.set_floats(scales, &[512, 6], &[1.0; 512 * 6]));
    refused(grouped, &[], "has shape [512, 6]");
    let cut = fixtures::copy_of("tiny-hybrid");
    fs::write(cut.path().join("model.safetensors"), &weights()[..100_000]).unwrap();
    refused(cut, &[], "it has 100000 bytes");
    let incomplete = fixtures::copy_of("tiny-moe");
    fs::remove_file(incomplete.path().join("model-00003-of-00003.safetensors")).unwrap();
    refused(incomplete, &[], "model-00003-of-00003.safetensors, which is missing");
}

#[test]
fn an_mtp_file_outside_a_stale_index_is_downloaded_too() {
    let folder = fixtures::copy_of("tiny-hybrid-nvfp4-ct");
    let file = |name: &str| folder.path().join(name);
    fs::rename(file("model_backbone.safetensors"), file("model.safetensors")).unwrap();
    let hub = Hub::start();
    hub.state().folder = Some(folder.path().into());
    succeed(&mut hub.compile(ID));
    assert!(
        Artifact::open(&hub.home.path().join("tiny-hybrid.eitri")).unwrap().manifest.entry(DRAFT).is_some()
    );
}

#[test]
fn a_download_resumes_behind_a_redirect_and_the_token_stays_with_the_hub() {
    let hub = Hub::start();
    let hub_home = hub.home.path().join(".cache/huggingface");
    fs::create_dir_all(&hub_home).unwrap();
    fs::write(hub_home.join("token"), "sesame\r\n").unwrap();
    hub.state().redirects = true;
    hub.state().head_mishaps = vec![Mishap::Silence];
    // There are more of these than tries in a row, but some get further.
    hub.state().download_mishaps = vec![Mishap::Busy, Mishap::Cut, Mishap::Silence, Mishap::Stall];
    succeed(hub.compile(ID).env("HF_HUB_ETAG_TIMEOUT", "3").env("HF_HUB_DOWNLOAD_TIMEOUT", "3"));

    let half = weights().len() / 2;
    assert_eq!(hub.weight_downloads(), [0, 0, half, half, half + half / 2]);
    assert_cached_whole(&hub, ".cache/huggingface");
    let requests = &hub.state().requests;
    assert!(requests.iter().any(|head| head.starts_with("get /cdn/")));
    for head in requests {
        assert_eq!(head.contains("bearer sesame"), !head.contains(" /cdn/"), "{head}");
    }
}

#[test]
fn a_download_that_gets_no_further_ends_and_the_next_one_resumes() {
    let hub = Hub::start();
    let compile = || {
        let mut command = hub.compile(ID);
        command
            .args(["--revision", "v2"])
            .env("HF_TOKEN", "sesame")
            .env("HF_HOME", hub.home.path().join("elsewhere"));
        command
    };
    assert_refused(compile().env("HF_HUB_OFFLINE", "1"), &["not cached", "HF_HUB_OFFLINE"]);
    assert_refused(compile().env("HF_HUB_ETAG_TIMEOUT", "soon"), &["HF_HUB_ETAG_TIMEOUT", "seconds"]);
    assert!(hub.state().requests.is_empty());

    hub.state().download_mishaps = vec![Mishap::Cut, Mishap::Empty, Mishap::Empty, Mishap::Empty];
    assert_refused(&mut compile(), &["cannot download model.safetensors", "try again"]);
    assert_refused(compile().env("HF_HUB_OFFLINE", "1"), &["not cached", "HF_HUB_OFFLINE"]);
    succeed(&mut compile());
    assert_eq!(hub.weight_downloads()[1..], [weights().len() / 2; 4]);
    assert_cached_whole(&hub, "elsewhere");

    let requests = std::mem::take(&mut hub.state().requests);
    assert!(
        requests[0].contains("/resolve/v2/") && requests.iter().all(|head| head.contains("bearer sesame"))
    );
    succeed(compile().arg("--dry-run").env("HF_HUB_OFFLINE", "1"));
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_server_without_ranges_makes_a_download_start_again() {
    let hub = Hub::start();
    hub.state().ignores_ranges = true;
    hub.state().download_mishaps = vec![Mishap::Cut];
    let (_, log) = succeed(&mut hub.compile(ID));
    assert!(log.contains("cannot be resumed"), "{log}");
    assert_cached_whole(&hub, ".cache/huggingface");
}

#[test]
fn a_revision_cannot_name_a_path_outside_the_cache() {
    let hub = Hub::start();
    assert_refused(hub.compile(ID).args(["--revision", "../../x"]), &["is not a branch, tag or commit"]);
    assert!(hub.state().requests.is_empty());
}
