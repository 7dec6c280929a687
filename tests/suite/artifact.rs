//! The artifact as a file: reproducible, written whole or not at all, and refused when it is wrong.

use std::fs;
use std::path::Path;

use eitri_ir::artifact::{Artifact, ArtifactWriter, FORMAT_VERSION, Manifest};
use eitri_ir::interp::Interpreter;
use eitri_ir::number::{Nvfp4, TensorScale, max_magnitude};
use eitri_ir::tensor::{Given, WeightError, Weights};
use eitri_ir::{Format, Module, STEP, Type};
use eitri_tests::binaries::{assert_refused, eitri, runner, succeed};
use eitri_tests::compare::assert_within;
use eitri_tests::fixtures::{self, Case, DEFAULT};
use eitri_tests::random::seeded;
use eitri_tests::runners::{Compiled, Runner};
use rand::RngExt;
use tempfile::{TempDir, TempPath};

fn compile() -> TempPath {
    fixtures::compile(&fixtures::path("tiny-hybrid"), fixtures::options(DEFAULT))
}

fn refusal(bytes: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Artifact::open(file.path()).err().expect("a damaged artifact was opened").to_string()
}

#[test]
fn the_same_inputs_give_the_same_bytes() {
    let folder = TempDir::new().unwrap();
    let [first, second] = ["1", "3"].map(|threads| {
        let path = folder.path().join(threads);
        succeed(
            eitri()
                .env("RAYON_NUM_THREADS", threads)
                .arg("compile")
                .arg(fixtures::path("tiny-hybrid"))
                .arg("-o")
                .arg(&path),
        );
        fs::read(path).unwrap()
    });
    assert!(first == second);
}

#[test]
fn damage_anywhere_is_refused_with_its_reason() {
    let (whole, mut random) = (fs::read(compile()).unwrap(), seeded("damage"));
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
    assert!(refusal(b"GGUF and so on").contains("not an Eitri artifact"));

    let mut newer = whole;
    newer[8..12].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
    assert!(refusal(&newer).contains("upgrade Eitri"));
}

/// Writes the artifact again, validly, with another manifest.
fn rewrite(path: &Path, edit: impl FnOnce(&mut Manifest)) {
    const FIRST_BLOB: usize = 64;
    let (mut manifest, bytes) = (Artifact::open(path).unwrap().manifest, fs::read(path).unwrap());
    edit(&mut manifest);
    let mut writer = ArtifactWriter::create(path).unwrap();
    assert_eq!(writer.blob(&bytes[FIRST_BLOB..]).unwrap().offset, FIRST_BLOB);
    writer.finish(&manifest).unwrap();
}

#[test]
fn an_artifact_for_another_machine_is_refused_but_can_be_inspected() {
    let path = compile();
    let refused = |phrases| assert_refused(runner().arg("run").arg(&path).args(["-p", "hi"]), phrases);
    rewrite(&path, |manifest| manifest.device.features.push("amx-int8".into()));
    refused(&["lacks (amx-int8)", "compile it here"]);
    rewrite(&path, |manifest| manifest.device.architecture = "riscv64".into());
    refused(&["for riscv64 CPUs"]);
    assert!(succeed(runner().arg("inspect").arg(&path)).0.contains("riscv64"));
}

#[test]
fn a_compile_that_fails_midway_leaves_the_old_file_and_nothing_else() {
    let (checkpoint, out) = (fixtures::copy_of("tiny-hybrid"), TempDir::new().unwrap());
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

/// Weights as that file has them, with each block scaled by its largest magnitude.
struct Fitted<'a>(&'a dyn Weights);

impl Weights for Fitted<'_> {
    fn find(&self, name: &str, ty: &Type) -> Result<Given<'_>, WeightError> {
        let given = self.0.find(name, ty)?;
        let values = given.values(0..ty.shape().iter().product());
        let fitted = || Given::Nvfp4(Nvfp4::encode(&values, TensorScale::fitting(max_magnitude(&values))));
        Ok(if ty.format() == Format::Nvfp4 { fitted() } else { given })
    }
}

/// Never regenerate this file: it stands for what users have stored.
#[test]
fn a_version_1_artifact_and_its_ir_text_still_work() {
    let (path, case) = (fixtures::path("formats/v1.eitri"), Case::named("short"));
    let artifact = Artifact::open(&path).unwrap();
    let module: Module = std::str::from_utf8(artifact.bytes(artifact.manifest.ir)).unwrap().parse().unwrap();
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
    assert!(reply.len() > 20 && case.greedy.bf16.text.starts_with(reply.trim_end()), "{reply}");
}
