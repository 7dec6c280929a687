//! The two requests that a download needs: `HEAD` and `GET` of `/OWNER/NAME/resolve/REVISION/FILE`.

use std::fs::File;
use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, header};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::settings::Settings;
use super::store::is_commit;
use crate::progress;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may stay silent for minutes while it fetches a large file for itself.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
/// The pauses before each further try, when the hub says that it is busy.
const RETRY_PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(3), Duration::from_secs(9)];
const MAX_REDIRECTS: usize = 5;
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');
const TRY_AGAIN: &str = "check the network and the disk, and try again";

pub struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
}

pub struct Metadata {
    pub commit: String,
    /// The name of the file's blob in the cache.
    pub etag: String,
    pub bytes: u64,
}

impl Client {
    pub fn new(settings: &Settings, id: &str) -> Self {
        let config = Agent::config_builder()
            .tls_config(eitri_runtime::tls::config())
            .user_agent(concat!("eitri/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from a CDN, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        Self {
            agent: config.build().into(),
            endpoint: settings.endpoint.clone(),
            id: id.into(),
            token: settings.token.clone(),
        }
    }

    /// It gives `None` if the repository has no such file.
    pub fn metadata(&self, revision: &str, file: &str) -> Result<Option<Metadata>> {
        let response = self.head(self.url(revision, file))?;
        let header = |name: &str| header_text(&response, name);
        let is_missing = matches!(header("x-error-code"), None | Some("EntryNotFound"));
        if response.status() == StatusCode::NOT_FOUND && is_missing {
            return Ok(None);
        }
        check_status(&response)?;

        // A redirect to the CDN describes the file in its `x-linked` headers.
        let own_length = header("content-length").filter(|_| response.status().is_success());
        let bytes = header("x-linked-size").or(own_length).and_then(|length| length.parse().ok());
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        match (header("x-repo-commit"), etag, bytes) {
            (Some(commit), Some(etag), Some(bytes)) if is_commit(commit) && is_file_name(etag) => {
                Ok(Some(Metadata { commit: commit.into(), etag: etag.into(), bytes }))
            }
            _ => bail!("{} does not answer as the hub does; check HF_ENDPOINT and any proxy", self.endpoint),
        }
    }

    /// Appends to `out` what it still lacks of a file of `bytes` bytes.
    pub fn download(&self, commit: &str, file: &str, bytes: u64, out: &mut File) -> Result<()> {
        let mut done = out.metadata()?.len();
        if done == bytes {
            return Ok(());
        }
        let url = self.url(commit, file);
        let response = self.send(|| {
            let request = self.agent.get(&url);
            if (1..bytes).contains(&done) {
                request.header(header::RANGE, format!("bytes={done}-"))
            } else {
                request
            }
        })?;
        check_status(&response)?;
        if response.status() != StatusCode::PARTIAL_CONTENT && done > 0 {
            log::warn!("the download of {file} cannot be resumed, so it starts again");
            out.set_len(0)?;
            done = 0;
        }

        let bar = progress::bytes(file, bytes).with_position(done);
        let mut body = bar.wrap_read(response.into_body().into_reader().take(bytes - done));
        done += io::copy(&mut body, out).map_err(|error| anyhow!("{error}; {TRY_AGAIN}"))?;
        ensure!(done == bytes, "it broke off after {done} of {bytes} bytes; {TRY_AGAIN}");
        Ok(())
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_SEGMENT);
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.id)
    }

    /// Follows redirects within the hub, as to a renamed repository, but not those to the CDN.
    fn head(&self, mut url: String) -> Result<Response<Body>> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(|| self.agent.head(&url).config().max_redirects(0).build())?;
            let location = header_text(&response, "location").filter(|_| response.status().is_redirection());
            match location {
                Some(path) if path.starts_with('/') && !path.starts_with("//") => {
                    let origin: Vec<&str> = self.endpoint.split('/').take(3).collect();
                    url = origin.join("/") + path;
                }
                _ => return Ok(response),
            }
        }
        bail!("the hub redirects more than {MAX_REDIRECTS} times; check HF_ENDPOINT and any proxy")
    }

    fn send(&self, build: impl Fn() -> RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let mut request = build();
            if let Some(token) = &self.token {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| anyhow!("{error}; {TRY_AGAIN}"))?;
            let status = response.status();
            let is_busy = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            match pauses.next() {
                Some(pause) if is_busy => {
                    log::warn!("the hub answered {status}; trying again in {} s", pause.as_secs());
                    thread::sleep(pause);
                }
                _ => return Ok(response),
            }
        }
    }
}

fn header_text<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

fn check_status(response: &Response<Body>) -> Result<()> {
    let status = response.status();
    if status.is_success() || status.is_redirection() {
        return Ok(());
    }
    let remedy = match (header_text(response, "x-error-code"), status) {
        (Some("RevisionNotFound"), _) => "check --revision",
        (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
            "check the id, and set HF_TOKEN if the model is private or gated"
        }
        _ => TRY_AGAIN,
    };
    bail!("the hub answered {status}; {remedy}")
}

/// The server chooses the text, so it must not be able to name a path outside the cache.
fn is_file_name(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('.') && !text.contains('/')
}
