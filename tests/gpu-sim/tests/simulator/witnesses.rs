//! Kernels that Triton and CUTLASS compiled, through the `gpu-sim launch` command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpu_sim::description::Description;
use gpu_sim::{Fault, FaultKind, Gpu};

pub fn witness(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("witness").join(name).with_extension("json")
}

/// Whether it succeeded, and all that it printed.
fn launch(path: &Path, flags: &[&str]) -> (bool, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_gpu-sim")).arg("launch").arg(path).args(flags).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_witness_matches_under_several_schedules() {
    let files = fs::read_dir(witness("any").parent().unwrap()).unwrap().map(|file| file.unwrap().path());
    let descriptions: Vec<PathBuf> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "json")).collect();
    assert_eq!(descriptions.len(), 13);
    for (path, seed) in descriptions.iter().flat_map(|path| ["0", "1", "2", "3"].map(|seed| (path, seed))) {
        let (succeeded, printed) = launch(path, &["--seed", seed]);
        assert!(succeeded && printed.starts_with("ok"), "{}: {printed}", path.display());
    }
}

/// Cutting a sum short moves it by less than a millionth of its terms, which every tolerance but zero allows.
#[test]
fn witnesses_of_both_kinds_of_tensor_core_match_under_loose_rounding() {
    for name in ["attention_sm80", "attention_fp8kv_sm110", "nvfp4_mma_sm120", "nvfp4_cutlass_n192_sm110"] {
        let description = Description::read(&witness(name)).unwrap();
        let mut gpu = Gpu::new(description.arch().unwrap(), 0);
        gpu.rounds_loosely = true;
        description.run(&mut gpu).unwrap();
    }
}

/// The fault of a witness without the lines that hold any of `removed`.
fn fault_without(name: &str, removed: &[&str]) -> Fault {
    let mut description = Description::read(&witness(name)).unwrap();
    let kept = |line: &str| {
        if removed.iter().any(|text| line.contains(text)) { "\n".into() } else { format!("{line}\n") }
    };
    description.ptx = description.ptx.lines().map(kept).collect();
    description.run(&mut Gpu::new(description.arch().unwrap(), 0)).err().unwrap().downcast().unwrap()
}

#[test]
fn a_witness_without_its_synchronisation_is_reported() {
    let mbarrier_waits = ["mbarrier.try_wait", "@!complete"];
    for (name, removed, kind, instruction) in [
        ("nvfp4_tma_sm110", &mbarrier_waits[..], FaultKind::NotWaitedFor, "tcgen05.cp"),
        ("bf16_tma_sm110", &mbarrier_waits, FaultKind::NotWaitedFor, "tcgen05.mma"),
        ("nvfp4_narrow_sm110", &mbarrier_waits, FaultKind::NotWaitedFor, "cp.async"),
        ("nvfp4_narrow_sm110", &["cp.async.wait_group"], FaultKind::NotWaitedFor, "ld.shared"),
        ("nvfp4_narrow_sm110", &["tcgen05.wait::st"], FaultKind::NotWaitedFor, "tcgen05.mma"),
        ("nvfp4_narrow_sm110", &["fence.proxy"], FaultKind::MissingProxyFence, "tcgen05.mma"),
        ("fp8_tma_sm110", &["tcgen05.commit"], FaultKind::Deadlock, "mbarrier.try_wait"),
        ("fp8_tma_sm110", &["tcgen05.dealloc"], FaultKind::LeakedTensorMemory, "tcgen05.alloc"),
    ] {
        let fault = fault_without(name, removed);
        assert!(
            fault.kind == kind && fault.source_line.contains(instruction),
            "{name} without {removed:?}: {fault}"
        );
    }
    let fault = fault_without("attention_sm80", &["bar.sync"]);
    assert!(
        [FaultKind::Race, FaultKind::NotWaitedFor, FaultKind::Unwritten].contains(&fault.kind),
        "{fault}"
    );
}

#[test]
fn launch_fails_with_the_reason() {
    let refusal = |extension: &str, from: &str, to: &str| {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("copy.json");
        for part in ["json", "ptx", "safetensors"] {
            fs::copy(witness("bf16_tma_sm110").with_extension(part), copy.with_extension(part)).unwrap();
        }
        let text = fs::read_to_string(copy.with_extension(extension)).unwrap();
        assert!(text.contains(from));
        fs::write(copy.with_extension(extension), text.replacen(from, to, 1)).unwrap();
        let (succeeded, printed) = launch(&copy, &[]);
        assert!(!succeeded, "{printed}");
        printed
    };
    for (extension, from, to, reason) in [
        ("json", "\"value\": 5", "\"value\": 4", "the output does not match"),
        ("json", "\"entry\": \"dense_tma\"", "\"entry\": \"other\"", "no kernel `other`"),
        ("json", "\"u64\"", "\"u32\"", "takes parameters of"),
        ("json", "\"64B\"", "\"32B\"", "exceed its swizzle"),
        ("json", "\"grid\"", "\"gird\"", "missing field `grid`"),
        ("ptx", "st.global", "// st.global", "did not write all of its output"),
    ] {
        assert!(refusal(extension, from, to).contains(reason), "{}", refusal(extension, from, to));
    }
    assert!(
        launch(&witness("bf16_tma_sm110"), &["--arch", "sm_90"])
            .1
            .contains("`sm_110a`, which sm_90 cannot run")
    );
    assert!(launch(&witness("missing"), &[]).1.contains("cannot read"));
}
