//! One job's files in a shared directory: private, whole or absent, and removed after use.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

pub(super) struct Board {
    directory: PathBuf,
    prefix: String,
    /// The owner that our files get, which a file server may have mapped from our user id.
    owner: u32,
}

/// Removes its file when dropped.
pub(super) struct Posted(PathBuf);

impl Drop for Posted {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Board {
    pub fn open(directory: &Path, job: &str) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let job = twox_hash::XxHash3_64::oneshot(job.as_bytes());
        let prefix = format!("batch-transport.{job:016x}.");
        let mut board = Self { directory: directory.into(), prefix, owner: 0 };
        board.owner = board.draft(&[])?.as_file().metadata()?.uid();
        Ok(board)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{}{name}", self.prefix))
    }

    /// A file of mode 0600 whose name `list` does not show.
    fn draft(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        let mut draft = NamedTempFile::with_prefix_in(".batch-transport.", &self.directory)?;
        draft.write_all(bytes)?;
        Ok(draft)
    }

    /// Writes a file, or gives `None` if there is one of that name.
    pub fn post(&self, name: &str, bytes: &[u8]) -> io::Result<Option<Posted>> {
        // Closed before it gets its name, since that is when NFS sends the bytes.
        match self.draft(bytes)?.into_temp_path().persist_noclobber(self.path(name)) {
            Ok(()) => Ok(Some(Posted(self.path(name)))),
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            Err(failed) => Err(failed.error),
        }
    }

    /// Writes a file over any of that name, and leaves its removal to the caller.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        Ok(self.draft(bytes)?.into_temp_path().persist(self.path(name))?)
    }

    pub fn remove(&self, name: &str) {
        drop(Posted(self.path(name)));
    }

    /// Makes an NFS client forget which names it found absent.
    pub fn refresh(&self) -> io::Result<()> {
        File::open(&self.directory).map(drop)
    }

    /// The contents of a file, or `None` if there is none. Another user's is an error.
    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
        let read = || {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let mut file =
                OpenOptions::new().read(true).custom_flags(flags).open(self.path(name))?;
            if file.metadata()?.uid() != self.owner {
                return Err(io::Error::other(format!("{:?} is another user's", self.path(name))));
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| bytes)
        };
        match read() {
            Err(error) if matches!(error.kind(), NotFound | StaleNetworkFileHandle) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let name = entry?.file_name();
            names.extend(name.to_string_lossy().strip_prefix(&self.prefix).map(String::from));
        }
        Ok(names)
    }
}
