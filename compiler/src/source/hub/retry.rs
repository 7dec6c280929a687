//! Which failures of a request are worth another try, and how long to wait before that.

use std::fmt::Display;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, anyhow, bail};

pub const TRY_AGAIN: &str = "check the network, and try again";

pub enum Failure {
    /// The network broke or fell silent, or the hub is busy.
    Passing(String),
    Lasting(anyhow::Error),
}

impl Failure {
    pub fn passing(cause: impl Display) -> Self {
        Self::Passing(cause.to_string())
    }

    pub fn of_disk(error: io::Error) -> Self {
        Self::Lasting(anyhow!("{error}; make room in the hub's cache, or set HF_HOME"))
    }
}

/// The seconds before each try that is left.
pub struct Retries(&'static [u64]);

impl Retries {
    pub const NONE: Self = Self(&[]);
    pub const SOME: Self = Self(&[1, 2, 4]);

    pub fn run<T>(mut self, request: impl Fn() -> Result<T, Failure>) -> Result<T> {
        loop {
            match request() {
                Ok(answer) => return Ok(answer),
                Err(failure) => self.pause_after(failure)?,
            }
        }
    }

    /// It gives the failure back as an error if there is to be no further try.
    pub fn pause_after(&mut self, failure: Failure) -> Result<()> {
        let cause = match failure {
            Failure::Passing(cause) => cause,
            Failure::Lasting(error) => return Err(error),
        };
        let Some(&seconds) = self.0.split_off_first() else { bail!("{cause}; {TRY_AGAIN}") };
        log::warn!("{cause}; trying again in {seconds} s");
        thread::sleep(Duration::from_secs(seconds));
        Ok(())
    }
}
