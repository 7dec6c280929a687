//! Plain cudarc programs under `gpu-sim exec`. This binary is both the tests and, when it is run
//! again inside the simulator, the programs.

mod programs;

use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};

const PROGRAM_VARIABLE: &str = "GPU_SIM_TEST_PROGRAM";
const GPU_SIM: &str = env!("CARGO_BIN_EXE_gpu-sim");

fn main() {
    if let Ok(name) = env::var(PROGRAM_VARIABLE) {
        return programs::run(&name);
    }
    let tests: [(&str, fn()); 8] = [
        ("a_captured_graph_replays_on_each_architecture", a_captured_graph_replays_on_each_architecture),
        ("work_runs_only_when_it_is_waited_for", || _ = simulate("streams", &[])),
        ("misuse_gets_the_real_drivers_codes", || _ = simulate("misuse", &[])),
        ("tensor_maps_reach_kernels", || _ = simulate("tensor_map", &[])),
        ("a_fault_is_printed_and_sticks", a_fault_is_printed_and_sticks),
        ("late_copies_show_what_staging_hides", late_copies_show_what_staging_hides),
        ("exec_becomes_the_command", exec_becomes_the_command),
        ("nothing_that_cargo_runs_finds_the_simulator", nothing_that_cargo_runs_finds_the_simulator),
    ];
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    libtest_mimic::run(&Arguments::from_args(), tests.map(trial).into()).exit();
}

/// Stdout and stderr of a program that must succeed.
fn simulate(program: &str, flags: &[&str]) -> [String; 2] {
    let mut command = Command::new(GPU_SIM);
    command.arg("exec").args(flags).arg("--").arg(env::current_exe().unwrap()).env(PROGRAM_VARIABLE, program);
    let Output { status, stdout, stderr } = command.output().unwrap();
    let printed = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{}", printed[1]);
    printed
}

fn a_captured_graph_replays_on_each_architecture() {
    let counters = tempfile::NamedTempFile::new().unwrap();
    for (arch, device) in [
        ("sm_110", "Simulated Jetson AGX Thor 11.0, 20 SMs of 233472 bytes, integrated 1\n"),
        ("sm_87", "Simulated Jetson AGX Orin 8.7, 16 SMs of 167936 bytes, integrated 1\n"),
        ("sm_90", "Simulated H100 9.0, 132 SMs of 233472 bytes, integrated 0\n"),
    ] {
        assert_eq!(
            simulate("graph", &["--arch", arch, "--counters", counters.path().to_str().unwrap()]),
            [device, ""]
        );
        let lines: Vec<Value> =
            fs::read_to_string(&counters).unwrap().lines().map(|line| line.parse().unwrap()).collect();
        let launch = json!({
            "kernel": "scale", "grid": [4, 1, 1], "block": [64, 1, 1],
            "distinct_bytes_read": 800, "distinct_bytes_written": 800, "total_bytes_loaded": 800,
            "allocations": [[800, { "distinct_bytes_read": 800, "distinct_bytes_written": 800, "total_bytes_loaded": 800 }]],
        });
        assert_eq!(lines, vec![launch; 8]);
    }
}

fn a_fault_is_printed_and_sticks() {
    let [_, report] = simulate("fault", &[]);
    assert!(report.starts_with("gpu-sim: out-of-bounds access in kernel `scale` at PTX line 11, block (3, 0, 0), thread (7, 0, 0)"), "{report}");
}

fn late_copies_show_what_staging_hides() {
    assert_eq!(simulate("early_reuse", &[])[0], "[1]");
    assert_eq!(simulate("early_reuse", &["--late-copies"])[0], "[2]");
    assert_eq!(simulate("mapped_source", &[])[0], "CUDA_SUCCESS");
    let [code, reason] = simulate("mapped_source", &["--late-copies"]);
    assert!(code == "CUDA_ERROR_INVALID_VALUE" && reason.contains("reads the mapped file"), "{reason}");
}

fn exec_becomes_the_command() {
    let child = Command::new(GPU_SIM).args(["exec", "--", "sh", "-c", "exit $(($$ % 200))"]).spawn().unwrap();
    assert_eq!(Some(child.id() as i32 % 200), child.wait_with_output().unwrap().status.code());
    for (arguments, reason) in [
        (["exec", "--", "no-such-command", "x"], "cannot run no-such-command"),
        (["exec", "--arch", "sm_11", "true"], "sm_110"),
    ] {
        let output = Command::new(GPU_SIM).args(arguments).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(reason));
    }
}

fn nothing_that_cargo_runs_finds_the_simulator() {
    simulate("graph", &[]);
    let built = Path::new(GPU_SIM).parent().unwrap();
    let searched: Vec<_> = env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap())
        .filter(|folder| folder.starts_with(built))
        .collect();
    assert!(
        !searched.is_empty()
            && searched
                .iter()
                .all(|folder| !folder.join("libcuda.so").exists() && !folder.join("libcuda.so.1").exists())
    );
}
