//! An owner's memory in a memfd, which processes on its host can map once it is sealed.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::mapping::{FileMode, HUGE_PAGE, Mapping, room_for};
use super::quota::Quota;
use crate::fork::ForkSafe;

pub(super) const SEALS: SealFlags =
    SealFlags::FUTURE_WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

/// The descriptor and length of each [`UnsealedFile`] whose writes still reach the file, by the
/// address of its mapping.
static WRITING: ForkSafe<BTreeMap<usize, (RawFd, usize)>> = ForkSafe::new(BTreeMap::new());

/// Parent and child would go on sharing a writable mapping. So each becomes copy-on-write, as the
/// rest of their memory does.
pub(super) fn make_all_private() {
    for (address, (file, len)) in std::mem::take(&mut *WRITING.lock()) {
        // SAFETY: an entry is removed before its mapping moves or goes and before its file closes,
        // and no other thread gets the lock until the fork is over.
        unsafe { Mapping::make_private(address, len, BorrowedFd::borrow_raw(file)) };
    }
}

/// Removes its entry in [`WRITING`] when dropped.
struct Listed(usize);

impl Drop for Listed {
    fn drop(&mut self) {
        WRITING.lock().remove(&self.0);
    }
}

/// A file that is being filled through its one mapping.
pub(super) struct UnsealedFile {
    // Declared first, so removed before the file and the mapping go.
    listed: Listed,
    file: OwnedFd,
    len: usize,
    pub mapping: Mapping,
    quota: Quota,
}

impl UnsealedFile {
    pub fn create(len: usize) -> io::Result<Self> {
        let unsealed = Self::unlisted(len)?;
        super::watch_forks();
        WRITING.lock().insert(unsealed.listed.0, (unsealed.file.as_raw_fd(), room_for(len)));
        Ok(unsealed)
    }

    /// One that a fork leaves shared, so the program must not be able to reach it.
    pub fn unlisted(len: usize) -> io::Result<Self> {
        let quota = Quota::take(len)?;
        let file =
            fs::memfd_create("batch-transport", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        check_descriptor(file.as_fd())?;
        set_len(file.as_fd(), room_for(len))?;
        let mapping = Mapping::file(file.as_fd(), 0..room_for(len), FileMode::Write)?;
        let listed = Listed(mapping.start().addr().get());
        let unsealed = Self { listed, file, len, mapping, quota };
        unsealed.back_with_huge_pages(0);
        Ok(unsealed)
    }

    fn back_with_huge_pages(&self, from: usize) {
        let [start, end] = [from, room_for(self.len)].map(|offset| offset - offset % HUGE_PAGE);
        if start < end {
            self.mapping.back_with_huge_pages(start..end);
        }
    }

    /// Changes the length with no copy, and says whether it could. If not, the bytes are unchanged.
    /// What is cut off may stay in the file.
    pub fn resize(&mut self, len: usize) -> bool {
        let (mut writing, room) = (WRITING.lock(), room_for(len));
        if !writing.contains_key(&self.listed.0) || set_len(self.file.as_fd(), room).is_err() {
            return false;
        }
        if self.mapping.resize(room).is_err() {
            // Only growth fails, and a file can always shrink back.
            let _ = set_len(self.file.as_fd(), room_for(self.len));
            return false;
        }
        writing.remove(&self.listed.0);
        self.listed.0 = self.mapping.start().addr().get();
        writing.insert(self.listed.0, (self.file.as_raw_fd(), room));
        drop(writing);
        let before = std::mem::replace(&mut self.len, len);
        self.back_with_huge_pages(room_for(before));
        true
    }

    /// Seals the file. After a fork the file no longer has the bytes, so this gives the mapping.
    pub fn seal(self) -> Result<SealedFile, (Mapping, Quota)> {
        let Self { listed, file, len, mapping, quota } = self;
        let is_current = WRITING.lock().remove(&listed.0).is_some();
        drop(listed);
        match is_current {
            true => Ok(SealedFile::new(file, len, mapping, quota)),
            false => Err((mapping, quota)),
        }
    }

    /// Seals one that is [`unlisted`](Self::unlisted).
    pub fn seal_unlisted(self) -> SealedFile {
        let Self { listed, file, len, mapping, quota } = self;
        drop(listed);
        SealedFile::new(file, len, mapping, quota)
    }

    /// Seals the file under a new mapping, and makes this one copy-on-write. It changes nothing if
    /// it gives `None`.
    pub fn seal_apart(&mut self) -> Option<SealedFile> {
        let (quota, file) = (Quota::take(self.len).ok()?, self.file.try_clone().ok()?);
        let mut writing = WRITING.lock();
        writing.get(&self.listed.0)?;
        let mapping = Mapping::file(file.as_fd(), 0..self.len, FileMode::Write).ok()?;
        // SAFETY: this is our own mapping of that file, and the lock keeps a fork from moving it.
        unsafe { Mapping::make_private(self.listed.0, self.mapping.len(), file.as_fd()) }
            .then_some(())?;
        writing.remove(&self.listed.0);
        drop(writing);
        Some(SealedFile::new(file, self.len, mapping, quota))
    }
}

/// A file that can no longer change by way of its descriptor, and the owner's mapping of it.
pub(super) struct SealedFile {
    /// `None` once the file cannot be offered to others.
    file: ForkSafe<Option<Arc<OwnedFd>>>,
    len: usize,
    /// It stays writable, for the NICs that insist on that.
    pub mapping: Mapping,
    _quota: Quota,
}

impl SealedFile {
    fn new(file: OwnedFd, len: usize, mapping: Mapping, _quota: Quota) -> Self {
        let sealed = fs::fcntl_add_seals(&file, SEALS).inspect_err(|error| {
            log::info!("cannot seal a batch, so ranks on this host will copy it: {error}");
        });
        Self { file: ForkSafe::new(sealed.ok().map(|()| Arc::new(file))), len, mapping, _quota }
    }

    /// A fork during the copy does not undo it.
    pub fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        let file = UnsealedFile::unlisted(bytes.len())?;
        // SAFETY: the mapping is new, writable and at least this long.
        unsafe {
            file.mapping.start().as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(file.seal_unlisted())
    }

    pub fn holds_exactly(&self, start: NonNull<u8>, len: usize) -> bool {
        (start, len) == (self.mapping.start(), self.len)
    }

    pub fn with_file<R>(&self, work: impl FnOnce(BorrowedFd<'_>) -> R) -> Option<R> {
        let file = self.file.lock().clone()?;
        Some(work(file.as_fd()))
    }

    pub fn close(&self) {
        let _closed_unlocked = self.file.lock().take();
    }
}

/// A new descriptor takes the lowest free number, so with this ours never fill the upper half.
pub(super) fn check_descriptor(file: BorrowedFd<'_>) -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if file.as_raw_fd() as u64 >= limit / 2 {
        let cause = format!("half of the {limit} descriptors are in use; raise `ulimit -n`");
        return Err(io::Error::other(cause));
    }
    Ok(())
}

pub(super) fn set_len(file: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    // The kernel answers a length past this limit with a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(io::Error::other("shared memory counts as a file; raise `ulimit -f`"));
    }
    Ok(fs::ftruncate(file, len as u64)?)
}
