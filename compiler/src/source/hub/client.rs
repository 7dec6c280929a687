//! The two requests that a download needs: `HEAD` and `GET` of `/OWNER/NAME/resolve/REVISION/FILE`.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, header};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::retry::{Failure, Retries, TRY_AGAIN};
use super::settings::Settings;
use super::store::is_commit;
use crate::progress;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const BUFFER_BYTES: usize = 256 << 10;
const MAX_REDIRECTS: usize = 5;
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

pub struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
    metadata_timeout: Duration,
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
            .timeout_per_read(Some(settings.download_timeout));
        Self {
            agent: config.build().into(),
            endpoint: settings.endpoint.clone(),
            id: id.into(),
            token: settings.token.clone(),
            metadata_timeout: settings.metadata_timeout,
        }
    }

    /// It gives `None` if the repository has no such file.
    pub fn metadata(&self, revision: &str, file: &str, retries: Retries) -> Result<Option<Metadata>> {
        let response = retries.run(|| self.head(self.url(revision, file)))?;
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

    /// Appends to `out` what it still lacks of a file of `bytes` bytes. It goes on for as long as tries get further.
    pub fn download(&self, commit: &str, file: &str, bytes: u64, out: &mut File) -> Result<()> {
        let url = self.url(commit, file);
        let bar = progress::bytes(file, bytes);
        let mut retries = Retries::SOME;
        let mut furthest = out.metadata()?.len();
        while let Err(failure) = self.resume(&url, bytes, out, &bar) {
            let done = out.metadata()?.len();
            if done > furthest {
                furthest = done;
                retries = Retries::SOME;
            }
            retries.pause_after(failure)?;
        }
        Ok(())
    }

    fn resume(&self, url: &str, bytes: u64, out: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let mut done = out.metadata().map_err(Failure::of_disk)?.len();
        if done == bytes {
            return Ok(());
        }
        let response = self.get(url, (1..bytes).contains(&done).then(|| format!("bytes={done}-")))?;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header_text(&response, "content-range");
            if range.is_some_and(|range| !range.starts_with(&format!("bytes {done}-"))) {
                return Err(Failure::Lasting(anyhow!(
                    "another part was sent than was asked for; check any proxy"
                )));
            }
        } else if done > 0 {
            log::warn!("the download cannot be resumed, so it starts again");
            out.set_len(0).map_err(Failure::of_disk)?;
            done = 0;
        }

        bar.set_position(done);
        let mut body = response.into_body().into_reader().take(bytes - done);
        let mut buffer = vec![0; BUFFER_BYTES];
        while done < bytes {
            let len = body.read(&mut buffer).map_err(Failure::passing)?;
            if len == 0 {
                return Err(Failure::passing(format!("it broke off after {done} of {bytes} bytes")));
            }
            out.write_all(&buffer[..len]).map_err(Failure::of_disk)?;
            done += len as u64;
            bar.set_position(done);
        }
        Ok(())
    }

    /// The first `len` bytes of a file, which must have so many. No more is read even if the server sends it all.
    pub fn start_of(&self, commit: &str, file: &str, len: usize) -> Result<Vec<u8>> {
        let url = self.url(commit, file);
        Retries::SOME.run(|| {
            let response = self.get(&url, Some(format!("bytes=0-{}", len.saturating_sub(1))))?;
            let mut start = vec![0; len];
            response.into_body().into_reader().read_exact(&mut start).map_err(Failure::passing)?;
            Ok(start)
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_SEGMENT);
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.id)
    }

    /// Follows redirects within the hub, as to a renamed repository, but not those to the CDN.
    fn head(&self, mut url: String) -> Result<Response<Body>, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let config = self.agent.head(&url).config().max_redirects(0);
            let timeout = Some(self.metadata_timeout);
            let response = self.send(config.timeout_global(timeout).timeout_per_read(timeout).build())?;
            let location = header_text(&response, "location").filter(|_| response.status().is_redirection());
            match location {
                Some(path) if path.starts_with('/') && !path.starts_with("//") => {
                    let origin: Vec<&str> = self.endpoint.split('/').take(3).collect();
                    url = origin.join("/") + path;
                }
                _ => return Ok(response),
            }
        }
        Err(Failure::Lasting(anyhow!(
            "the hub redirects more than {MAX_REDIRECTS} times; check HF_ENDPOINT and any proxy"
        )))
    }

    /// Each request goes to the hub again, since the addresses that it redirects to expire.
    fn get(&self, url: &str, range: Option<String>) -> Result<Response<Body>, Failure> {
        let mut request = self.agent.get(url);
        if let Some(range) = range {
            request = request.header(header::RANGE, range);
        }
        let response = self.send(request)?;
        check_status(&response).map_err(Failure::Lasting)?;
        Ok(response)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Failure> {
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let response = request.call().map_err(Failure::passing)?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            return Err(Failure::passing(format!("the hub answered {status}")));
        }
        Ok(response)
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
