//! A stand-in for the hub on loopback. The repository `fixtures/NAME` has the files of that fixture.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use tempfile::TempDir;

use crate::binaries::{NO_SELF_CALIBRATION, eitri};
use crate::fixtures;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with one answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    Busy,
    /// The connection stays open, and nothing comes.
    Silence,
    /// The connection closes after half of the body.
    Cut,
    /// The connection stays open after half of the body.
    Stall,
    /// The connection closes before the body.
    Empty,
}

#[derive(Default)]
pub struct State {
    /// The folder to serve in place of any fixture.
    pub folder: Option<PathBuf>,
    /// Whether it sends the whole file to a request for a range.
    pub ignores_ranges: bool,
    /// Whether it redirects, as the real hub does: weights to a CDN, and other files within itself.
    pub redirects: bool,
    /// These befall the next `HEAD` requests, and the next downloads of weights.
    pub head_mishaps: Vec<Mishap>,
    pub download_mishaps: Vec<Mishap>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
    /// The files that were asked for to their ends, each with the first byte asked for.
    pub downloads: Vec<(String, usize)>,
    held_open: Vec<TcpStream>,
}

pub struct Hub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    pub home: TempDir,
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::<Mutex<State>>::default();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                served.lock().unwrap().answer(stream.unwrap());
            }
        });
        Self { state, endpoint, home: TempDir::new().unwrap() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// An `eitri` that knows only this hub.
    pub fn eitri(&self) -> Command {
        let mut command = eitri();
        command
            .env_clear()
            .envs(NO_SELF_CALIBRATION)
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .envs(std::env::vars_os().filter(|(name, _)| name == "EITRI_CODE_CACHE"))
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HOME", self.home.path())
            .current_dir(&self.home);
        command
    }

    pub fn compile(&self, id: &str) -> Command {
        let mut command = self.eitri();
        command.args(["compile", id]);
        command
    }

    /// Where each download of weights was to start.
    pub fn weight_downloads(&self) -> Vec<usize> {
        self.state().downloads.iter().filter(|(file, _)| is_weights(file)).map(|&(_, start)| start).collect()
    }
}

fn is_weights(file: &str) -> bool {
    file.ends_with(".safetensors")
}

/// The first byte asked for, and the last unless it is left open.
fn range_of(head: &str) -> Option<(usize, Option<usize>)> {
    let range = head.lines().find_map(|line| line.strip_prefix("range: bytes="))?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().unwrap(), last.parse().ok()))
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<String> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
        let [_, owner, model, "resolve", _, file] = path.splitn(6, '/').collect::<Vec<_>>()[..] else {
            panic!("{path}")
        };
        let head = lines.join("\n").to_lowercase();
        let range = range_of(&head);
        self.requests.push(head);
        let stored = self.folder.clone().unwrap_or_else(|| fixtures::path(model)).join(file);
        if self.redirects && owner == "fixtures" {
            return redirect(stream, &path["/fixtures".len()..], &stored);
        }

        let is_download = method == "GET" && range.is_none_or(|(_, last)| last.is_none());
        if is_download {
            self.downloads.push((file.into(), range.map_or(0, |(first, _)| first)));
        }
        let mishaps = if method == "HEAD" { &mut self.head_mishaps } else { &mut self.download_mishaps };
        let is_exposed = method == "HEAD" || (is_download && is_weights(file));
        let mishap = (is_exposed && !mishaps.is_empty()).then(|| mishaps.remove(0));
        if mishap == Some(Mishap::Silence) {
            return self.held_open.push(stream);
        }

        let (status, body) = match (fs::read(&stored), range.filter(|_| !self.ignores_ranges)) {
            _ if mishap == Some(Mishap::Busy) => ("503 Service Unavailable".into(), vec![]),
            (Err(_), _) => ("404 Not Found".into(), vec![]),
            (Ok(all), None) => ("200 OK".into(), all),
            (Ok(all), Some((first, last))) => {
                let last = last.unwrap_or(all.len() - 1);
                let status =
                    format!("206 Partial Content\r\nContent-Range: bytes {first}-{last}/{}", all.len());
                (status, all[first..=last].to_vec())
            }
        };
        let headers =
            format!("ETag: \"{file}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", body.len());
        let sent = match mishap {
            _ if method == "HEAD" => 0,
            Some(Mishap::Empty) => 0,
            Some(Mishap::Cut | Mishap::Stall) => body.len() / 2,
            _ => body.len(),
        };
        // A client that wants only a header leaves early.
        _ = write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n");
        _ = stream.write_all(&body[..sent]);
        if mishap == Some(Mishap::Stall) {
            self.held_open.push(stream);
        }
    }
}

/// `localhost` stands for the CDN, since it is another host than `127.0.0.1` to a client.
fn redirect(mut stream: TcpStream, path: &str, stored: &Path) {
    let headers = match fs::metadata(stored) {
        Ok(weights) if is_weights(path) => format!(
            "Location: http://localhost:{}/cdn{path}\r\nX-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"linked\"\r\nX-Linked-Size: {}",
            stream.local_addr().unwrap().port(),
            weights.len()
        ),
        _ => format!("Location: /moved{path}"),
    };
    write!(stream, "HTTP/1.1 302 Found\r\n{headers}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        .unwrap();
}
