//! Memory in a sealed memfd, which processes on one host can map.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Mutex;

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::mapping::{Mapping, check_len, no_memory};
use crate::error::Result;

const SEALS: SealFlags = SealFlags::FUTURE_WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

/// The owner's side: a file of its own, and the one writable mapping of it.
pub(super) struct SharedFile {
    /// `None` once the file cannot be offered to others.
    file: Mutex<Option<OwnedFd>>,
    len: usize,
    pub mapping: Mapping,
}

impl SharedFile {
    pub fn create(len: usize) -> io::Result<Self> {
        let file =
            fs::memfd_create("batch-transport", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        let mapping = Mapping::file(file.as_fd(), len, true)?;
        Ok(Self { file: Mutex::new(Some(file)), len, mapping })
    }

    pub fn resize(&mut self, len: usize) -> Result<()> {
        check_len(len)?;
        let resized = self.with_file(|file| fs::ftruncate(file, len as u64));
        resized.expect("open until sealed").map_err(|error| no_memory(len, error))?;
        self.len = len;
        self.mapping.resize(len)
    }

    pub fn holds_exactly(&self, start: NonNull<u8>, len: usize) -> bool {
        (start, len) == (self.mapping.start(), self.len)
    }

    /// Forbids every later change by way of the descriptor. An unsealed file is never offered.
    pub fn seal(&self) {
        if let Some(Err(error)) = self.with_file(|file| fs::fcntl_add_seals(file, SEALS)) {
            log::warn!("cannot seal a batch, so ranks on this host will copy it: {error}");
            self.close();
        }
    }

    pub fn with_file<R>(&self, work: impl FnOnce(BorrowedFd<'_>) -> R) -> Option<R> {
        crate::lock(&self.file).as_ref().map(|file| work(file.as_fd()))
    }

    pub fn close(&self) {
        crate::lock(&self.file).take();
    }
}

/// A reader's side: maps a file, if its seals show that it can neither shrink nor be written.
pub(super) fn view(file: BorrowedFd<'_>) -> io::Result<(Mapping, usize)> {
    if !fs::fcntl_get_seals(file)?.contains(SEALS) {
        return Err(io::Error::other("the file is not sealed"));
    }
    let len = fs::fstat(file)?.st_size as usize;
    Ok((Mapping::file(file, len, false)?, len))
}
