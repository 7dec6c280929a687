//! The cache on disk: what outlives a kill or an eviction, and that no state of the folder changes a token.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use eitri_chat::Prompt;
use eitri_tests::api::{self, CHAT, COMPLETIONS, with};
use eitri_tests::binaries::{Server, assert_refused, runner};
use eitri_tests::crowds::{self, Crowd, Visit};
use eitri_tests::engines::{COLD, MLPERF_TREE, Served, greedy};
use eitri_tests::fixtures::{self, Case, DEFAULT, W4A4};
use eitri_tests::random::seeded;
use rand::RngExt;
use serde_json::{Value, json};
use tempfile::{TempDir, TempPath};

const HEADER_BYTES: usize = 368;

fn hybrid() -> TempPath {
    fixtures::tiny_hybrid(fixtures::options(W4A4))
}

fn serve(artifact: &Path, folder: &Path) -> Server {
    Server::start(artifact, &["--reasoning", "off", "--cache-dir", folder.to_str().unwrap()])
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|item| item.unwrap().path()).collect();
    paths.sort();
    paths
}

/// A file may be renamed or deleted while this counts.
fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().filter_map(|path| fs::metadata(path).ok()).map(|metadata| metadata.len()).sum()
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// A request for a completion whose reply has each token's log-probability.
fn completion(prompt: &[u32]) -> Value {
    with(api::greedy(prompt, 12), json!({ "logprobs": 0 }))
}

/// Stops the server as its operator would, and returns the warnings of its whole life.
fn stop(mut server: Server) -> Vec<String> {
    server.terminate();
    assert!(server.process.wait().unwrap().success());
    let later = server.log.lock().unwrap().iter().filter(|line| line.starts_with("warning")).collect();
    [server.warnings.clone(), later].concat()
}

/// Saves one prompt, and returns its reply.
fn fill(artifact: &Path, folder: &Path, prompt: &[u32]) -> Value {
    let server = serve(artifact, folder);
    let reply = server.post(COMPLETIONS, &completion(prompt));
    assert_eq!(stop(server), [""; 0]);
    reply["choices"].clone()
}

#[test]
fn a_conversation_outlives_a_kill() {
    for artifact in [hybrid(), fixtures::dense_with_a_tokenizer()] {
        let parent = TempDir::new().unwrap();
        let folder = parent.path().join("new/cache");
        let cold = Server::start(&artifact, &["--reasoning", "off", "--no-prefix-cache"]);
        let mut messages =
            vec![json!({ "role": "system", "content": "Answer with one shell command. ".repeat(20) })];
        let mut old_tokens = 0;
        for question in ["List the tests.", "Now run them.", "Show the log."] {
            messages.push(json!({ "role": "user", "content": question }));
            let request = json!({ "messages": messages, "temperature": 0.8, "seed": 1, "max_tokens": 9, "logprobs": true });
            let server = serve(&artifact, &folder);
            let bytes_before = server.metric("disk_bytes");
            let reply = server.post(CHAT, &request);
            assert_eq!(reply["choices"], cold.post(CHAT, &request)["choices"]);
            assert!(cached(&reply) + 8 >= old_tokens, "{} of {old_tokens}", cached(&reply));
            assert_eq!(server.metric("disk_tokens_total"), cached(&reply) as f64);
            assert_eq!(server.metric("disk_hits_total"), f64::from(old_tokens > 0));
            old_tokens = reply["usage"]["prompt_tokens"].as_u64().unwrap();
            messages.push(reply["choices"][0]["message"].clone());

            // Dropping the server kills it.
            server.await_metric("disk_unsaved_entries", 0.0);
            assert!(server.metric("disk_bytes") > bytes_before && server.warnings.is_empty());
        }
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert!(mode(&folder) == 0o700 && files(&folder).iter().all(|file| mode(file) == 0o600));
    }
}

#[test]
fn a_kill_during_writes_leaves_no_damaged_entry() {
    let artifact = hybrid();
    let folder = TempDir::new().unwrap();
    let text = Case::named("long_agent").ids;
    let cold = Server::start(&artifact, &["--no-prefix-cache"]);
    let mut random = seeded("kills");
    let mut interrupted = 0;
    for round in 0..12 {
        let request = completion(&text[round..][..1000]);
        let mut server = serve(&artifact, folder.path());
        let before = files(folder.path()).len();
        // It is killed once some of the prompt's 17 files are there.
        let goal = before + random.random_range(1..8);
        let (agent, url) = (server.agent.clone(), format!("{}{COMPLETIONS}", server.url));
        thread::scope(|scope| {
            scope.spawn(|| agent.post(url).send(request.to_string()));
            while files(folder.path()).len() < goal {
                assert!(server.process.try_wait().unwrap().is_none(), "the server has stopped");
                thread::sleep(Duration::from_micros(50));
            }
            server.process.kill().unwrap();
        });
        drop(server);
        interrupted += usize::from(files(folder.path()).len() < before + 17);

        let server = serve(&artifact, folder.path());
        assert_eq!(
            server.post(COMPLETIONS, &request)["choices"],
            cold.post(COMPLETIONS, &request)["choices"]
        );
        assert_eq!(stop(server), [""; 0]);
        assert_eq!(files(folder.path()).len(), before + 17);
    }
    assert!(interrupted > 0, "every kill came after the last write");
}

