//! The two scripts that take Eitri to a first GPU, with a small model in place of the 27B.

use std::fs;
use std::path::Path;
use std::process::Command;

use eitri_tests::binaries::{runner, simulated, succeed};
use eitri_tests::fixtures;
use serde_json::Value;
use tempfile::TempDir;

#[test]
fn a_pack_runs_the_goldens_verify_and_bench_and_reports_a_failure() {
    let folder = TempDir::new().unwrap();
    let mut pack = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/pack-trial"));
    pack.env("BUILT", Path::new(runner().get_program()).parent().unwrap()).env("DIST", folder.path());
    succeed(pack.env("MODEL", fixtures::path("tiny-llama")).env("PTXAS", "").args(["sm80", "x86_64"]));

    let report = folder.path().join("report");
    let trial = |simulator_flags: &[&str]| {
        let script = folder.path().join("eitri-trial-sm80-x86_64/trial");
        let mut command = simulated("sm_90", simulator_flags, Command::new(script).arg(&report));
        command.env("GOLDEN_FLAGS", "--max-tokens 1").env("LIMIT", "6000");
        command.env("VERIFY_FLAGS", "--prefill-rows 65 --context 0 --repeats 0");
        command.env("BENCH_FLAGS", "--depths 0 --prefill-tokens 8");
        let status = command.output().unwrap().status;
        (status.success(), fs::read_to_string(report.join("summary.txt")).unwrap())
    };
    let (passed, summary) = trial(&[]);
    assert!(passed && summary.matches(": passed").count() == 4, "{summary}");
    let json = |name: &str| serde_json::from_slice::<Value>(&fs::read(report.join(name)).unwrap()).unwrap();
    assert!(json("verify.json")["passed"] == true && json("bench.json")["random_weights"] == true);

    let (passed, summary) = trial(&["--fault", "embed"]);
    assert!(!passed && summary.matches("FAILED").count() == 4, "{summary}");
}
