//! `verify` on a simulated GPU, with kernels that are broken in each of the ways that it must find.

use std::fs;
use std::mem::offset_of;
use std::path::Path;

use eitri_ir::artifact::Kernel;
use eitri_ir::step::Descriptor;
use eitri_tests::binaries::{compile_using, installed, runner, simulated, succeed};
use eitri_tests::fixtures;
use eitri_tests::models::odd_llama;
use serde_json::Value;
use tempfile::{TempDir, TempPath};

/// A small Llama for Thor, with a folder of its own.
struct Model {
    folder: TempDir,
    artifact: TempPath,
}

impl Model {
    fn compile(ptxas: &Path) -> Self {
        let folder = TempDir::new().unwrap();
        let mut config = odd_llama();
        config["max_position_embeddings"] = 8192.into();
        config["num_attention_heads"] = 4.into();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let (artifact, _) =
            compile_using(ptxas, folder.path(), "--target thor --no-weights --activations nvfp4");
        Self { folder, artifact }
    }

    /// Changes the PTX of the first kernel with a name or attribute, which is that of the smallest plan. `edit` may take as many
    /// bytes as the comments and the indentation did.
    fn edit(&self, name: &str, edit: impl Fn(&str) -> String) {
        fixtures::rewrite(&self.artifact, |manifest, bytes| {
            let is_meant =
                |kernel: &&Kernel| kernel.name == name || name.contains('=') && kernel.ir.contains(name);
            let Kernel { code, .. } = *manifest.kernels.iter().find(is_meant).unwrap();
            let ptx = &mut bytes[code.offset..][..code.len];
            let text = String::from_utf8(ptx.to_vec()).unwrap();
            let lines: Vec<&str> = text.lines().map(|line| line.split("//").next().unwrap().trim()).collect();
            let bare = lines.join("\n");
            let edited = edit(&bare);
            assert_ne!(edited, bare);
            ptx.fill(b' ');
            ptx[..edited.len()].copy_from_slice(edited.as_bytes());
        });
    }

    /// Whether it passed, and what it printed on stdout and stderr.
    fn verify(&self, simulator_flags: &[&str], flags: &str) -> (bool, String, String) {
        let mut verify = runner();
        verify.arg("verify").arg(&self.artifact).args(["--prefill-rows", "65"]).args(flags.split(' '));
        let output = simulated("sm_110", simulator_flags, &verify).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.success(), out, err)
    }

    /// The name and the verdict of each kernel that did not pass.
    fn faults(&self, simulator_flags: &[&str], flags: &str) -> Vec<String> {
        let (passed, printed, complaints) = self.verify(simulator_flags, &format!("--json {flags}"));
        let report: Value = serde_json::from_str(&printed).expect(&complaints);
        assert!(report["passed"] == passed && report["unchecked"] == 0, "{report}");
        let failed = report["kernels"].as_array().unwrap().iter().filter(|row| row["verdict"] != "ok");
        failed
            .map(|row| format!("{} {}", row["name"].as_str().unwrap(), row["verdict"].as_str().unwrap()))
            .collect()
    }
}

const QUICK: &str = "--context 0 --repeats 0";

/// One kernel's PTX is wrong and its cubin is right, so the verdict also shows which of them ran.
#[test]
fn it_passes_right_cubins_and_names_the_wrong_ptx_that_it_falls_back_on() {
    let model = Model::compile(&installed("ptxas"));
    let folder = model.folder.path().to_str().unwrap();
    succeed(runner().arg("inspect").arg(&model.artifact).args(["--emit", folder]));
    // This swaps the signs of the sines.
    model.edit("rope-append", |ptx| ptx.replace("neg.f32", "mov.f32"));

    let (passed, table, complaints) = model.verify(&["--cubins", folder, "--loose-rounding"], "--repeats 1");
    for words in [
        "Simulated Jetson AGX Thor",
        "GB/s from the L2 cache",
        "us apart in a graph",
        "kernels were loaded from cubins",
        "after 4096 tokens",
        "kernels match the interpreter",
    ] {
        assert!(table.contains(words), "{table}");
    }
    assert!(passed && !complaints.contains("warning"), "{complaints}");

    let (passed, table, complaints) = model.verify(&[], QUICK);
    assert_eq!(complaints.matches("warning: the driver refused the cubins").count(), 1, "{complaints}");
    assert!(table.contains("loaded from PTX, since the driver refused their cubins"), "{table}");
    let is_wrong = |name: &str| table.lines().find(|line| line.contains(name)).unwrap().contains("WRONG");
    assert!(is_wrong(" rope-append ") && !is_wrong(" embed "), "{table}");
    assert!(!passed && complaints.contains("do not serve"));
}

