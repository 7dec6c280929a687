//! The fused NVFP4 matmul as PTX for Thor. The real ptxas assembles it; nothing executes it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use eitri::quantize::Precision;
use eitri_ir::Op;
use eitri_kernels_gen::{Signature, thor};
use eitri_tests::binaries::succeed;
use eitri_tests::fixtures::{self, DEFAULT, W4A4};
use eitri_tests::regions::{input, region, rounded, swiglu};
use tempfile::TempDir;

const SHARED_BYTES_PER_BLOCK: usize = 232_448;

fn ptxas() -> Command {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.venv/bin/ptxas");
    let path = env::var_os("PTXAS").map_or(installed, PathBuf::from);
    assert!(path.exists(), "{} is missing; run scripts/test, or set PTXAS", path.display());
    Command::new(path)
}

/// The op that the rules make of an MLP's first half, or of a plain linear, when a linear follows.
fn fused_matmul(precision: Precision, [depth, width]: [usize; 2], is_gated: bool) -> Signature {
    let definition = region(|b| {
        let x = input(b, depth);
        let y = if is_gated { swiglu(b, [x; 2], width) } else { b.linear("plain", x, width) };
        vec![rounded(b, y)]
    });
    let function = eitri::optimise(&definition, fixtures::options(precision)).unwrap().functions.remove(0);
    Signature::of(&function, function.nodes.iter().find(|node| matches!(node.op, Op::Matmul(_))).unwrap())
}

#[test]
fn ptxas_13_assembles_the_matmul_without_spills() {
    assert!(succeed(ptxas().arg("--version")).0.contains("release 13.0"));
    let folder = TempDir::new().unwrap();
    for (shape, is_gated, max_rows) in
        [([5120, 17408], true, 8), ([5120, 17408], true, 256), ([192, 320], false, 40)]
    {
        let kernel = thor::compile(&fused_matmul(W4A4, shape, is_gated), max_rows).unwrap();
        let expected = [
            ".version 9.0",
            ".target sm_110a",
            "kind::mxf4nvf4.block_scale.block16",
            "cp.async.bulk",
            "e2m1x2.f32",
        ];
        assert!(expected.iter().all(|text| kernel.ptx.contains(text)));
        assert!(kernel.shared_bytes <= SHARED_BYTES_PER_BLOCK);

        fs::write(folder.path().join("matmul.ptx"), &kernel.ptx).unwrap();
        let (_, report) = succeed(ptxas().current_dir(&folder).args([
            "-arch",
            thor::ARCHITECTURE,
            "-v",
            "--warning-as-error",
            "matmul.ptx",
        ]));
        assert!(report.contains("0 bytes stack frame, 0 bytes spill stores"), "{report}");
    }
}

#[test]
fn what_thor_has_no_kernel_for_is_refused() {
    for signature in [fused_matmul(DEFAULT, [128, 128], true), fused_matmul(W4A4, [80, 128], true)] {
        let error = thor::compile(&signature, 8).err().unwrap().to_string();
        assert!(
            error.contains("thor target cannot run `matmul(") && error.contains("multiples of 64"),
            "{error}"
        );
    }
}
