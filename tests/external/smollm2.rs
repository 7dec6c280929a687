//! A real Llama checkpoint, with tied embeddings, against transformers.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use eitri::{Source, WeightSource};
use eitri_ir::STEP;
use eitri_ir::interp::Interpreter;
use eitri_tests::api::{COMPLETIONS, greedy};
use eitri_tests::binaries::{Server, calibrating_eitri, compile_with, eitri, runner, simulated, succeed};
use eitri_tests::compare::assert_within;
use eitri_tests::fixtures::{self, DEFAULT, Golden, SIXTEEN};
use eitri_tests::runners::{Compiled, Runner};
use serde_json::{Value, json};
use tempfile::TempDir;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Returns the checkpoint's folder in the hub's cache.
pub fn download() -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let source = Source::find(Path::new(MODEL), WeightSource::Checkpoint).unwrap_or_else(|error| {
            panic!("{error:#}\nTo go without the hub, run `scripts/test -- --skip smollm2`.")
        });
        // Only compiling fetches the weights.
        let scratch = TempDir::new().unwrap();
        eitri::compile(&source, fixtures::options(SIXTEEN), &scratch.path().join("smol.eitri")).unwrap();
        source.folder.unwrap()
    });
    FOLDER.clone()
}

pub fn matches_transformers(folder: &Path) {
    let golden = Golden::open("smollm2");
    let ids: Vec<u32> = golden.flat("ids");
    let expected = golden.rows("logits");
    let positions: Vec<usize> =
        golden.flat::<u32>("positions").into_iter().map(|position| position as usize).collect();
    let logits = |runner: &mut dyn Runner| runner.prefill(&ids, &[256], &positions).1;

    let (module, checkpoint) = fixtures::definition(folder);
    let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
    assert_within(&logits(&mut interpreter), &expected, 1e-3, "the interpreter");
    let artifact = fixtures::compile(folder, fixtures::options(SIXTEEN));
    assert_within(&logits(&mut Compiled::load(&artifact, STEP, 2)), &expected, 0.1, "the 16-bit artifact");

    let artifact = fixtures::compile(folder, fixtures::options(DEFAULT));
    let (answer, _) = succeed(runner().arg("run").arg(&artifact).args([
        "-p",
        "What is the capital of France?",
        "--max-tokens",
        "12",
    ]));
    assert!(answer.contains("Paris"), "{answer}");

    // With no recurrent state, any shared prefix is reused.
    let server = Server::start(&artifact, &[]);
    let question = String::from_utf8(golden.flat("question")).unwrap();
    let request = json!({ "messages": [{ "role": "user", "content": question }], "max_tokens": 8, "temperature": 0, "return_token_ids": true });
    let [first, again] = [(); 2].map(|()| server.post("/v1/chat/completions", &request));
    assert_eq!(first["prompt_token_ids"], json!(ids));
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], ids.len() - 1);
    assert_eq!(first["choices"], again["choices"]);
}

/// llama.cpp's Q4_0 has a KL of 0.232 at 5.35 bits, and its reference a perplexity of 8.95.
pub fn the_default_is_close_to_the_model(dataset: &Path) {
    let folder = &download();
    let cache = TempDir::new().unwrap();
    let artifact = cache.path().join("smol.eitri");
    succeed(calibrating_eitri().arg("compile").arg(folder).arg("-o").arg(&artifact));
    let mut eval = eitri();
    eval.env("XDG_CACHE_HOME", cache.path())
        .arg("eval")
        .arg(folder)
        .arg(&artifact)
        .args(["--json", "--text"]);
    let report: Value = succeed(eval.arg(dataset.join("eval.txt"))).0.parse().unwrap();
    let [kl, bits, perplexity] =
        ["kl", "bits_per_weight", "reference_perplexity"].map(|key| report[key].as_f64().unwrap());
    assert!(kl <= 0.10 && bits <= 5.4 && (perplexity - 8.95).abs() < 0.05, "{report}");
}

pub fn answers_on_thor(folder: &Path) {
    let artifact = compile_with(folder, "--target thor").0;
    let server = Server::start_with(simulated("sm_110", &[], &runner()), &artifact, &["--context", "64"]);
    // A step takes the simulator several seconds, so the reply is only one prefill and one decoded token.
    let reply = server.post(COMPLETIONS, &greedy("The capital of France is", 2));
    assert_eq!(reply["choices"][0]["text"], " Paris.");
}
