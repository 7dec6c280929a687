//! `bench`: what it counts, sends and reports. No test here says how fast anything is.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use eitri_tests::binaries::{Server, assert_refused, compile_with, runner, simulated, succeed};
use eitri_tests::fixtures;
use eitri_tests::mock::{Request, respond};
use eitri_tests::models::odd_llama;
use serde_json::{Value, json};
use tempfile::TempDir;

fn tools() -> Value {
    let parameters = json!({ "type": "object", "properties": { "command": { "type": "string" } } });
    json!([{ "type": "function", "function": { "name": "bash", "parameters": parameters } }])
}

/// The messages of the first conversation's second turn.
fn history() -> [Value; 4] {
    let call = json!({ "id": "a", "type": "function", "function": { "name": "bash", "arguments": "{\"command\": \"ls\"}" } });
    [
        json!({ "role": "system", "content": "You are an agent." }),
        json!({ "role": "user", "content": "List the tests." }),
        json!({ "role": "assistant", "reasoning_content": "Look first.", "tool_calls": [call] }),
        json!({ "role": "tool", "tool_call_id": "a", "content": "test_a.py" }),
    ]
}

/// Three turns in two conversations, saved as a Windows editor would.
fn dataset(folder: &TempDir) -> PathBuf {
    let [system, user, mut assistant, tool] = history();
    assistant["conversation_id"] = "one".into();
    assistant["turn"] = 2.into();
    let records = [
        json!({ "conversation_id": "one", "role": "user", "content": user["content"], "system": system["content"], "tools": tools() }),
        assistant.clone(),
        json!({ "conversation_id": 2, "role": "user", "content": "Hello." }),
        json!({ "conversation_id": "one", "role": "tool", "tool_results": [{ "tool_call_id": "a", "content": tool["content"] }] }),
        assistant,
    ];
    let path = folder.path().join("turns.jsonl");
    fs::write(&path, format!("\u{feff}{}\r\n", records.map(|record| record.to_string()).join("\r\n\r\n")))
        .unwrap();
    path
}

fn replay(dataset: &Path) -> Command {
    let mut command = runner();
    command.args(["bench", "--max-tokens", "24", "--replay"]).arg(dataset);
    command
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|item| &item[key]).collect()
}

#[test]
fn steps_are_timed_at_each_depth_and_a_profile_has_every_launch() {
    let folder = TempDir::new().unwrap();
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), "").0;
    let plot = folder.path().join("plot.svg");
    let mut bench = runner();
    bench.arg("bench").arg(&artifact).args([
        "--depths",
        "300,0",
        "--prefill-tokens",
        "20",
        "--profile",
        "--clients",
        "3",
        "--json",
    ]);
    let report: Value = succeed(bench.arg("--plot").arg(&plot)).0.parse().unwrap();
    assert_eq!(each(&report["depths"], "depth"), [0, 300]);
    assert_eq!(each(&report["rows"], "rows"), [1, 2, 4, 8, 16, 32, 64]);
    assert_eq!(each(&report["profiles"], "rows"), [1, 8, 20, 3, 1, 8, 20, 3]);
    assert!(number(&report["bandwidth_gb_per_s"]).is_normal());
    assert!(report["clients"] == 3 && number(&report["depths"][1]["clients_tokens_per_s"]).is_normal());

    // A token of context adds 512 bytes of keys and values.
    let [shallow, deep] = [0, 1].map(|index| {
        let at = &report["depths"][index];
        1e9 * number(&at["decode_gb_per_s"]) / number(&at["decode_tokens_per_s"])
    });
    assert!((deep - shallow - 300.0 * 512.0).abs() < 1.0, "{shallow} and {deep}");
    let plans: Value = succeed(runner().arg("inspect").arg(&artifact).arg("--json")).0.parse().unwrap();
    let launches: f64 = each(&report["profiles"][0]["kernels"], "launches").into_iter().map(number).sum();
    assert_eq!(launches as usize, plans["entries"][0]["plans"][0]["launches"].as_array().unwrap().len());
    assert!(fs::read_to_string(plot).unwrap().contains("Verifying a draft"));

    assert!(number(&report["integer_peak_gmac_per_s"]).is_normal());
    for kernel in report["profiles"][2]["kernels"].as_array().unwrap() {
        assert_eq!(kernel["share_of_peak"].as_f64().is_some_and(f64::is_normal), kernel["name"] == "matmul");
    }
}

