//! Weights in several formats: `--format`, and embeddings that are tied to an LM head.

use std::collections::BTreeMap;
use std::path::Path;

use eitri_ir::artifact::{Arg, Artifact};
use eitri_ir::{Format, Module, STEP};
use eitri_tests::binaries::{assert_refused, compile_with, eitri, succeed};
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures;
use eitri_tests::runners::{CHUNK, Compiled, Runner};

fn module_of(artifact: &Path) -> Module {
    let artifact = Artifact::open(artifact).unwrap();
    artifact.text(artifact.manifest.ir).parse().unwrap()
}

/// The format of each matrix.
fn formats_of(artifact: &Path) -> BTreeMap<String, Format> {
    let matrices = module_of(artifact).weights().into_iter().filter(|(_, ty)| ty.shape().len() == 2);
    matrices.map(|(name, ty)| (name, ty.format())).collect()
}

fn verify(artifact: &Path) {
    let flags = ["--prefill-rows", "20", "--context", "0", "--repeats", "1"];
    succeed(eitri().arg("verify").arg(artifact).args(flags));
}

#[test]
fn a_tied_head_is_stored_once_and_read_as_the_embedding() {
    let (folder, ids, _) = fixtures::dense("qwen2");
    for head in ["nvfp4", "int8", "fp8", "bf16"] {
        let path = compile_with(folder.path(), &format!("--head {head}")).0;
        let manifest = Artifact::open(&path).unwrap().manifest;
        let launches = &manifest.entry(STEP).unwrap().plans[0].launches;
        let [table, matrix] = [&launches[0], launches.last().unwrap()].map(|launch| &launch.args[1]);
        assert!(matches!(table, Arg::Weights(_)) && table == matrix, "{head}");
        verify(&path);
        if head == "int8" {
            let unfused = compile_with(folder.path(), "--head int8 --no-fuse").0;
            let [fused, unfused] =
                [&path, &unfused].map(|path| Compiled::load(path, STEP, 2).prefill(&ids, &[CHUNK], &[99]).1);
            assert_same_bits(&fused, &unfused, "logits");
        }
    }
}

#[test]
fn patterns_give_formats_and_the_last_one_counts() {
    let flags = "--format *.mlp.*=int8 --format *.layers.[12].mlp.down_proj=bf16 --format *.{k,v}_proj.weight=FP8 \
                 --format *embed_tokens=nvfp4";
    let path = compile_with(&fixtures::path("tiny-hybrid"), flags).0;
    for (name, format) in formats_of(&path) {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let expected = if has(&["layers.1.mlp.down_proj", "layers.2.mlp.down_proj"]) {
            Format::Bf16
        } else if has(&[".mlp.", "lm_head"]) {
            Format::Int8
        } else if has(&["k_proj", "v_proj"]) {
            Format::Fp8
        } else {
            Format::Nvfp4
        };
        assert_eq!(format, expected, "{name}");
    }
    verify(&path);
}

#[test]
fn patterns_reach_experts_and_leave_routers_alone() {
    let path = compile_with(&fixtures::path("tiny-moe"), "--format *.mlp.*=int8").0;
    for (name, format) in formats_of(&path).into_iter().filter(|(name, _)| name.contains(".mlp.")) {
        let is_router = name.ends_with("gate.weight");
        assert_eq!(format, if is_router { Format::Bf16 } else { Format::Int8 }, "{name}");
    }
    verify(&path);
}

#[test]
fn a_pattern_that_cannot_be_followed_is_refused() {
    for (model, flags, phrases) in [
        ("tiny-hybrid", "--format down_proj=int8", ["matches no linear", "whole name"]),
        ("tiny-hybrid", "--format *.down_proj", ["--format", "GLOB=FORMAT"]),
        ("tiny-hybrid", "--format *=q4_0", ["--format", "nvfp4, int8, fp8 or bf16"]),
        ("tiny-hybrid", "--format [a=int8", ["--format", "unclosed"]),
        ("tiny-hybrid", "--format *=int8 --target sm80", ["--target cpu", "fp8"]),
        ("tiny-hybrid-mixed", "--format *.layers.1.mlp.down_proj=int8", ["has quantized", "unquantized"]),
    ] {
        let mut command = eitri();
        command.arg("compile").arg(fixtures::path(model)).arg("--dry-run").args(flags.split(' '));
        assert_refused(&mut command, &phrases);
    }
}