#[test]
fn damage_to_any_kind_of_file_costs_only_the_reuse_and_one_line() {
    let prompt = &Case::named("long_agent").ids[..150];
    let mut random = seeded("flips");
    for artifact in [hybrid(), fixtures::dense_with_a_tokenizer()] {
        let folder = TempDir::new().unwrap();
        let expected = fill(&artifact, folder.path(), prompt);
        let reply: Vec<u32> = serde_json::from_value(expected[0]["token_ids"].clone()).unwrap();
        // Between them, these two read both pages and each tail.
        let requests = [completion(&[prompt, &reply].concat()), completion(prompt)];
        let cold = Server::start(&artifact, &["--no-prefix-cache"]);
        let expected = requests.each_ref().map(|request| cold.post(COMPLETIONS, request)["choices"].clone());
        let sound: Vec<(PathBuf, Vec<u8>)> =
            files(folder.path()).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect();
        assert!(sound.len() >= 3);

        for (victim, bytes) in &sound {
            let mut flipped = |range: std::ops::Range<usize>| {
                let mut bytes = bytes.clone();
                bytes[random.random_range(range)] ^= 1 << random.random_range(0..8);
                bytes
            };
            let another = sound.iter().find(|(path, _)| path != victim).unwrap().1.clone();
            let damages = [
                flipped(12..HEADER_BYTES),
                flipped(HEADER_BYTES..bytes.len()),
                flipped(0..12),
                bytes[..bytes.len() / 2].into(),
                vec![],
                another,
            ];
            for (kind, damaged) in damages.into_iter().enumerate() {
                let copy = TempDir::new().unwrap();
                for (path, bytes) in &sound {
                    fs::write(
                        copy.path().join(path.file_name().unwrap()),
                        if path == victim { &damaged } else { bytes },
                    )
                    .unwrap();
                }
                let server = serve(&artifact, copy.path());
                for (request, expected) in requests.iter().zip(&expected) {
                    assert_eq!(&server.post(COMPLETIONS, request)["choices"], expected, "damage {kind}");
                }
                let warnings = stop(server);
                assert_eq!(warnings.len(), 1, "damage {kind} to {victim:?}: {warnings:?}");
            }
        }
    }
}

#[test]
fn damaged_files_are_written_again() {
    let artifact = hybrid();
    let prompt = &Case::named("long_agent").ids[..300];
    let folder = TempDir::new().unwrap();
    let expected = fill(&artifact, folder.path(), prompt);
    for path in files(folder.path()) {
        let mut bytes = fs::read(&path).unwrap();
        bytes[HEADER_BYTES + 5] ^= 4;
        fs::write(path, bytes).unwrap();
    }
    for (reused, warnings) in [(0, 1), (299, 0)] {
        let server = serve(&artifact, folder.path());
        let reply = server.post(COMPLETIONS, &completion(prompt));
        assert_eq!((&reply["choices"], cached(&reply), stop(server).len()), (&expected, reused, warnings));
    }
}

#[test]
fn another_models_folder_costs_one_line_and_keeps_its_files() {
    let prompt = &Case::named("long_agent").ids[..150];
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("notes.kv"), "mine").unwrap();
    let own = hybrid();
    fill(&own, folder.path(), prompt);

    let other = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    let without_mtp =
        Server::start(&own, &["--draft", "off", "--cache-dir", folder.path().to_str().unwrap()]);
    for server in [without_mtp, serve(&other, folder.path())] {
        assert_eq!(cached(&server.post(COMPLETIONS, &completion(prompt))), 0);
        let warnings = stop(server);
        assert!(warnings.len() == 1 && warnings[0].contains("another artifact"), "{warnings:?}");
    }
    assert_eq!(cached(&serve(&own, folder.path()).post(COMPLETIONS, &completion(prompt))), 149);
    assert_eq!(fs::read(folder.path().join("notes.kv")).unwrap(), b"mine");
}

