//! Compiling by hub id, against a stand-in hub on loopback that serves the fixtures.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use eitri_ir::artifact::Artifact;
use eitri_tests::binaries::{assert_refused, eitri, succeed};
use eitri_tests::fixtures;
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct Hub {
    downloads: Vec<String>,
    is_down: bool,
    /// Whether it breaks off in the middle of the weights.
    breaks_off: bool,
    /// The head of each request, in lower case.
    requests: Vec<String>,
}

fn answer(mut stream: &TcpStream, hub: &mut Hub) {
    let head: Vec<String> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    let [_, _, model, "resolve", _, file] = path.split('/').collect::<Vec<_>>()[..] else { panic!("{path}") };
    hub.requests.push(head.join("\n").to_lowercase());
    let range = head.iter().find_map(|line| {
        line.to_lowercase().strip_prefix("range: bytes=")?.split('-').next()?.parse::<usize>().ok()
    });
    let (status, body) = match fs::read(fixtures::path(model).join(file)) {
        _ if hub.is_down => ("400 Bad Request", vec![]),
        Ok(body) => range
            .map_or_else(|| ("200 OK", body.clone()), |start| ("206 Partial Content", body[start..].into())),
        Err(_) if model == "unsupported" => ("200 OK", br#"{"model_type": "mamba"}"#.into()),
        Err(_) => ("404 Not Found", vec![]),
    };
    let headers = format!(
        "ETag: \"{file}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n").unwrap();
    if method == "GET" {
        hub.downloads.push(file.into());
        let is_cut = hub.breaks_off && file.ends_with(".safetensors");
        stream.write_all(&body[..if is_cut { body.len() / 2 } else { body.len() }]).unwrap();
    }
}

fn start() -> (Arc<Mutex<Hub>>, TempDir, impl Fn(&TempDir, &str) -> Command) {
    let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Hub>>::default());
    let (endpoint, served) = (format!("http://{}", listener.local_addr().unwrap()), hub.clone());
    thread::spawn(move || {
        listener.incoming().for_each(|stream| answer(&stream.unwrap(), &mut served.lock().unwrap()))
    });
    let compile = move |home: &TempDir, id: &str| {
        let mut command = eitri();
        command
            .env_clear()
            .env("HF_ENDPOINT", &endpoint)
            .env("HOME", home.path())
            .current_dir(home)
            .args(["compile", id]);
        command
    };
    (hub, TempDir::new().unwrap(), compile)
}

#[test]
fn a_model_is_downloaded_once_and_then_compiles_without_the_hub() {
    let (hub, home, compile) = start();
    succeed(&mut compile(&home, "fixtures/tiny-hybrid"));
    let model = Artifact::open(&home.path().join("tiny-hybrid.eitri")).unwrap().manifest.model;
    assert_eq!((&model.name[..], model.revision.as_deref()), ("fixtures/tiny-hybrid", Some(COMMIT)));
    assert_eq!(hub.lock().unwrap().downloads.len(), 6);

    succeed(&mut compile(&home, "fixtures/tiny-hybrid"));
    hub.lock().unwrap().is_down = true;
    succeed(&mut compile(&home, "fixtures/tiny-hybrid"));
    assert_eq!(hub.lock().unwrap().downloads.len(), 6);
}

#[test]
fn a_model_that_cannot_be_used_is_refused_before_its_weights_are_fetched() {
    let (hub, home, compile) = start();
    assert_refused(&mut compile(&home, "fixtures/misspelt"), &["fixtures/misspelt", "check the id"]);
    assert_refused(&mut compile(&home, "fixtures/unsupported"), &["`mamba`"]);
    assert_eq!(hub.lock().unwrap().downloads, ["config.json"]);
}

#[test]
fn a_broken_download_resumes_and_the_hubs_settings_are_heeded() {
    let (hub, home, compile) = start();
    let compile = || {
        let mut command = compile(&home, "fixtures/tiny-hybrid-mixed");
        command
            .args(["--revision", "v2"])
            .env("HF_TOKEN", "sesame")
            .env("HF_HOME", home.path().join("elsewhere"));
        command
    };
    assert_refused(compile().env("HF_HUB_OFFLINE", "1"), &["not cached", "HF_HUB_OFFLINE"]);
    assert!(hub.lock().unwrap().requests.is_empty());
    hub.lock().unwrap().breaks_off = true;
    assert_refused(&mut compile(), &["model.safetensors", "try again"]);
    hub.lock().unwrap().breaks_off = false;
    succeed(&mut compile());

    let requests = std::mem::take(&mut hub.lock().unwrap().requests);
    assert!(
        requests[0].contains("/resolve/v2/") && requests.iter().all(|head| head.contains("bearer sesame"))
    );
    let fetches: Vec<bool> = requests
        .iter()
        .filter(|head| head.starts_with("get") && head.contains(".safetensors "))
        .map(|head| head.contains("range: bytes="))
        .collect();
    assert_eq!(fetches, [false, true]);
    let cached = home.path().join(format!(
        "elsewhere/hub/models--fixtures--tiny-hybrid-mixed/snapshots/{COMMIT}/model.safetensors"
    ));
    assert!(
        fs::read(cached).unwrap() == fs::read(fixtures::path("tiny-hybrid-mixed/model.safetensors")).unwrap()
    );
    succeed(compile().env("HF_HUB_OFFLINE", "1"));
    assert!(hub.lock().unwrap().requests.is_empty());
}
