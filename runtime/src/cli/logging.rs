//! Writes Eitri's log to stderr. Only the commands do this; a program that embeds Eitri brings its own logger.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{panic, thread};

use env_logger::Target;
use log::{Level, LevelFilter};

use crate::printable::on_one_line;

/// While this much waits for stderr's reader, further lines are dropped.
const MAX_WAITING_BYTES: usize = 1 << 20;
/// How long the reader gets for the last lines.
const LAST_READS: Duration = Duration::from_secs(1);

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { is_in_use: false, waiting: vec![], dropped_lines: 0, is_written: true });
static BACKLOG_CHANGED: Condvar = Condvar::new();

struct Backlog {
    is_in_use: bool,
    waiting: Vec<u8>,
    dropped_lines: usize,
    is_written: bool,
}

/// Unlike `eprintln!`, the logger carries on when stderr is closed.
pub fn start() {
    env_logger::Builder::new()
        .filter_module("eitri", LevelFilter::Info)
        .target(Target::Pipe(Box::new(Stderr)))
        .format(|out, record| {
            let label = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                Level::Info | Level::Debug | Level::Trace => "",
            };
            // A message may quote the name of a file or a tensor, which must not pass for a line of the log.
            let lines: Vec<String> = record.args().to_string().split('\n').map(on_one_line).collect();
            writeln!(out, "{label}{}", lines.join("\n  "))
        })
        .init();
}

/// From now on, a thread of its own writes the log, so that no other waits for stderr's reader.
pub fn detach() -> io::Result<()> {
    thread::Builder::new().name("log".into()).spawn(write_backlog)?;
    backlog().is_in_use = true;
    panic::set_hook(Box::new(|panic| match Backtrace::capture() {
        trace if trace.status() == BacktraceStatus::Captured => log::error!("{panic}\n{trace}"),
        _ => log::error!("{panic}"),
    }));
    Ok(())
}

/// Waits a little for what a detached log has yet to write.
pub fn finish() {
    drop(BACKLOG_CHANGED.wait_timeout_while(backlog(), LAST_READS, |backlog| !backlog.is_written));
}

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_backlog() {
    loop {
        let mut backlog = backlog();
        backlog.is_written = backlog.waiting.is_empty();
        BACKLOG_CHANGED.notify_all();
        let woken = BACKLOG_CHANGED.wait_while(backlog, |backlog| backlog.waiting.is_empty());
        let mut backlog = woken.unwrap_or_else(PoisonError::into_inner);
        let mut text = std::mem::take(&mut backlog.waiting);
        let dropped = std::mem::take(&mut backlog.dropped_lines);
        drop(backlog);
        if dropped > 0 {
            _ = writeln!(text, "warning: {dropped} lines of the log were dropped, since nothing read them");
        }
        _ = io::stderr().write_all(&text);
    }
}

/// The logger gives it one whole message at a time.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let mut backlog = backlog();
        if !backlog.is_in_use {
            io::stderr().write_all(message)?;
        } else if backlog.waiting.len() >= MAX_WAITING_BYTES {
            backlog.dropped_lines += 1;
        } else {
            backlog.waiting.extend(message);
            backlog.is_written = false;
            BACKLOG_CHANGED.notify_all();
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
