//! A reader's view of another process's arena, which changes under it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, SealFlags};

use super::space::{SEGMENTS, extent, segment_of};
use super::{Cell, Head};
use crate::fork::Unshared;
use crate::log_later;
use crate::memory::mapping::{FileMode, Mapping};
use crate::memory::{headroom, shared};

/// Any offset is safe to ask it for. Its words may be loaded only with `Relaxed`, since the pages
/// are read-only.
pub(crate) struct Watcher {
    file: Unshared<OwnedFd>,
    /// Each is mapped when it is first needed.
    segments: [OnceLock<Mapping>; SEGMENTS],
    has_logged: AtomicBool,
}

impl Watcher {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        shared::check_descriptor(file.as_fd())?;
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the file is not sealed"));
        }
        let file = Unshared::open(|| io::Result::Ok(file))?;
        let watcher = Self { file, segments: Default::default(), has_logged: false.into() };
        watcher.map(0)?;
        Ok(watcher)
    }

    #[cold]
    fn map(&self, segment: usize) -> io::Result<&Mapping> {
        let range = extent(segment);
        if (fs::fstat(&*self.file)?.st_size as usize) < range.end {
            return Err(io::Error::other("the file is too short"));
        }
        let mapping = Mapping::file(self.file.as_fd(), range, FileMode::Watch)?;
        // A forked child would keep all the pages of an owner that has died.
        mapping.advise(0, mapping.len(), libc::MADV_DONTFORK);
        headroom::take(mapping.len()).map_err(io::Error::other)?;
        Ok(self.segments[segment].get_or_init(|| mapping))
    }

    #[cold]
    fn map_or_log(&self, segment: usize) -> Option<&Mapping> {
        let log = |error: &_| {
            if !self.has_logged.swap(true, Relaxed) {
                log_later!(
                    Info,
                    "some short batches are asked for, since they cannot be mapped: {error}"
                );
            }
        };
        self.map(segment).inspect_err(log).ok()
    }

    #[inline]
    fn locate(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        let segment = segment_of(offset as usize);
        let mapping = self.segments.get(segment)?.get().or_else(|| self.map_or_log(segment))?;
        let at = offset as usize - extent(segment).start;
        // SAFETY: the segment has that offset.
        (len <= mapping.len() - at).then(|| unsafe { mapping.start().add(at) })
    }

    #[inline]
    fn head(&self) -> &Head {
        let first = self.segments[0].get().expect("mapped from the start");
        // SAFETY: it is long enough and aligned, and any bits are valid atomics.
        unsafe { first.start().cast().as_ref() }
    }

    #[inline]
    pub fn root(&self) -> &Cell {
        &self.head().root
    }

    /// Whether the owner's transport is running or only paused. `None` if it has yet to say.
    #[inline]
    pub fn is_owner_there(&self) -> Option<bool> {
        self.head().presence.is_there()
    }

    #[inline]
    pub fn cells(&self, offset: u64, count: u64) -> Option<&[Cell]> {
        let start = self.locate(offset, (count as usize).checked_mul(size_of::<Cell>())?)?;
        let start = Some(start.cast::<Cell>()).filter(|it| it.is_aligned())?;
        // SAFETY: they stay mapped, and any bits are valid atomics.
        Some(unsafe { std::slice::from_raw_parts(start.as_ptr(), count as usize) })
    }

    /// Lends bytes that the owner may be overwriting. `read` may only copy or compare them, and what
    /// it finds counts only if the index afterwards shows that they did not change.
    #[inline]
    pub fn peek<R>(&self, offset: u64, len: usize, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let start = self.locate(offset, len)?;
        // SAFETY: they stay mapped. Rust has no atomic `memcpy`, so as in any sequence lock this is
        // a plain one, whose result is thrown away if it raced. No address depends on the bytes.
        Some(read(unsafe { std::slice::from_raw_parts(start.as_ptr(), len) }))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // A forked child has no such mappings, and may have others at their addresses.
        if !self.file.is_open() {
            std::mem::forget(std::mem::take(&mut self.segments));
        }
    }
}
