//! What happens around a running command: its files change, nobody reads its log, or memory is short.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use eitri_models::Checkpoint;
use eitri_runtime::{Options, Runner};
use eitri_tests::api::*;
use eitri_tests::binaries::{Server, assert_refused, limited, runner, succeed};
use eitri_tests::fixtures::{self, Case, DEFAULT, SIXTEEN};
use eitri_tests::sockets::{LONG_CONTEXT, connect, endless, send};
use serde_json::json;

fn log_until_exit(server: &mut Server) -> (Option<i32>, String) {
    let code = server.process.wait().unwrap().code();
    (code, server.log.lock().unwrap().iter().collect())
}

#[test]
fn an_overwritten_artifact_gives_no_tokens() {
    let [own, other] =
        [SIXTEEN, DEFAULT].map(|precision| fixtures::tiny_hybrid(fixtures::options(precision)));
    let mut runner = Runner::open(&own, Options::default()).unwrap();
    runner.complete(&greedy("def", 2)).unwrap();
    fs::copy(other, &own).unwrap();
    let error = runner.complete(&greedy("def", 2)).unwrap_err().to_string();
    assert!(error.contains(&format!("{} was overwritten", own.display())), "{error}");
}

#[test]
fn a_server_whose_artifact_is_cut_stops_with_a_message() {
    for is_busy in [false, true] {
        let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
        let mut server = Server::start(&artifact, &LONG_CONTEXT);
        let _client = is_busy.then(|| send(connect(&server), &endless(false)));
        server.await_metric("requests_running", f64::from(is_busy));
        fs::write(&artifact, "").unwrap();
        let (code, log) = log_until_exit(&mut server);
        assert!(code == Some(1) && log.contains("was overwritten") && log.contains("`mv`"), "{code:?} {log}");
    }
}

#[test]
fn an_artifact_that_is_replaced_by_a_rename_keeps_answering() {
    let [own, other] =
        [SIXTEEN, DEFAULT].map(|precision| fixtures::tiny_hybrid(fixtures::options(precision)));
    let server = Server::start(&own, &[]);
    fs::rename(&other, &own).unwrap();
    let expected = Case::named("one_token").greedy.first.ids;
    assert_eq!(token_ids(&server.post(COMPLETIONS, &greedy("def", 8))), expected[..8]);
}

#[test]
fn a_checkpoint_knows_that_it_was_overwritten() {
    let folder = fixtures::copy_of("tiny-hybrid");
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    checkpoint.check_unchanged().unwrap();
    let mut files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    let weights = files.find(|file| file.extension() == Some("safetensors".as_ref())).unwrap();
    fs::File::options().append(true).open(&weights).unwrap().write_all(b" ").unwrap();
    assert!(checkpoint.check_unchanged().unwrap_err().to_string().contains("safetensors was overwritten"));
}

#[test]
fn a_log_that_nobody_reads_stops_neither_answers_nor_a_signal() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let mut serve = runner();
    serve.arg("serve").arg(&artifact).args(["--port", "0", "--verbose"]).stderr(Stdio::piped());
    let mut process = serve.spawn().unwrap();
    let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
    let greeting = log.next().unwrap().unwrap();
    let url = format!("{}{CHAT}", &greeting[greeting.find("http://").unwrap()..]);

    // Each refusal quotes its role, and together they are far more than a pipe holds.
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let body = json!({ "messages": [{ "role": "a".repeat(100) }] }).to_string();
    for _ in 0..1000 {
        let mut response = agent.post(&url).send(&body).unwrap();
        assert!(response.body_mut().read_to_string().unwrap().contains("role"));
    }
    succeed(Command::new("sh").args(["-c", &format!("kill -TERM {}", process.id())]));
    assert!(process.wait().unwrap().success());
}

#[test]
fn a_closed_log_does_not_stop_a_run() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let (_, unread) = std::io::pipe().unwrap();
    let output =
        runner().arg("run").arg(&artifact).args(["-p", "Hi", "--max-tokens", "1"]).stderr(unread).output();
    assert!(output.unwrap().status.success());
}

#[test]
fn names_cannot_forge_lines_of_the_log() {
    const NAME: &str = "a\nerror: b\x1b[2J";
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    fixtures::rewrite(&artifact, |manifest, _| manifest.model.name = NAME.into());
    let server = Server::start(&artifact, &[]);
    assert!(server.greeting.starts_with(r"serving a\nerror: b\u{1b}[2J "), "{}", server.greeting);

    let strict =
        json!({ "function": { "name": "a\rb\x1b", "strict": true, "parameters": { "contains": {} } } });
    refusal(&server, CHAT, &with(chat("Hi"), json!({ "tools": [strict] })).to_string(), "cannot be enforced");
    assert!(server.next_line().contains(r"`a\rb\u{1b}`"));

    assert_refused(runner().args(["inspect", NAME]), &["cannot open a\n  error: b\\u{1b}[2J"]);
    for command in [&["inspect"][..], &["bench", "--prefill-tokens", "1", "--depths", "0"]] {
        let (report, _) = succeed(runner().args(command).arg(&artifact));
        assert!(report.contains(r"a\nerror: b\u{1b}[2J"), "{report}");
    }
}

#[test]
fn a_cache_beyond_the_memory_is_refused_at_the_start() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let serve = |size: &str| {
        let mut command = runner();
        command.arg("serve").arg(&artifact).args(["--port", "0", "--cache-memory", size]);
        command
    };
    assert_refused(&mut serve("100T"), &["the cache would grow to", "lower --cache-memory"]);
    assert_refused(&mut limited("-d 300000", &serve("1G")), &["lower --cache-memory"]);
}
