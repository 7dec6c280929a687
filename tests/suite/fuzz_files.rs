//! The readers of IR text, artifacts and the cache on disk, on mutations of good files.

use std::fs;
use std::path::Path;

use eitri_chat::Prompt;
use eitri_engine::Scheduler;
use eitri_ir::Module;
use eitri_ir::artifact::Artifact;
use eitri_tests::engines::{Recorder, Served, greedy};
use eitri_tests::fixtures::{self, Case};
use eitri_tests::mutation::{fuzz, members, mutate_bytes, mutate_json};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use xxhash_rust::xxh3::xxh3_64;

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "%", "%x", "@", "$", "$(", "(", ")", "{", "}", "[", "]", "=", ":", ",", "\"", "#", "\n", " x ", "*", "é", "0", "1", "3", "16", "-1", "1e999",
    "16777216", "18446744073709551615", "rows", "f32", "nvfp4", "kv.f32", "state", "call", "repeat", "return", "let a = ", "func @f() {",
];

/// Any text is refused with one of its lines, or verifies, inlines and prints as a text that means the same.
#[test]
fn ir_text() {
    let names = ["v1.ir", "v1-ops.ir", "v2-ops.ir", "v3-ops.ir", "v4-ops.ir"];
    let mut files = names.map(|name| fixtures::path("formats").join(name)).to_vec();
    files.push(fixtures::gemma_example());
    let texts: Vec<Vec<u8>> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    let config: Value = fixtures::json("tiny-gemma3_text/config.json");
    let mut taken = 0;
    fuzz(3000, |random| {
        let mut bytes = texts.choose(random).unwrap().clone();
        if random.random() {
            mutate_bytes(&mut bytes, WORDS, random);
        } else {
            replace_a_word(&mut bytes, random);
        }
        let text = String::from_utf8_lossy(&bytes);
        match Module::read(&text, &config, |_| Ok(())) {
            Err(error) => assert!(error.line <= text.lines().count() + 1, "{error}"),
            Ok(module) => {
                taken += 1;
                module.weights();
                let printed = module.to_string();
                assert_eq!(Module::read(&printed, &config, |_| Ok(())).unwrap().to_string(), printed);
            }
        }
    });
    assert!(taken > 50, "{taken}");
}

/// Another word of the text, or a number, mostly keeps the syntax and so reaches the typing rules.
fn replace_a_word(bytes: &mut Vec<u8>, random: &mut StdRng) {
    let is_of_a_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    let mut runs: Vec<&[u8]> = bytes.chunk_by(|a, b| is_of_a_word(a) == is_of_a_word(b)).collect();
    let words: Vec<usize> = (0..runs.len()).filter(|&index| is_of_a_word(&runs[index][0])).collect();
    let [place, other] = [(); 2].map(|()| *words.choose(random).unwrap());
    runs[place] = if random.random() { runs[other] } else { WORDS.choose(random).unwrap().as_bytes() };
    *bytes = runs.concat();
}

fn set(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
}

