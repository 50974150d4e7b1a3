//! One job's files in a shared directory: private, whole or absent, and removed after use.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

const PREFIX: &str = "batch-transport.";
/// Far more than the clocks of two hosts differ by.
const CLOCK_MARGIN: Duration = Duration::from_secs(3600);

pub(super) struct JobFiles {
    directory: PathBuf,
    prefix: String,
    /// The owner that our files get, which a file server may have mapped from our user id.
    owner: u32,
    /// When our files will be of no more use. They carry it as their time of modification.
    expiry: Option<SystemTime>,
}

/// Removes its file when dropped.
pub(super) struct Posted(PathBuf);

impl Drop for Posted {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl JobFiles {
    pub fn open(directory: &Path, job: &str, needed_for: Duration) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let job = twox_hash::XxHash3_64::oneshot(job.as_bytes());
        let prefix = format!("{PREFIX}{job:016x}.");
        let expiry = SystemTime::now().checked_add(needed_for);
        let mut job_files = Self { directory: directory.into(), prefix, owner: 0, expiry };
        job_files.owner = job_files.draft(&[])?.as_file().metadata()?.uid();
        Ok(job_files)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{}{name}", self.prefix))
    }

    /// A file of mode 0600 whose name `list` does not show.
    fn draft(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        let mut draft = NamedTempFile::with_prefix_in(".batch-transport.", &self.directory)?;
        draft.write_all(bytes)?;
        if let Some(expiry) = self.expiry {
            // Where this is refused, the margin alone protects the file.
            let _ = draft.as_file().set_modified(expiry);
        }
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

    /// Removes the expired files of any job. Nobody else would, for a killed job with its own id.
    pub fn remove_expired(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let name = entry.file_name();
            let job = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('.'));
            if job.is_some_and(|(job, _)| job.len() == 16 && u64::from_str_radix(job, 16).is_ok())
                && let Ok(file) = entry.metadata()
                && file.uid() == self.owner
                && file.modified()?.elapsed().is_ok_and(|age| age > CLOCK_MARGIN)
            {
                drop(Posted(entry.path()));
            }
        }
        Ok(())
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
