//! Reads files whose size has a limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// There are no bytes if the file is longer than `max_bytes`.
pub fn read_at_most(path: &Path, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    // One byte beyond the limit shows that a file is too long, even if it is a pipe.
    let mut bytes = vec![];
    File::open(path)?.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() <= max_bytes).then_some(bytes))
}
