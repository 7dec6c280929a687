//! The cache's files. A thread of its own writes and deletes them, so that the engine never waits for that.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, SystemTime};

use super::entry::{Key, Label, Opened, Unusable};
use super::index::Known;

/// A file has a name that starts so until it is whole.
const PARTIAL_PREFIX: &str = ".partial-kv-";
const OWNER_ONLY: u32 = 0o700;

enum Order {
    Write(Label, Arc<Vec<u8>>),
    Delete(Key),
}

/// How one write went.
pub struct Written {
    pub key: Key,
    pub result: io::Result<()>,
    payload_bytes: usize,
}

pub struct Folder {
    pub path: PathBuf,
    orders: Sender<Order>,
    reports: Receiver<Written>,
    /// The writes that have not been reported yet, and their bytes.
    pub unreported: usize,
    pub buffered_bytes: usize,
}

/// What a folder held at the start.
#[derive(Default)]
pub struct Contents {
    pub entries: Vec<(Key, Known)>,
    pub unusable: Vec<(Key, Unusable)>,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<(Self, Contents)> {
        let contents = match DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(path) {
            // Each write will fail until there is room, and the first says so.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                Contents::default()
            }
            made => made.and_then(|()| scan(path))?,
        };
        let (orders, ordered) = channel();
        let (report, reports) = channel();
        let own_path = path.to_path_buf();
        thread::Builder::new().name("disk".into()).spawn(move || obey(&own_path, ordered, report))?;
        Ok((Self { path: path.into(), orders, reports, unreported: 0, buffered_bytes: 0 }, contents))
    }

    pub fn read(&self, key: Key) -> Result<Vec<u8>, Unusable> {
        open(&self.path, key)?.payload()
    }

    pub fn write(&mut self, label: Label, payload: Arc<Vec<u8>>) {
        let bytes = payload.len();
        if self.orders.send(Order::Write(label, payload)).is_ok() {
            self.unreported += 1;
            self.buffered_bytes += bytes;
        }
    }

    pub fn delete(&self, key: Key) {
        // The thread ends only when this does.
        _ = self.orders.send(Order::Delete(key));
    }

    /// The next write to end within `patience`.
    pub fn next_written(&mut self, patience: Duration) -> Option<Written> {
        let written = self.reports.recv_timeout(patience).ok()?;
        self.unreported -= 1;
        self.buffered_bytes -= written.payload_bytes;
        Some(written)
    }
}

fn open(folder: &Path, key: Key) -> Result<Opened, Unusable> {
    Opened::check(File::open(folder.join(key.file_name()))?, key)
}

/// Reads each entry's header, and clears away what a killed server left half written.
fn scan(folder: &Path) -> io::Result<Contents> {
    let mut contents = Contents::default();
    for item in fs::read_dir(folder)? {
        let item = item?;
        let name = item.file_name().to_string_lossy().into_owned();
        if name.starts_with(PARTIAL_PREFIX) {
            // It is tried again at the next start.
            _ = fs::remove_file(item.path());
        }
        let Some(key) = Key::of_file_name(&name) else { continue };
        let Some(metadata) = item.metadata().ok().filter(|metadata| metadata.is_file()) else { continue };
        let label = match open(folder, key) {
            Ok(opened) => opened.label,
            // It is kept, as another artifact's is, until its room is needed.
            Err(Unusable::Newer) => Label::default(),
            Err(reason) => {
                contents.unusable.push((key, reason));
                continue;
            }
        };
        let last_used = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        contents.entries.push((
            key,
            Known { label, file_bytes: metadata.len() as usize, last_used, unwritten: Weak::new() },
        ));
    }
    Ok(contents)
}

fn obey(folder: &Path, orders: Receiver<Order>, reports: Sender<Written>) {
    for order in orders {
        match order {
            Order::Write(label, payload) => {
                let result = write(folder, &label, &payload);
                _ = reports.send(Written { key: label.key(), result, payload_bytes: payload.len() });
            }
            // A file that stays is found again at the next start.
            Order::Delete(key) => _ = fs::remove_file(folder.join(key.file_name())),
        }
    }
}

/// Only its owner can read a temporary file. It is not synced, since checksums catch what a power cut leaves.
fn write(folder: &Path, label: &Label, payload: &[u8]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(folder)?;
    let mut file = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(folder)?;
    label.write(payload, file.as_file_mut())?;
    file.persist(folder.join(label.key().file_name()))?;
    Ok(())
}
