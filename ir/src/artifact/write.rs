//! Writes an artifact atomically: the path holds the old file or the whole new one.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::partial::Partial;
use super::{ALIGNMENT, HEADER_BYTES, Header, MAGIC, Manifest, Span, wire};

/// Dropping it before [`ArtifactWriter::finish`] leaves nothing behind.
pub struct ArtifactWriter {
    partial: Partial,
    file: BufWriter<File>,
    checksum: Xxh3,
    length: usize,
}

impl ArtifactWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        let (partial, file) = Partial::create(path)?;
        let mut file = BufWriter::with_capacity(4 << 20, file);
        file.write_all(&[0; HEADER_BYTES])?;
        Ok(Self { partial, file, checksum: Xxh3::new(), length: HEADER_BYTES })
    }

    /// Appends whatever `fill` writes, as one aligned blob.
    pub fn stream<E: From<io::Error>>(
        &mut self,
        fill: impl FnOnce(&mut dyn Write) -> Result<(), E>,
    ) -> Result<Span, E> {
        let offset = self.length.next_multiple_of(ALIGNMENT);
        self.write_all(&[0; ALIGNMENT][..offset - self.length])?;
        fill(self)?;
        Ok(Span { offset, len: self.length - offset })
    }

    pub fn blob(&mut self, bytes: &[u8]) -> io::Result<Span> {
        self.stream(|out| out.write_all(bytes))
    }

    pub fn finish(mut self, manifest: &Manifest) -> io::Result<()> {
        let (version, json) = wire::encode(manifest)?;
        let span = self.blob(&json)?;
        self.write_all(&(span.offset as u64).to_le_bytes())?;
        let header = Header {
            magic: MAGIC,
            version,
            reserved: 0,
            length: self.length as u64,
            checksum: self.checksum.digest(),
        };
        let file = self.file.into_inner()?;
        file.write_all_at(bytemuck::bytes_of(&header), 0)?;
        self.partial.publish(&file)
    }
}

impl Write for ArtifactWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.checksum.update(bytes);
        self.length += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
