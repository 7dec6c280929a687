//! Opens an artifact, and refuses one that is cut, corrupt or too new.

use std::path::{Path, PathBuf};
use std::{io, panic, thread};

use memmap2::{Mmap, UncheckedAdvice};
use xxhash_rust::xxh3::Xxh3;

use super::wire::{self, Undecodable};
use super::{
    FORMAT_VERSION, HEADER_BYTES, Header, MAGIC, Manifest, MappedFile, Overwritten, Span, references,
};

/// What to tell someone who brings llama.cpp's format.
pub const GGUF_ADVICE: &str = "Eitri does not read GGUF; give `eitri compile` the hub id or the folder of the safetensors checkpoint that it was converted from";

#[derive(Debug, thiserror::Error)]
#[error("cannot open {}: {problem}", path.display())]
pub struct ArtifactError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is a folder; make an artifact of a checkpoint with `eitri compile`")]
    Folder,
    #[error("it is not an Eitri artifact; make one with `eitri compile`")]
    Foreign,
    #[error("{GGUF_ADVICE}")]
    Gguf,
    #[error(
        "it is newer than this Eitri: it has format version {0}, and this one reads up to version {FORMAT_VERSION}; upgrade Eitri"
    )]
    NewerVersion(u32),
    #[error(
        "it is newer than this Eitri: {compiler} made it with {what}, which this one does not know; upgrade Eitri"
    )]
    NewerContent { compiler: String, what: String },
    #[error("it is cut short after {0} bytes; copy or compile it again")]
    Cut(usize),
    #[error("it is corrupt ({0}); copy or compile it again")]
    Corrupt(String),
}

/// A memory-mapped artifact whose checksum has been verified.
pub struct Artifact {
    bytes: MappedFile,
    header: Header,
    pub manifest: Manifest,
}

impl Artifact {
    pub fn open(path: &Path) -> Result<Self, ArtifactError> {
        Self::open_while(path, |_, _| ()).map(|(artifact, ())| artifact)
    }

    /// Runs `work` on the manifest and the file's bytes while the checksum is computed, so those may
    /// be corrupt. Its result comes back only if they were not.
    pub fn open_while<T: Send>(
        path: &Path,
        work: impl FnOnce(&Manifest, &[u8]) -> T + Send,
    ) -> Result<(Self, T), ArtifactError> {
        Self::read(path, work).map_err(|problem| ArtifactError { path: path.into(), problem })
    }

    fn read<T: Send>(
        path: &Path,
        work: impl FnOnce(&Manifest, &[u8]) -> T + Send,
    ) -> Result<(Self, T), Problem> {
        if path.is_dir() {
            return Err(Problem::Folder);
        }
        let bytes = MappedFile::open(path)?;
        if bytes.starts_with(b"GGUF") {
            return Err(Problem::Gguf);
        }
        let header = read_header(&bytes)?;
        let (sum, early_work) = thread::scope(|scope| {
            let early_work = scope.spawn(|| {
                let manifest = read_manifest(header.version, &bytes)?;
                Ok::<_, Problem>((work(&manifest, &bytes), manifest))
            });
            (checksum(&bytes), early_work.join())
        });
        // Damage can look like anything else, so the checksum is judged first.
        if sum != header.checksum {
            return Err(corrupt("its checksum does not match"));
        }
        let (result, manifest) = early_work.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok((Self { manifest, header, bytes }, result))
    }

    pub fn bytes(&self, span: Span) -> &[u8] {
        &self.bytes[span.offset..][..span.len]
    }

    /// Lets go of a span's memory. It is read from the file again if it is needed.
    pub fn release(&self, span: Span) {
        release(&self.bytes, span);
    }

    pub fn text(&self, span: Span) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(span))
    }

    pub fn file(&self) -> &[u8] {
        &self.bytes
    }

    pub fn format_version(&self) -> u32 {
        self.header.version
    }

    /// It tells one artifact from another, whatever their paths.
    pub fn checksum(&self) -> u64 {
        self.header.checksum
    }

    /// It passes if all that has been read of the file so far is what its checksum vouched for.
    pub fn check_unchanged(&self) -> Result<(), Overwritten> {
        self.bytes.check()
    }
}

/// It lets go of each piece, so that what a run never reads, such as most of the embedding, takes no memory.
fn checksum(file: &Mmap) -> u64 {
    const PIECE_BYTES: usize = 32 << 20;
    let mut sum = Xxh3::new();
    for start in (0..file.len()).step_by(PIECE_BYTES) {
        let end = file.len().min(start + PIECE_BYTES);
        sum.update(&file[start.max(HEADER_BYTES)..end]);
        release(file, Span { offset: start, len: end - start });
    }
    sum.digest()
}

fn release(file: &Mmap, span: Span) {
    // SAFETY: the map is of a file and read-only, so the same bytes come back when they are read.
    _ = unsafe { file.unchecked_advise_range(UncheckedAdvice::DontNeed, span.offset, span.len) };
}

fn corrupt(why: &str) -> Problem {
    Problem::Corrupt(why.into())
}

fn read_header(bytes: &[u8]) -> Result<Header, Problem> {
    if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
        return Err(Problem::Foreign);
    }
    let header = bytes.get(..HEADER_BYTES).ok_or(Problem::Cut(bytes.len()))?;
    let header: Header = bytemuck::pod_read_unaligned(header);
    if header.version > FORMAT_VERSION {
        return Err(Problem::NewerVersion(header.version));
    }
    if (bytes.len() as u64) < header.length {
        return Err(Problem::Cut(bytes.len()));
    }
    if header.version == 0 || header.reserved != 0 || bytes.len() as u64 != header.length {
        return Err(corrupt("its header does not describe it"));
    }
    Ok(header)
}

fn read_manifest(version: u32, bytes: &[u8]) -> Result<Manifest, Problem> {
    let json =
        bytes.split_last_chunk().and_then(|(rest, offset)| rest.get(u64::from_le_bytes(*offset) as usize..));
    let json = json.ok_or_else(|| corrupt("it has no manifest"))?;
    let manifest = wire::decode(version, json).map_err(|problem| match problem {
        Undecodable::Malformed(error) => corrupt(&format!("its manifest: {error}")),
        Undecodable::Unknown { compiler, what } => Problem::NewerContent { compiler, what },
    })?;
    references::check(&manifest, bytes.len()).map_err(corrupt)?;
    Ok(manifest)
}
