//! What a real driver or GPU may do to the runner, with the simulator doing it.

use std::{fs, thread};

use eitri::WeightSource;
use eitri_ir::artifact::Cubin;
use eitri_ir::gpu::THOR;
use eitri_kernels_gen::Target;
use eitri_tests::api::{COMPLETIONS, greedy, token_ids};
use eitri_tests::binaries::{
    Server, assert_refused, compile_using, compile_with, installed, runner, simulated, succeed,
};
use eitri_tests::fixtures::{self, Case, W4A4};
use eitri_tests::models::{compile, odd_llama};
use tempfile::{TempDir, TempPath};

fn tiny_hybrid() -> TempPath {
    fixtures::tiny_hybrid(eitri::Options { target: Target::Gpu(THOR), ..fixtures::options(W4A4) })
}

/// `simulated` refuses copies from a mapped file.
#[test]
fn weights_are_uploaded_through_pinned_memory_with_progress() {
    let folder = fixtures::copy_of("tiny-hybrid");
    let mut config = odd_llama();
    config["vocab_size"] = 200_000.into();
    config["hidden_size"] = 192.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let (artifact, _) = compile_with(folder.path(), "--target thor --random-weights 1 --weights bf16");
    let server = Server::start_with(simulated("sm_110", &[], &runner()), &artifact, &["--context", "64"]);
    assert!(server.progress[0].starts_with("uploading the weights: 0 B of "), "{:?}", server.progress);
}

#[test]
fn after_a_fault_the_server_answers_what_it_holds_and_exits_with_1() {
    let artifact = tiny_hybrid();
    let flags = ["--context", "256", "--parallel", "1", "--draft", "off"];
    let mut server =
        Server::start_with(simulated("sm_110", &["--fault", "embed:40"], &runner()), &artifact, &flags);
    let prompt = Case::named("short").ids;
    server.post(COMPLETIONS, &greedy(&prompt[..], 2));
    assert_eq!(server.get("/health").0, 200);

    // One of these runs into the fault while the other waits.
    let mut request = greedy(&prompt[..], 100);
    request["ignore_eos"] = true.into();
    thread::scope(|scope| {
        let ask = || server.post_text(COMPLETIONS, &request.to_string());
        for client in [scope.spawn(ask), scope.spawn(ask)] {
            let (status, text) = client.join().unwrap();
            assert!(status == 500 && text.contains("the GPU failed (CUDA_ERROR_ILLEGAL_ADDRESS)"), "{text}");
        }
    });
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
    let last = server.log.lock().unwrap().iter().last().unwrap();
    assert!(last.starts_with("error: the GPU failed") && last.contains("verify"), "{last}");
}

#[test]
fn a_refused_allocation_on_shared_memory_names_the_known_causes() {
    let artifact = tiny_hybrid();
    let mut run = runner();
    run.arg("run").arg(&artifact).args(["-p", "Hello."]);
    assert_refused(
        &mut simulated("sm_110", &["--max-allocation", "1000000"], &run),
        &["cannot get", "CUDA_ERROR_OUT_OF_MEMORY", "drop_caches", "L4T 36.4.7"],
    );
}

#[test]
fn a_kernel_that_loads_in_neither_form_gives_both_reasons() {
    let artifact = compile(
        &odd_llama(),
        WeightSource::Absent,
        eitri::Options { target: Target::Gpu(THOR), ..fixtures::options(W4A4) },
    );
    let mut bench = runner();
    bench.arg("bench").arg(&artifact).args(["--depths", "0", "--prefill-tokens", "8"]);
    fixtures::rewrite(&artifact, |manifest, bytes| {
        let [broken, other] = [0, 1].map(|index| manifest.kernels[index].code);
        let ptx = String::from_utf8_lossy(&bytes[broken.offset..][..broken.len]).replace("ret;", "rot;");
        bytes[broken.offset..][..broken.len].copy_from_slice(ptx.as_bytes());
        bytes[other.offset..][..4].copy_from_slice(b"\x7fELF");
        let cubin = Cubin { architecture: "sm_110a".into(), code: other, registers: 1, spill_bytes: 0 };
        manifest.kernels[0].cubins.push(cubin);
    });
    assert_refused(
        &mut simulated("sm_110", &[], &bench),
        &["its cubin: CUDA_ERROR_NO_BINARY_FOR_GPU; its PTX: CUDA_ERROR_INVALID_PTX: in kernel `embed`"],
    );
}

#[test]
fn the_server_gives_the_golden_reply_from_cubins() {
    let folder = TempDir::new().unwrap();
    let model = fixtures::path("tiny-hybrid");
    let (artifact, _) = compile_using(&installed("ptxas"), &model, "--target thor --weights bf16");
    succeed(runner().arg("inspect").arg(&artifact).arg("--emit").arg(folder.path()));

    let flags = ["--cubins", folder.path().to_str().unwrap()];
    let server = Server::start_with(simulated("sm_110", &flags, &runner()), &artifact, &["--context", "256"]);
    assert_eq!(server.warnings, [""; 0]);
    let case = Case::named("short");
    assert_eq!(token_ids(&server.post(COMPLETIONS, &greedy(case.ids, 3))), case.greedy.first.ids[..3]);
}