/// Damage is always refused. Under a right checksum, a manifest is refused or points only at what is there.
#[test]
fn artifacts() {
    const HEADER_BYTES: usize = 32;
    let split = |name: &str| {
        let whole = fs::read(fixtures::path("formats").join(name)).unwrap();
        let (rest, offset) = whole.split_last_chunk().unwrap();
        let (blobs, manifest) = rest.split_at(u64::from_le_bytes(*offset) as usize);
        (blobs.to_vec(), serde_json::from_slice::<Value>(manifest).unwrap())
    };
    let files = ["v2.eitri", "v3-thor.eitri", "v5.eitri", "v6.eitri"].map(split);
    let numbers = [json!(0), json!(1_000_000), json!(u64::MAX), json!(-1)];
    let mut parts: Vec<(&str, &Value)> =
        numbers.iter().cycle().take(20_000).map(|number| ("len", number)).collect();
    members("model", &files[3].1, &mut parts);
    let file = NamedTempFile::new().unwrap();
    let mut taken = 0;
    fuzz(150, |random| {
        let (blobs, manifest) = files.choose(random).unwrap();
        let mut manifest = manifest.clone();
        mutate_json(&mut manifest, &parts, WORDS, random);
        let mut bytes =
            [blobs, manifest.to_string().as_bytes(), &(blobs.len() as u64).to_le_bytes()].concat();
        let (length, checksum) = (bytes.len() as u64, xxh3_64(&bytes[HEADER_BYTES..]));
        set(&mut bytes, 16, length);
        set(&mut bytes, 24, checksum);
        let sealed = bytes.clone();
        if random.random_bool(0.3) {
            mutate_bytes(&mut bytes, WORDS, random);
        }
        fs::write(&file, &bytes).unwrap();
        let Ok(artifact) = Artifact::open(file.path()) else { return };
        // The checksum does not cover the version, and another may fit too.
        assert!(bytes[12..] == sealed[12..]);
        taken += 1;
        let manifest = &artifact.manifest;
        let launched = manifest.launches().map(|launch| manifest.kernels[launch.kernel].code);
        let others = [Some(manifest.ir), manifest.definition, manifest.weights, manifest.model.tokenizer];
        assert!(
            launched.chain(others.into_iter().flatten()).all(|span| artifact.bytes(span).len() == span.len)
        );
        assert!(manifest.weights.is_none_or(|span| manifest.weight_bytes() <= span.len));
    });
    assert!(taken > 5, "{taken}");
}

/// Changes a field of an entry or the length of its payload, and then makes its checksums right again.
fn forge(entry: &mut Vec<u8>, random: &mut StdRng) {
    const HEADER_BYTES: usize = 368;
    // These are the offsets of the version, the flags, the root, the count of tokens and the worth.
    let field = *[8, 12, 16, 80, 84].choose(random).unwrap();
    if random.random() {
        let value = *[0, 1, 2, 64, 65, u32::MAX, f32::INFINITY.to_bits()].choose(random).unwrap();
        entry[field..field + 4].copy_from_slice(&value.to_le_bytes());
    } else {
        entry.resize(random.random_range(HEADER_BYTES..entry.len() + 1000), 0);
    }
    let (length, checksum) = ((entry.len() - HEADER_BYTES) as u64, xxh3_64(&entry[HEADER_BYTES..]));
    set(entry, HEADER_BYTES - 24, length);
    set(entry, HEADER_BYTES - 16, checksum);
    let checksum = xxh3_64(&entry[..HEADER_BYTES - 8]);
    set(entry, HEADER_BYTES - 8, checksum);
}

/// No state of the folder fails a request, or changes a token or its probability.
#[test]
fn disk_caches() {
    let artifact = fixtures::path("formats/v1.eitri");
    let request = greedy(Prompt::raw(Case::named("unicode_tools").ids[..80].into()), 3);
    let ask = |folder: &Path| {
        let flags = format!("--context 256 --threads 1 --cache-dir {}", folder.display());
        let mut served = Served::load(&artifact, &flags);
        let answer = served.ask(&request);
        while Scheduler::<Recorder>::new(&mut served.engine).save_a_little() {}
        answer
    };
    let (expected, _) = ask(TempDir::new().unwrap().path());
    let mut resumed = 0;
    fuzz(30, |random| {
        let folder = fixtures::copy_of("formats/v1-cache");
        let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        let victim = files.choose(random).unwrap();
        let mut entry = fs::read(victim).unwrap();
        match random.random_range(0..3) {
            0 => mutate_bytes(&mut entry, WORDS, random),
            1 => entry[random.random_range(0..400)] = random.random(),
            _ => forge(&mut entry, random),
        }
        fs::write(victim, entry).unwrap();
        let (drawn, outcome) = ask(folder.path());
        assert_eq!(drawn, expected);
        resumed += usize::from(outcome.disk_tokens > 0);
    });
    assert!(resumed > 0);
}