#[test]
fn steps_are_timed_on_a_gpu() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), odd_llama().to_string()).unwrap();
    let artifact = compile_with(folder.path(), "--target sm80 --random-weights 1").0;
    let mut bench = runner();
    bench.arg("bench").arg(&artifact).args([
        "--depths",
        "0",
        "--prefill-tokens",
        "3",
        "--profile",
        "--clients",
        "2",
    ]);
    let (table, _) = succeed(&mut simulated("sm_87", &[], &bench));
    assert!(
        ["Simulated", "of bandwidth", "of one row", "2 clients", "rope-append"]
            .iter()
            .all(|words| table.contains(words)),
        "{table}"
    );
}

#[test]
fn a_replay_counts_what_the_server_reports() {
    let folder = TempDir::new().unwrap();
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), "").0;
    let dataset = dataset(&folder);
    let flags = ["--reasoning", "off", "--draft-steps", "3", "--draft", "mtp"];
    let server = Server::start(&artifact, &flags);
    let usages = [2, 4].map(|len| {
        let request =
            json!({ "messages": history()[..len], "tools": tools(), "max_tokens": 24, "temperature": 0 });
        server.post("/v1/chat/completions", &request)["usage"].take()
    });
    let total =
        |pointer: &str| usages.iter().map(|usage| number(usage.pointer(pointer).unwrap())).sum::<f64>();
    let decoded = total("/completion_tokens") - 2.0;
    let accepted = total("/completion_tokens_details/accepted_prediction_tokens");
    assert!(accepted > 0.0);

    let fresh = Server::start(&artifact, &flags);
    for command in [replay(&dataset).arg(&artifact).args(flags), replay(&dataset).args(["--url", &fresh.url])]
    {
        let report: Value = succeed(command.args(["--conversations", "1", "--json"])).0.parse().unwrap();
        assert_eq!((&report["turns"], &report["failed_turns"]), (&json!(2), &json!(0)));
        assert_eq!(
            report["cache_hit_rate"],
            total("/prompt_tokens_details/cached_tokens") / total("/prompt_tokens")
        );
        assert_eq!(report["tokens_per_step"], decoded / (decoded - accepted));
    }

    let plot = folder.path().join("plot.svg");
    let (table, progress) = succeed(
        replay(&dataset).args(["--turns", "1", "--url", &format!("{}/v1/", fresh.url), "--plot"]).arg(&plot),
    );
    assert!(
        table.contains("2 of 2") && table.contains("mean TPOT") && progress.contains("2/2 2, turn 1"),
        "{table}{progress}"
    );
    assert!(fs::read_to_string(plot).unwrap().contains("first token"));
    assert_refused(
        replay(&dataset).arg(&artifact).args(["--context", "64"]),
        &["2 of 3 turns failed", "--context"],
    );
}

#[test]
fn a_replay_writes_the_heads_ranks() {
    let folder = TempDir::new().unwrap();
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), "").0;
    let ranks = folder.path().join("ranks.jsonl");
    let survey = |artifact: &Path, ranks: &Path| {
        let mut command = replay(&dataset(&folder));
        command.arg(artifact).args(["--reasoning", "off", "--json", "--head-ranks"]).arg(ranks);
        command
    };
    let report: Value = succeed(&mut survey(&artifact, &ranks)).0.parse().unwrap();
    let lines: Vec<Value> =
        fs::read_to_string(&ranks).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert!(report["turns"] == 3 && report["depths"].as_array().unwrap().len() > 8);
    for at in report["depths"].as_array().unwrap() {
        let guesses: Vec<&Value> = lines.iter().filter(|line| line["depth"] == at["depth"]).collect();
        let hits = guesses.iter().filter(|line| line["rank"] == 0).count();
        assert_eq!(at["guesses"], guesses.len());
        assert!((number(&at["best"]) - hits as f64 / guesses.len() as f64).abs() < 1e-9);
    }
    assert!(lines.iter().all(|line| (line["rank"] == 0) == (line["probability"] == line["confidence"])));

    assert_refused(&mut survey(&artifact, &folder.path().join("turns.jsonl")), &["turns.jsonl"]);
    assert_refused(&mut survey(&fixtures::dense_with_a_tokenizer(), &ranks), &["MTP layer"]);
    assert_eq!(fs::read_to_string(&ranks).unwrap().lines().count(), lines.len());
}

