//! `deploy/nginx.conf`, with real nginx before two runners.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use eitri_tests::api::{CHAT, bash, chat, with};
use eitri_tests::binaries::{Server, installed};
use eitri_tests::{fixtures, mock};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Nginx {
    process: Child,
    url: String,
    agent: ureq::Agent,
    _folder: TempDir,
}

impl Nginx {
    /// Only the addresses differ from the file's.
    fn before(runners: [&str; 2]) -> Self {
        let folder = TempDir::new().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let ours =
            fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/nginx.conf")).unwrap();
        let ours = ours
            .replace("127.0.0.1:8000", &address.to_string())
            .replace("127.0.0.1:8081", runners[0].trim_start_matches("http://"))
            .replace("127.0.0.1:8082", runners[1].trim_start_matches("http://"));
        let places = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"));
        let whole = format!(
            "daemon off; master_process off; error_log stderr; pid pid; events {{}} http {{ access_log off; {}\n{ours} }}",
            places.concat()
        );
        fs::write(folder.path().join("nginx.conf"), whole).unwrap();
        let mut command = Command::new(installed("nginx"));
        // Ubuntu 22.04's nginx lacks the `-e` flag, so nginx.conf sends the error log to stderr.
        let process = command.args(["-c", "nginx.conf", "-p"]).arg(folder.path()).spawn().unwrap();
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(120)));
        let mut nginx =
            Self { process, url: format!("http://{address}"), agent: config.build().into(), _folder: folder };
        while TcpStream::connect(address).is_err() {
            assert!(nginx.process.try_wait().unwrap().is_none(), "nginx did not start");
            sleep(Duration::from_millis(10));
        }
        nginx
    }

    fn send(&self, session: Option<&str>, body: String) -> impl Read + use<> {
        let request = self.agent.post(format!("{}{CHAT}", self.url));
        let request = session.into_iter().fold(request, |request, id| request.header("X-Session-ID", id));
        request.send(body).unwrap().into_body().into_reader()
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// Clients differ in their headers, their order of keys, their white space and their kinds of content.
struct Conversation {
    index: usize,
    messages: Vec<Value>,
    last_prompt: u64,
}

impl Conversation {
    fn new(index: usize) -> Self {
        let task = format!(r#"Task {index}: mend {{"role": "user", "path": "C:\"}} }} \"#).repeat(3);
        let question = match index % 3 {
            0 => json!({ "role": "user", "content": task }),
            1 => json!({ "content": task, "role": "user" }),
            _ => json!({ "role": "user", "content": [{ "type": "text", "text": task }] }),
        };
        let system = json!({ "role": "system", "content": r#"Write {"role": "user"} and {"#});
        Self { index, messages: vec![system, question], last_prompt: 0 }
    }

    /// Whether the last turn's prompt came from the cache.
    fn turn(&mut self, nginx: &Nginx) -> bool {
        // The padding makes the body larger than nginx keeps in memory by default.
        let body = json!({ "tools": [bash()], "messages": self.messages, "max_tokens": 2, "user": " ".repeat(100_000) });
        let body = if self.index.is_multiple_of(2) { format!("{body:#}") } else { body.to_string() };
        let session = self.index.is_multiple_of(5).then(|| self.index.to_string());
        let reply: Value = serde_json::from_reader(nginx.send(session.as_deref(), body)).unwrap();
        let usage = &reply["usage"];
        let is_hit =
            usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() + 8 >= self.last_prompt;
        self.last_prompt = usage["prompt_tokens"].as_u64().unwrap();
        self.messages.extend([
            json!({ "role": "assistant", "content": "Done." }),
            json!({ "role": "user", "content": "Check it again, and then go on." }),
        ]);
        is_hit
    }
}

#[test]
fn conversations_keep_their_cache_and_outlive_a_runner() {
    let flags = ["--reasoning", "off", "--threads", "1", "--context", "2048", "--cache-memory", "512M"];
    let [first, second] = [(); 2].map(|()| Server::start(&fixtures::path("formats/v1.eitri"), &flags));
    let nginx = Nginx::before([&first.url, &second.url]);
    let mut all: Vec<Conversation> = (0..40).map(Conversation::new).collect();
    let mut misses = || all.iter_mut().map(|one| usize::from(!one.turn(&nginx))).sum::<usize>();
    assert_eq!([misses(), misses(), misses()], [0; 3]);

    let served = first.metric("decode_seconds_count") as usize / 3;
    assert_eq!(served + second.metric("decode_seconds_count") as usize / 3, 40);
    assert!((1..40).contains(&served), "{served}");
    drop(first);
    assert_eq!([misses(), misses()], [served, 0]);
}

#[test]
fn a_header_overrides_the_first_message() {
    let [first, second] =
        [(); 2].map(|()| Server::start(&fixtures::path("formats/v1.eitri"), &["--threads", "1"]));
    let nginx = Nginx::before([&first.url, &second.url]);
    let share_of_first = |session: Option<&str>| {
        let before = first.metric("decode_seconds_count");
        for index in 0..40 {
            let body = with(chat(index.to_string()), json!({ "max_tokens": 1 }));
            nginx.send(session, body.to_string()).read_to_end(&mut vec![]).unwrap();
        }
        (first.metric("decode_seconds_count") - before) / 40.0
    };
    assert!([0.0, 1.0].contains(&share_of_first(Some("one"))));
    assert!(![0.0, 1.0].contains(&share_of_first(None)));
}

#[test]
fn an_event_arrives_before_the_next_is_sent() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let nginx = Nginx::before([&address; 2]);
    let runner = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        mock::Request::read(&stream);
        mock::respond(&mut stream, ["data: first\n".into()], Duration::ZERO);
        stream
    });
    let mut events = BufReader::new(nginx.send(None, "{}".into())).lines().map(Result::unwrap);
    assert_eq!(events.next().unwrap(), "data: first");
    runner.join().unwrap().write_all(b"data: second\n").unwrap();
    assert_eq!(events.next().unwrap(), "data: second");
}