/// The largest tree's kernel still rounds to the nearest, so its rows differ in their last bits.
#[test]
fn it_finds_a_tree_whose_bits_are_not_plain_decodings() {
    let model = Model::compile(Path::new(""));
    model.edit(r#"epilogue="add""#, |ptx| ptx.replace("mul.rn.f32", "mul.rz.f32"));
    assert_eq!(model.faults(&[], QUICK), ["matmul inexact"]);
}

/// A counter in the module, which goes on from launch to launch, flips the last bits of some results.
#[test]
fn it_finds_a_kernel_that_does_not_repeat_itself() {
    let model = Model::compile(Path::new(""));
    model.edit("embed", |ptx| {
        let store = ptx.lines().find(|line| line.starts_with("st.global")).unwrap();
        let value = store.split(['{', ',']).nth(2).unwrap().trim();
        let noise = format!(
            "{{.reg .b32 n;atom.global.add.u32 n,[count],1;rem.u32 n,n,7;xor.b32 {value},{value},n;}}"
        );
        let ptx = ptx.replacen(".visible .entry", ".global .u32 count;\n.visible .entry", 1);
        ptx.replacen(store, &format!("{noise}\n{store}"), 1)
    });
    assert_eq!(model.faults(&[], "--context 0 --repeats 2")[0], "embed varies");
}

/// Attention traps if its first row lies beyond position 2000.
#[test]
fn it_finds_a_fault_that_only_a_deep_context_shows() {
    let model = Model::compile(Path::new(""));
    model.edit("fused-attention", |ptx| {
        let entry = ptx.find("ld.param").unwrap();
        let position = offset_of!(Descriptor, positions);
        let trap = format!(
            "{{.reg .b64 d;.reg .b32 n;.reg .pred p;ld.param.u64 d,[fused_attention_param_0];\
            ld.global.u32 n,[d+{position}];setp.gt.u32 p,n,2000;@p trap;}}\n"
        );
        [&ptx[..entry], &trap, &ptx[entry..]].concat()
    });
    assert_eq!(model.faults(&[], QUICK), [""; 0]);
    assert!(model.faults(&[], "--repeats 0").contains(&"fused-attention fault".into()));
}

#[test]
fn it_names_a_kernel_that_faults_or_hangs_and_goes_on() {
    let model = Model::compile(Path::new(""));
    let mut faults =
        model.faults(&["--fault", "rope_append", "--hang", "embed"], &format!("{QUICK} --deadline 1"));
    faults.retain(|fault| !fault.ends_with("untried"));
    assert_eq!(faults, ["embed hung", "rope-append fault"]);

    let (_, table, complaints) = model.verify(&["--fault", "rope_append"], QUICK);
    assert!(
        table.contains("FAULT CUDA_ERROR_ILLEGAL_ADDRESS") && table.matches("checksum verified").count() == 1,
        "{table}"
    );
    assert!(!complaints.contains("run `eitri-runner verify`"), "{complaints}");
}

#[test]
fn the_runners_probe_is_what_the_builders_make() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/device/src/cuda/probe.ptx");
    let made = eitri_kernels_gen::probe_ptx().unwrap();
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&path, &made).unwrap();
    }
    assert!(fs::read(&path).unwrap() == made, "run the test with INSTA_UPDATE=always");
}