/// A limit on the size of files makes writes fail half way, as a full disk does.
#[test]
fn a_full_disk_costs_one_line() {
    let artifact = hybrid();
    let folder = TempDir::new().unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 16; exec \"$0\" \"$@\""]).arg(runner().get_program());
    let server = Server::start_with(limited, &artifact, &["--cache-dir", folder.path().to_str().unwrap()]);
    let request = completion(&Case::named("long_agent").ids[..300]);
    let [first, second] = [(); 2].map(|()| server.post(COMPLETIONS, &request));
    assert_eq!((&second["choices"], cached(&second)), (&first["choices"], 299));
    server.await_metric("disk_unsaved_entries", 0.0);
    assert!(server.metric("disk_faults_total") >= 6.0 && server.metric("disk_bytes") == 0.0);
    let warnings = stop(server);
    assert!(warnings.len() == 1 && warnings[0].contains("cannot write the cache"), "{warnings:?}");
    assert_eq!(files(folder.path()).len(), 0);
}

/// Memory holds one context, so each conversation evicts the other, before the engine is ever idle.
#[test]
fn a_conversation_outlives_an_eviction_and_old_turns_go_first_when_the_folder_is_full() {
    let folder = TempDir::new().unwrap();
    let flags = format!(
        "--context 640 --cache-memory 1000K --cache-dir {} --cache-disk 3.5M",
        folder.path().display()
    );
    let mut served = Served::load(&hybrid(), &flags);
    let text = Case::named("long_agent").ids;
    let turn = |start: usize, len: usize| Visit::at(0, greedy(Prompt::raw(text[start..][..len].into()), 1));
    let visits: Vec<Visit> =
        (0..12).flat_map(|round| [0, 1].map(|start| turn(start, 400 + 15 * round))).collect();
    let (seen, _) = crowds::run(&mut served, &visits);
    for (earlier, later) in seen.iter().zip(&seen[2..]) {
        assert!(later.outcome.disk_tokens + 1 >= earlier.outcome.prompt_tokens, "{:?}", later.outcome);
    }
    assert!((2 << 20..=7 << 19).contains(&bytes_in(folder.path())));
}

#[test]
fn a_crowd_gets_the_same_tokens_through_the_disk_and_after_a_restart() {
    let tight = format!("{MLPERF_TREE} --parallel 8");
    for (artifact, flags) in
        [(hybrid(), &tight[..]), (fixtures::dense_with_a_tokenizer(), "--cache-memory 500K")]
    {
        let load = |flags: &str| Served::load(&artifact, &format!("{flags} --context 640 --threads 1"));
        let crowd = Crowd::new(&mut load(COLD), 4, 50);
        for (size, most_bytes) in [("1G", 1 << 30), ("2M", 2 << 20), ("600K", 600 << 10)] {
            let folder = TempDir::new().unwrap();
            let flags = format!("{flags} --cache-dir {} --cache-disk {size}", folder.path().display());
            let [first, second] = [(); 2].map(|()| crowd.check(&mut load(&flags), &flags));
            assert!(bytes_in(folder.path()) <= most_bytes);
            assert!(
                size != "1G" || (first.from_disk > 0 && second.cached > first.cached),
                "{first:?} {second:?}"
            );
        }
    }
}

/// Wrong rows of the MTP layer would change no answer, only what it guesses.
#[test]
fn the_head_guesses_the_same_from_the_disk_as_from_the_start() {
    let folder = TempDir::new().unwrap();
    let flags = format!("{MLPERF_TREE} --cache-dir {}", folder.path().display());
    let visit = [Visit::at(0, greedy(Prompt::raw(Case::named("unicode_tools").ids), 60))];
    let [fresh, restored] =
        [(); 2].map(|()| crowds::run(&mut Served::load(&hybrid(), &flags), &visit).0[0].outcome);
    assert!(restored.disk_tokens + 1 == restored.prompt_tokens && fresh.accepted_tokens > 10);
    assert_eq!(
        (restored.accepted_tokens, restored.drafted_tokens),
        (fresh.accepted_tokens, fresh.drafted_tokens)
    );
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let artifact = hybrid();
    let folder = TempDir::new().unwrap();
    let refused = |flags: String, phrases: &[&str]| {
        assert_refused(runner().arg("serve").arg(&artifact).args(flags.split(' ')), phrases)
    };
    let usable = folder.path().display();
    refused("--cache-disk 1G".into(), &["--cache-dir"]);
    refused(format!("--cache-dir {usable} --no-prefix-cache"), &["cannot be used with"]);
    refused(format!("--cache-dir {usable} --cache-disk 1K"), &["one entry of this model takes", "raise it"]);
    refused(format!("--cache-dir {}", artifact.display()), &["choose another --cache-dir"]);
}
