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
    /// Whether it sends the whole file to a request for a range.
    ignores_ranges: bool,
    /// Whether it redirects, as the real hub does: weights to a CDN, and other files within itself.
    redirects: bool,
    /// The head of each request, in lower case.
    requests: Vec<String>,
}

fn answer(mut stream: &TcpStream, hub: &mut Hub) {
    let head: Vec<String> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    let [_, owner, model, "resolve", revision, file] = path.splitn(6, '/').collect::<Vec<_>>()[..] else {
        panic!("{path}")
    };
    hub.requests.push(head.join("\n").to_lowercase());
    if hub.redirects && owner == "fixtures" {
        return redirect(stream, model, revision, file);
    }
    let range = head.iter().find_map(|line| {
        line.to_lowercase().strip_prefix("range: bytes=")?.split('-').next()?.parse::<usize>().ok()
    });
    let range = range.filter(|_| !hub.ignores_ranges);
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

/// `localhost` stands for the CDN, since it is another host than `127.0.0.1` to a client.
fn redirect(mut stream: &TcpStream, model: &str, revision: &str, file: &str) {
    let path = format!("{model}/resolve/{revision}/{file}");
    let headers = match fs::metadata(fixtures::path(model).join(file)) {
        Ok(weights) if file.ends_with(".safetensors") => format!(
            "Location: http://localhost:{}/cdn/{path}\r\nX-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"linked\"\r\nX-Linked-Size: {}",
            stream.local_addr().unwrap().port(),
            weights.len()
        ),
        _ => format!("Location: /moved/{path}"),
    };
    write!(stream, "HTTP/1.1 302 Found\r\n{headers}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        .unwrap();
}

fn start() -> (Arc<Mutex<Hub>>, TempDir, impl Fn(&TempDir, &str) -> Command) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let hub = Arc::<Mutex<Hub>>::default();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let served = hub.clone();
    thread::spawn(move || {
        for stream in listener.incoming() {
            answer(&stream.unwrap(), &mut served.lock().unwrap());
        }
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

    succeed(compile(&home, "fixtures/tiny-hybrid").arg("--dry-run"));
    hub.lock().unwrap().is_down = true;
    let (_, log) = succeed(compile(&home, "fixtures/tiny-hybrid").arg("--dry-run"));
    assert!(log.contains("warning: using the cached copy of fixtures/tiny-hybrid"), "{log}");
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
            .args(["--revision", "v2", "--dry-run"])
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

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let (hub, home, compile) = start();
    let hub_home = home.path().join(".cache/huggingface");
    fs::create_dir_all(&hub_home).unwrap();
    fs::write(hub_home.join("token"), "sesame\r\n").unwrap();
    *hub.lock().unwrap() = Hub { redirects: true, ignores_ranges: true, breaks_off: true, ..Hub::default() };
    assert_refused(&mut compile(&home, "fixtures/tiny-hybrid"), &["model.safetensors", "try again"]);
    hub.lock().unwrap().breaks_off = false;
    let (_, log) = succeed(compile(&home, "fixtures/tiny-hybrid").arg("--dry-run"));
    assert!(log.contains("cannot be resumed"), "{log}");

    let blob = fs::read(hub_home.join("hub/models--fixtures--tiny-hybrid/blobs/linked")).unwrap();
    assert!(blob == fs::read(fixtures::path("tiny-hybrid/model.safetensors")).unwrap());
    let requests = &hub.lock().unwrap().requests;
    assert!(requests.iter().any(|head| head.starts_with("get /cdn/")));
    for head in requests {
        assert_eq!(head.contains("bearer sesame"), !head.contains(" /cdn/"), "{head}");
    }
}

#[test]
fn a_revision_cannot_name_a_path_outside_the_cache() {
    let (hub, home, compile) = start();
    let mut command = compile(&home, "fixtures/tiny-hybrid");
    assert_refused(command.args(["--revision", "../../x"]), &["is not a branch, tag or commit"]);
    assert!(hub.lock().unwrap().requests.is_empty());
}
