//! An owned range of address space, aligned for huge pages.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{io, mem};

use crate::cpus::Cpus;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_BATCH_LEN;
use crate::os;

pub(super) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// Since Linux 6.1. The `libc` crate has it for glibc only.
const MADV_COLLAPSE: i32 = 25;
/// How much of a file one thread backs with huge pages at a time, and how many threads do so.
const SHARE: usize = 32 << 20;
const MOST_THREADS: usize = 8;

pub(super) enum FileMode {
    Read,
    Write,
    /// Read-only, and it shows what others write.
    Watch,
}

/// Whole pages, unmapped on drop.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Refuses a length that this host cannot hold, which the kernel would grant and later kill for.
pub(super) fn check_len(len: usize) -> Result<()> {
    // Not a `LazyLock`, which a fork could catch half made.
    static MOST: AtomicU64 = AtomicU64::new(0);
    if MOST.load(Relaxed) == 0 {
        MOST.store(super::capacity::of_this_process(), Relaxed);
    }
    let most = MOST.load(Relaxed);
    if len as u64 > MAX_BATCH_LEN {
        let message = format!("cannot allocate {len} bytes: the limit for a batch is 4 TiB");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    if len as u64 > most {
        let cause = format_args!("this host, or the job's memory limit, has {most} bytes");
        return Err(no_memory(len, cause));
    }
    Ok(())
}

pub(super) fn no_memory(len: usize, cause: impl std::fmt::Display) -> Error {
    let amount = if len == 0 { "memory" } else { &format!("{len} bytes") };
    Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {amount}: {cause}"))
}

pub(super) fn whole_pages(len: usize) -> usize {
    len.max(1).next_multiple_of(rustix::param::page_size())
}

/// The room to take for `len` bytes. A last huge page is taken whole, unless the small pages in its
/// place would be too few to slow the batch down.
pub(super) fn room_for(len: usize) -> usize {
    let is_rounded = len > HUGE_PAGE && len % HUGE_PAGE > len / 16;
    if is_rounded { len.next_multiple_of(HUGE_PAGE) } else { len }
}

fn mapped(address: *mut c_void) -> io::Result<NonNull<u8>> {
    let address = NonNull::new(address).filter(|_| address != libc::MAP_FAILED);
    address.map(NonNull::cast).ok_or_else(io::Error::last_os_error)
}

impl Mapping {
    /// Zeroed private memory, whose pages appear when first touched.
    pub fn anonymous(len: usize) -> Result<Self> {
        check_len(len)?;
        let mapping = Self::unchecked(len).map_err(|error| no_memory(len, error))?;
        super::headroom::take(len)?;
        Ok(mapping)
    }

    /// The same, even if it leaves the process little.
    pub fn unchecked(len: usize) -> io::Result<Self> {
        let mapping = Some(Self::reserve(len)?).filter(Self::allow_writes);
        let mapping = mapping.ok_or(io::ErrorKind::OutOfMemory)?;
        mapping.advise(0, mapping.len, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Whether the process's limits allow `len` more bytes of memory.
    pub fn would_fit(len: usize) -> bool {
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, ANONYMOUS, -1, 0) };
        mapped(start).map(|start| Self { start, len }).is_ok()
    }

    /// A range of `file` that starts on a page, shared with everyone else who maps it.
    pub fn file(file: BorrowedFd<'_>, range: Range<usize>, mode: FileMode) -> io::Result<Self> {
        let (protection, flags) = match mode {
            FileMode::Write => (READ_WRITE, libc::MAP_SHARED),
            FileMode::Watch => (libc::PROT_READ, libc::MAP_SHARED),
            // Before Linux 6.7, a write-sealed file refuses even a read-only shared mapping.
            FileMode::Read => (libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_NORESERVE),
        };
        // The kernel may unmap the range before it fails, and then it is no longer ours to unmap.
        let mapping = mem::ManuallyDrop::new(Self::reserve(range.len())?);
        let (flags, file, offset) = (flags | libc::MAP_FIXED, file.as_raw_fd(), range.start as _);
        // SAFETY: this replaces only the range that `mapping` owns, which nothing refers to yet.
        mapped(unsafe {
            libc::mmap(mapping.address(), mapping.len, protection, flags, file, offset)
        })?;
        Ok(mem::ManuallyDrop::into_inner(mapping))
    }

    /// Makes the pages writable, unless a limit refuses that. Under [`FileMode::Read`], a write
    /// then copies its page and does not reach the file.
    pub fn allow_writes(&self) -> bool {
        // SAFETY: the range is ours, and its contents stay as they are.
        unsafe { libc::mprotect(self.address(), self.len, READ_WRITE) == 0 }
    }

    /// Turns a [`FileMode::Write`] mapping into a copy-on-write one of the same bytes, even while
    /// other threads use it. If there is no room for that, it says so, and leaves the mapping out
    /// of forked children instead.
    ///
    /// # Safety
    /// `address` must be that of a live mapping of the first `len` bytes of `file`.
    pub unsafe fn make_private(address: usize, len: usize, file: BorrowedFd<'_>) -> bool {
        let (to, len) = (ptr::without_provenance_mut::<c_void>(address), whole_pages(len));
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the target is the caller's, and gets the same contents in one step.
        let moved = |private: &Self| unsafe {
            libc::mremap(private.address(), len, len, flags, to) != libc::MAP_FAILED
        };
        // SAFETY: as above.
        let replace = |sharing: i32| unsafe {
            let flags = sharing | libc::MAP_FIXED | libc::MAP_NORESERVE;
            libc::mmap(to, len, READ_WRITE, flags, file.as_raw_fd(), 0) != libc::MAP_FAILED
        };
        // Made elsewhere first, since a call that fails may already have unmapped its target.
        let is_private = match Self::file(file, 0..len, FileMode::Read) {
            Ok(private) => {
                Some(private).filter(Self::allow_writes).filter(moved).map(mem::forget).is_some()
            }
            // With no addresses to spare, it is made in place, and put back if that fails.
            Err(_) => {
                let is_private = replace(libc::MAP_PRIVATE);
                if !is_private {
                    replace(libc::MAP_SHARED);
                }
                is_private
            }
        };
        if !is_private {
            // SAFETY: the advice changes nothing in this process.
            unsafe { libc::madvise(to, len, libc::MADV_DONTFORK) };
        }
        is_private
    }

    /// Inaccessible address space that starts on a huge page, if it is long enough to hold one.
    fn reserve(len: usize) -> io::Result<Self> {
        let len = whole_pages(len);
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = mapped(unsafe {
            libc::mmap(ptr::null_mut(), len + slack, libc::PROT_NONE, ANONYMOUS, -1, 0)
        })?;
        let mut head = Self { start, len: len + slack };
        let mut body = head.split_off(start.align_offset(slack.max(1)));
        drop(body.split_off(len));
        Ok(body)
    }

    /// Gives away all from `at`, a multiple of the page size.
    fn split_off(&mut self, at: usize) -> Self {
        let len = self.len.checked_sub(at).expect("within the mapping");
        self.len = at;
        // SAFETY: `at` was just checked.
        Self { start: unsafe { self.start.add(at) }, len }
    }

    /// Changes the length without copying. The start may move.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        check_len(len)?;
        if whole_pages(len) <= self.len {
            drop(self.split_off(whole_pages(len)));
            return Ok(());
        }
        let next = Self::reserve(len).map_err(|error| no_memory(len, error))?;
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are ours, and `&mut self` shows that nothing borrows the old one.
        let moved = mapped(unsafe {
            libc::mremap(self.address(), self.len, next.len, flags, next.address())
        });
        match moved {
            Ok(_) => mem::forget(mem::replace(self, next)),
            Err(error) => {
                // The kernel may have unmapped the target before failing, so it is no longer ours.
                mem::forget(next);
                return Err(no_memory(len, error));
            }
        }
        Ok(())
    }

    /// Gives the kernel a hint that leaves the contents as they are. A refusal costs only speed.
    pub fn advise(&self, offset: usize, len: usize, advice: i32) {
        assert!(offset + len <= self.len);
        // SAFETY: the range is within the mapping, and callers pass no advice that changes it.
        unsafe { libc::madvise(self.start.add(offset).as_ptr().cast(), len, advice) };
    }

    /// Makes filling, mapping and freeing whole huge pages of a file several times cheaper.
    ///
    /// Most hosts give a memfd huge pages only through `MADV_COLLAPSE`. That copies the pages that
    /// exist, so it comes before the fill, and it needs one to exist in each huge page.
    pub fn back_with_huge_pages(&self, range: Range<usize>) {
        self.advise(0, self.len, libc::MADV_HUGEPAGE);
        let collapse = |part: Range<usize>| {
            for offset in part.clone().step_by(HUGE_PAGE) {
                self.advise(offset, 1, libc::MADV_POPULATE_WRITE);
            }
            self.advise(part.start, part.len(), MADV_COLLAPSE);
        };
        if range.len() <= SHARE {
            return collapse(range);
        }
        // The time goes into zeroing the pages, which several CPUs do faster.
        let threads = Cpus::of_this_thread().len().min(range.len().div_ceil(SHARE));
        let next = AtomicUsize::new(range.start);
        let work = || {
            let starts = std::iter::repeat_with(|| next.fetch_add(SHARE, Relaxed));
            let starts = starts.take_while(|&start| start < range.end);
            starts.for_each(|start| collapse(start..range.end.min(start + SHARE)));
        };
        std::thread::scope(|scope| {
            (1..threads.min(MOST_THREADS)).for_each(|_| _ = os::spawn_in(scope, "bt-zero", work));
            work();
        });
    }

    /// Frees some pages of a [`FileMode::Write`] mapping's file. Unlike `fallocate`, this is seen by
    /// libfabric's cache of registrations.
    ///
    /// # Safety
    /// Nothing may refer to their contents.
    pub unsafe fn punch(&self, offset: usize, len: usize) {
        assert!(offset + len <= self.len);
        // SAFETY: the range is within the mapping, and the caller has given up its contents.
        unsafe { libc::madvise(self.start.add(offset).as_ptr().cast(), len, libc::MADV_REMOVE) };
    }

    /// Puts private zeros in its place, which cannot be used before [`allow_writes`](Self::allow_writes).
    ///
    /// # Safety
    /// Nothing may rely on the contents.
    pub unsafe fn forbid(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.replace_with_zeros(libc::PROT_NONE) }
    }

    /// Returns the pages to the system, and leaves the range readable as zeros.
    ///
    /// # Safety
    /// No reference to the contents may exist or be made later.
    pub unsafe fn discard(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.replace_with_zeros(libc::PROT_READ) }
    }

    /// # Safety
    /// Nothing may rely on the contents.
    unsafe fn replace_with_zeros(&self, protection: i32) {
        let flags = ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: the range is ours, and the caller has given up its contents.
        unsafe { libc::mmap(self.address(), self.len, protection, flags, -1, 0) };
    }

    fn address(&self) -> *mut c_void {
        self.start.as_ptr().cast()
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and whatever pointed into it owned this value.
            unsafe { libc::munmap(self.address(), self.len) };
        }
    }
}
