//! Writes Eitri's log to stderr. Only the commands do this; a program that embeds Eitri brings its own logger.

use std::io::Write;

use log::{Level, LevelFilter};

/// Unlike `eprintln!`, the logger carries on when nobody reads stderr any more.
pub fn start() {
    env_logger::Builder::new()
        .filter_module("eitri", LevelFilter::Info)
        .format(|out, record| match record.level() {
            Level::Error => writeln!(out, "error: {}", record.args()),
            Level::Warn => writeln!(out, "warning: {}", record.args()),
            Level::Info | Level::Debug | Level::Trace => writeln!(out, "{}", record.args()),
        })
        .init();
}
