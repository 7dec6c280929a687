//! What is written for people.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes a line to stderr. Unlike `eprintln!`, it carries on if nobody is reading.
pub fn log(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// A count of bytes.
pub fn size(bytes: usize) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}