#[test]
fn several_clients_replay_the_same_turns_as_one() {
    let folder = TempDir::new().unwrap();
    let artifact = compile_with(&fixtures::path("tiny-hybrid"), "").0;
    let [one, three] = ["1", "3"].map(|clients| {
        let mut command = replay(&dataset(&folder));
        let report: Value =
            succeed(command.arg(&artifact).args(["--json", "--clients", clients])).0.parse().unwrap();
        assert_eq!(report["clients"].to_string(), clients);
        ["conversation", "turn", "prompt_tokens", "output_tokens"]
            .map(|key| json!(each(&report["per_turn"], key)))
    });
    assert_eq!((&three, &three[1]), (&one, &json!([1, 2, 1])));
}

#[test]
fn another_server_gets_mlperfs_requests_and_need_not_report_usage() {
    const PAUSE: Duration = Duration::from_millis(60);
    let folder = TempDir::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = listener.local_addr().unwrap().to_string();
    let (sender, requests) = mpsc::channel();
    let event = |choice: Value| format!("data: {}\r\n\r\n", json!({ "choices": [choice] }));
    let says = move |text: &str| event(json!({ "delta": { "content": text } }));
    thread::spawn(move || {
        // The second reply breaks off.
        for (index, stream) in listener.incoming().take(3).enumerate() {
            let mut stream = stream.unwrap();
            sender.send(Request::read(&stream)).unwrap();
            let end = if index == 1 { String::new() } else { event(json!({ "finish_reason": "stop" })) };
            respond(&mut stream, [says(""), says("a"), says("b") + &says("c") + &end], PAUSE);
        }
    });
    let output = replay(&dataset(&folder))
        .args(["--url", &url, "--model", "m", "--api-key", "k", "--json"])
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["failed_turns"]), (Some(1), &json!(1)));
    assert!(report["cache_hit_rate"].is_null() && report["tokens_per_step"].is_null());
    assert_eq!(each(&report["per_turn"], "output_tokens"), [3, 3]);
    let [latency, ttft, tpot, rate] =
        ["mean_latency_ms", "mean_ttft_ms", "mean_tpot_ms", "tokens_per_s"].map(|key| number(&report[key]));
    assert!(ttft >= PAUSE.as_millis() as f64, "an empty delta is no token: {report}");
    assert!((latency - ttft - 2.0 * tpot).abs() < 1e-6 && (rate * latency - 3e3).abs() < 1e-6, "{report}");

    let Request { head, body } = requests.iter().nth(1).unwrap();
    assert!(
        ["post /v1/chat/completions ", "x-session-id: one", "authorization: bearer k"]
            .iter()
            .all(|line| head.contains(line)),
        "{head}"
    );
    assert_eq!((&body["messages"], &body["tools"]), (&json!(history()), &tools()));
    assert_eq!((&body["model"], &body["max_completion_tokens"]), (&json!("m"), &json!(24)));
}

#[test]
fn bad_input_is_refused_before_anything_is_timed() {
    let folder = TempDir::new().unwrap();
    let artifact = fixtures::path("formats/v1.eitri");
    let bad = folder.path().join("bad.jsonl");
    for (text, phrase) in [
        ("\n", "has no turns"),
        ("\n{", "line 2"),
        ("{\"role\": \"user\"}", "conversation_id"),
        ("{\"conversation_id\": 1, \"role\": \"cat\"}", "`cat`"),
    ] {
        fs::write(&bad, text).unwrap();
        assert_refused(replay(&bad).arg(&artifact), &["bad.jsonl", phrase]);
    }
    for (flags, phrase) in [
        ("--depths 262000", "lower --depths"),
        ("--plot turns.jsonl", ".svg"),
        ("--plot none/a.svg", "folder"),
        ("--turns 1", "--replay"),
        ("--clients 2", "compile it again"),
        ("--clients 65", "from 1 to 64"),
    ] {
        assert_refused(
            runner().current_dir(&folder).arg("bench").arg(&artifact).args(flags.split(' ')),
            &[phrase],
        );
    }
    let server = Server::start(&artifact, &["--api-key", "k"]);
    assert_refused(runner().args(["bench", "--url", &server.url]), &["--replay"]);
    assert_refused(
        replay(&dataset(&folder)).args(["--url", &server.url, "--threads", "1"]),
        &["cannot be used with"],
    );
    assert_refused(replay(&dataset(&folder)).args(["--url", &server.url]), &["401", "--api-key"]);
}
