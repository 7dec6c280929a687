//! The environment variables that the hub's own clients heed.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// How long the hub may take to describe a file, and how long a download may stay silent.
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hub_home()?.join("hub")))
            .context("there is no home folder to download the model into; set HF_HOME")?;
        let endpoint = text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token(),
            cache: std::path::absolute(cache)?,
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT", 20)?,
            // A mirror may stay silent for a long while as it fetches a large file for itself.
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT", 60)?,
        })
    }
}

fn hub_home() -> Option<PathBuf> {
    path("HF_HOME").or_else(|| {
        let cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(cache.join("huggingface"))
    })
}

/// The token comes from `HF_TOKEN`, or else from the file that `hf auth login` writes.
fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    if let Some(token) = text("HF_TOKEN") {
        return Some(token);
    }
    let file = path("HF_TOKEN_PATH").or_else(|| Some(hub_home()?.join("token")))?;
    match fs::read_to_string(&file) {
        Ok(contents) => trimmed(&contents),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => {
            log::warn!("going without the hub's token, since {} cannot be read: {error}", file.display());
            None
        }
    }
}

fn timeout(variable: &str, default_seconds: u64) -> Result<Duration> {
    const LONGEST: f64 = 86_400.0;
    let Some(given) = text(variable) else { return Ok(Duration::from_secs(default_seconds)) };
    let seconds = given.parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
    let seconds =
        seconds.with_context(|| format!("{variable} is `{given}`; set it to a number of seconds"))?;
    Ok(Duration::from_secs_f64(seconds.min(LONGEST)))
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn text(variable: &str) -> Option<String> {
    trimmed(&env::var(variable).ok()?)
}

fn trimmed(value: &str) -> Option<String> {
    Some(value.trim().to_string()).filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}
