//! The artifact as a file: reproducible, written whole or not at all, and refused when it is wrong.

use std::fs;

use eitri_ir::artifact::{Artifact, FORMAT_VERSION, Limits};
use eitri_kernels_gen::CODE_CACHE_VARIABLE;
use eitri_tests::binaries::{assert_refused, eitri, runner, succeed};
use eitri_tests::fixtures::{self, DEFAULT};
use eitri_tests::random::seeded;
use rand::RngExt;
use tempfile::{TempDir, TempPath};

fn compile() -> TempPath {
    fixtures::tiny_hybrid(fixtures::options(DEFAULT))
}

fn refusal(bytes: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Artifact::open(file.path()).err().expect("a damaged artifact was opened").to_string()
}

/// The first compile has no cache of code, the second fills one, and the third reads it.
#[test]
fn the_same_inputs_give_the_same_bytes() {
    let folder = TempDir::new().unwrap();
    let cache = TempDir::new().unwrap();
    let compile = |threads: &str, cache: Option<&TempDir>| {
        let path = folder.path().join(threads);
        let mut command = eitri();
        command.env("RAYON_NUM_THREADS", threads).env_remove(CODE_CACHE_VARIABLE);
        if let Some(cache) = cache {
            command.env(CODE_CACHE_VARIABLE, cache.path());
        }
        succeed(command.arg("compile").arg(fixtures::path("tiny-hybrid")).arg("-o").arg(&path));
        fs::read(path).unwrap()
    };
    let first = compile("1", None);
    assert!(compile("3", Some(&cache)) == first);
    assert!(fs::read_dir(&cache).unwrap().count() > 10);
    assert!(compile("2", Some(&cache)) == first);
}

#[test]
fn damage_anywhere_is_refused_with_its_reason() {
    let whole = fs::read(compile()).unwrap();
    let mut random = seeded("damage");
    let places: Vec<usize> = (0..40)
        .chain((0..40).map(|_| random.random_range(0..whole.len())))
        .chain([whole.len() - 1])
        .collect();
    for place in places {
        assert!(refusal(&whole[..place]).contains("cut short"), "cut at {place}");
        let mut flipped = whole.clone();
        flipped[place] ^= 1 << random.random_range(0..8);
        let reason = refusal(&flipped);
        assert!(place < 24 || reason.contains("checksum"), "flipped at {place}: {reason}");
    }
    assert!(refusal(&[&whole[..], b"more"].concat()).contains("corrupt"));
    assert!(refusal(b"some other file").contains("not an Eitri artifact"));
    assert!(refusal(b"GGUF and so on").contains("does not read GGUF"));

    let mut newer = whole;
    newer[8..12].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
    assert!(refusal(&newer).contains("upgrade Eitri"));
}

/// The file with `old` replaced in its manifest, and a header that describes the result.
fn with_manifest_text(whole: &[u8], old: &str, new: &str) -> Vec<u8> {
    let (rest, offset) = whole.split_last_chunk::<8>().unwrap();
    let (blobs, manifest) = rest.split_at(u64::from_le_bytes(*offset) as usize);
    let manifest = str::from_utf8(manifest).unwrap();
    assert!(manifest.contains(old), "the manifest has no {old}");

    let mut file = [blobs, manifest.replacen(old, new, 1).as_bytes(), offset].concat();
    let length = file.len() as u64;
    let checksum = xxhash_rust::xxh3::xxh3_64(&file[32..]);
    file[16..24].copy_from_slice(&length.to_le_bytes());
    file[24..32].copy_from_slice(&checksum.to_le_bytes());
    file
}

#[test]
fn a_sound_file_with_unknown_content_is_called_newer() {
    let whole = fs::read(compile()).unwrap();
    for (old, new, cause) in [
        (r#""requires":[]"#, r#""requires":["experts"]"#, "the feature `experts`"),
        (r#""qwen_xml""#, r#""harmony""#, "unknown variant `harmony`"),
    ] {
        let reason = refusal(&with_manifest_text(&whole, old, new));
        assert!(reason.contains("newer than this Eitri") && reason.contains(cause), "{reason}");
        assert!(!reason.contains("corrupt"), "{reason}");
    }

    assert!(refusal(&with_manifest_text(&whole, r#""entries":["#, r#""entries"["#)).contains("corrupt"));
}

#[test]
fn an_artifact_records_its_limits_and_is_not_run_with_others() {
    let path = compile();
    assert_eq!(Artifact::open(&path).unwrap().manifest.limits, Limits::CURRENT);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, with_manifest_text(&whole, r#""page_tokens":64"#, r#""page_tokens":128"#)).unwrap();
    assert_refused(
        runner().arg("run").arg(&path).args(["-p", "hi"]),
        &["newer than this Eitri", "page_tokens: 128", "upgrade Eitri"],
    );
}

/// The runner reads the tokenizer before it knows the checksum.
#[test]
fn a_damaged_tokenizer_is_reported_as_corruption() {
    let path = compile();
    let mut random = seeded("tokenizer");
    let whole = fs::read(&path).unwrap();
    let span = Artifact::open(&path).unwrap().manifest.model.tokenizer.unwrap();
    for _ in 0..20 {
        let mut flipped = whole.clone();
        flipped[span.offset + random.random_range(0..span.len)] ^= 1 << random.random_range(0..8);
        fs::write(&path, flipped).unwrap();
        assert_refused(runner().arg("run").arg(&path).args(["-p", "hi"]), &["checksum does not match"]);
    }
}

#[test]
fn an_artifact_for_another_machine_is_refused_but_can_be_inspected() {
    let path = compile();
    let refused = |phrases| assert_refused(runner().arg("run").arg(&path).args(["-p", "hi"]), phrases);
    fixtures::rewrite(&path, |manifest, _| manifest.device.features.push("amx-int8".into()));
    refused(&["lacks (amx-int8)", "compile it here"]);
    fixtures::rewrite(&path, |manifest, _| manifest.device.architecture = "riscv64".into());
    refused(&["for riscv64 CPUs"]);
    assert!(succeed(runner().arg("inspect").arg(&path)).0.contains("riscv64"));
}

#[test]
fn a_compile_that_fails_midway_leaves_the_old_file_and_nothing_else() {
    let checkpoint = fixtures::copy_of("tiny-hybrid");
    let out = TempDir::new().unwrap();
    let weights = checkpoint.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..][..4].fill(0xff);
    fs::write(weights, bytes).unwrap();

    let path = out.path().join("model.eitri");
    fs::write(&path, "old").unwrap();
    assert_refused(
        eitri().arg("compile").arg(checkpoint.path()).arg("-o").arg(&path),
        &["weight `model.", "NaN"],
    );
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&out).unwrap().count(), 1);
}
