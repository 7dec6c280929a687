//! A file that takes its name only once it is whole.
//!
//! `tempfile`'s named files would nearly do, but a compile that is killed would leave gigabytes in a
//! hidden file. So the file has no name at all where Linux allows that, and is a named one elsewhere.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
use tempfile::{Builder, TempPath};

const PREFIX: &str = ".eitri-partial-";
/// The umask is applied to these permissions.
const MODE: u32 = 0o666;

pub struct Partial {
    path: PathBuf,
    folder: PathBuf,
    /// The temporary name, on a file system that has no nameless files.
    name: Option<TempPath>,
}

impl Partial {
    pub fn create(path: &Path) -> io::Result<(Self, File)> {
        if path.exists() && !path.is_file() {
            return Err(io::Error::other("it is not a regular file; name another"));
        }
        let folder = Path::new(".").join(path).parent().map_or_else(PathBuf::new, Path::to_path_buf);
        let (file, name) = match open_nameless(&folder) {
            Some(file) => (file, None),
            None => {
                let named = Builder::new()
                    .prefix(PREFIX)
                    .permissions(Permissions::from_mode(MODE))
                    .tempfile_in(&folder)?;
                let (file, name) = named.into_parts();
                (file, Some(name))
            }
        };
        Ok((Self { path: path.into(), folder, name }, file))
    }

    /// Replaces whatever is at the path, in one step.
    pub fn publish(self, file: &File) -> io::Result<()> {
        file.sync_all()?;
        let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |name: &Path| Ok(linkat(CWD, &handle, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let name = match self.name {
            Some(name) => name,
            None => Builder::new().prefix(PREFIX).make_in(&self.folder, link)?.into_temp_path(),
        };
        Ok(name.persist(&self.path)?)
    }
}

/// Such a file can later be given a name only through `/proc`.
fn open_nameless(folder: &Path) -> Option<File> {
    if !Path::new("/proc/self/fd").exists() {
        return None;
    }
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    open(folder, flags, Mode::from(MODE)).ok().map(File::from)
}
