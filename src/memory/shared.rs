//! Memory in a sealed memfd, which processes on one host can map.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Mutex;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::mapping::{FileMode, HUGE_PAGE, Mapping, check_len, no_memory};
use crate::error::Result;

const SEALS: SealFlags = SealFlags::FUTURE_WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);
/// Since Linux 6.1. The `libc` crate has it for glibc only.
const MADV_COLLAPSE: i32 = 25;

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
        // A new descriptor takes the lowest free number, so batches never fill the upper half.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if file.as_raw_fd() as u64 >= limit / 2 {
            let cause = format!("half of the {limit} descriptors are in use; raise `ulimit -n`");
            return Err(io::Error::other(cause));
        }
        set_len(file.as_fd(), len)?;
        let mapping = Mapping::file(file.as_fd(), len, FileMode::Write)?;
        let shared = Self { file: Mutex::new(Some(file)), len, mapping };
        shared.back_with_huge_pages(0);
        Ok(shared)
    }

    /// Makes filling, mapping and freeing the bytes past `from` several times cheaper.
    ///
    /// Most hosts give a memfd huge pages only through `MADV_COLLAPSE`. That copies the pages that
    /// exist, so it comes before the fill, and it needs one to exist in each huge page.
    fn back_with_huge_pages(&self, from: usize) {
        let [start, end] = [from, self.len].map(|offset| offset - offset % HUGE_PAGE);
        if start < end {
            self.mapping.advise(0, self.mapping.len(), libc::MADV_HUGEPAGE);
            for offset in (start..end).step_by(HUGE_PAGE) {
                self.mapping.advise(offset, 1, libc::MADV_POPULATE_WRITE);
            }
            self.mapping.advise(start, end - start, MADV_COLLAPSE);
        }
    }

    pub fn resize(&mut self, len: usize) -> Result<()> {
        check_len(len)?;
        let resized = self.with_file(|file| set_len(file, len));
        resized.expect("open until sealed").map_err(|error| no_memory(len, error))?;
        let before = std::mem::replace(&mut self.len, len);
        self.mapping.resize(len)?;
        self.back_with_huge_pages(before);
        Ok(())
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

fn set_len(file: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    // The kernel answers a length past this limit with a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(io::Error::other("shared memory counts as a file; raise `ulimit -f`"));
    }
    Ok(fs::ftruncate(file, len as u64)?)
}

/// A reader's side: maps a file, if its seals show that it can neither shrink nor be written.
pub(super) fn view(file: BorrowedFd<'_>) -> io::Result<(Mapping, usize)> {
    if !fs::fcntl_get_seals(file)?.contains(SEALS) {
        return Err(io::Error::other("the file is not sealed"));
    }
    let len = fs::fstat(file)?.st_size as usize;
    Ok((Mapping::file(file, len, FileMode::Read)?, len))
}
