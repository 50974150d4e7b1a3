//! One memfd for a transport's short batches, whose pages stay warm from one batch to the next.
//!
//! Ranks on this host map it read-only and copy from it, so no block is ever lent to them. The file
//! is not sealed against writing, which would also forbid giving its pages back.

mod block;
mod forks;
mod pages;
mod presence;
mod space;
mod watcher;

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::Duration;

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};

pub(super) use self::block::Seen;
pub(crate) use self::block::{Block, Cells};
pub(super) use self::forks::{before_fork, in_child, in_parent};
use self::pages::State;
pub(crate) use self::watcher::Watcher;
use super::mapping::HUGE_PAGE;
use super::{ALIGN, Batch, Deferred, headroom};
use crate::fork::{ForkSafe, Origin, Unshared};
use crate::log_later;

/// Batches from this length have pages of their own.
pub(crate) const SHORT_BELOW: usize = HUGE_PAGE;

/// A cache line of words that other processes read while they change.
pub(crate) type Cell = [AtomicU64; 8];

/// The start of the file.
#[repr(C)]
struct Head {
    /// For the index.
    root: Cell,
    presence: presence::Presence,
}

pub(crate) struct Arena {
    state: ForkSafe<State>,
    head: NonNull<Head>,
    /// The bytes of the blocks that repeat other memory.
    copied: AtomicUsize,
    is_shared: bool,
    has_refused: AtomicBool,
    origin: Origin,
}

// SAFETY: `head` points into the first segment, which is never unmapped, and is shared only as atomics.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// If `is_shared`, ranks on this host may be given the file.
    pub fn open(is_shared: bool) -> io::Result<Arc<Self>> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Unshared::open(|| fs::memfd_create("bt-arena", flags))?;
        let reopen = || -> io::Result<_> {
            // A reader's mapping then never lies past the end, and no slip opens the file to write.
            fs::fcntl_add_seals(&*file, SealFlags::SHRINK | SealFlags::SEAL)?;
            fs::fchmod(&*file, Mode::RUSR)?;
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            let flags = OFlags::RDONLY | OFlags::CLOEXEC;
            Ok(Arc::new(Unshared::open(|| fs::open(path, flags, Mode::empty()))?))
        };
        let log = |error: &_| log::info!("ranks on this host will ask for each batch: {error}");
        let for_readers = is_shared.then(reopen).and_then(|it| it.inspect_err(log).ok());
        let is_shared = for_readers.is_some();
        let mut state = State::new(file, for_readers);
        state.grow()?;
        state.take(size_of::<Head>().next_multiple_of(ALIGN))?;
        let (head, state) = (state.address(0).cast(), ForkSafe::new(state));
        let (copied, origin) = (AtomicUsize::new(0), Origin::here());
        let arena =
            Arc::new(Self { state, head, copied, is_shared, has_refused: false.into(), origin });
        forks::watch(&arena);
        Ok(arena)
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn head(&self) -> &Head {
        // SAFETY: the first block is the head's, and zeros are a valid one.
        unsafe { self.head.as_ref() }
    }

    /// The one cell that readers find without being told where.
    pub fn root(&self) -> &Cell {
        &self.head().root
    }

    /// An empty batch whose file is this one, read-only.
    pub fn attachment(&self) -> Option<Batch> {
        self.state.lock().for_readers.clone().map(Batch::of_file)
    }

    /// At least `len` bytes, with whatever they held before. `None` if a limit is in the way.
    fn take(self: &Arc<Self>, len: usize) -> Option<Block> {
        let len = len.max(1).next_multiple_of(ALIGN);
        let mut state = self.origin.is_here().then(|| self.state.lock())?;
        state.file.as_ref()?;
        // Under strict overcommit, a first write to a page that does not fit is a fatal signal.
        let taken = headroom::take(len).map_err(io::Error::other).and_then(|()| state.take(len));
        let offset = match taken {
            Ok(offset) => offset,
            Err(error) => {
                drop(state);
                return self.refuse(error);
            }
        };
        // A reader that sees the block's next contents must also see that its entry has changed.
        fence(Ordering::Release);
        Some(Block {
            start: state.address(offset),
            offset,
            len,
            is_copy: false,
            arena: self.clone(),
        })
    }

    /// Logs the first reason for which a batch is left out.
    pub fn refuse<T>(&self, cause: impl std::fmt::Display) -> Option<T> {
        if !self.has_refused.swap(true, Ordering::Relaxed) {
            log_later!(Info, "some short batches are not in the arena, and are asked for: {cause}");
        }
        None
    }

    /// Moves the clock to `age`, and frees what has been idle for `limit`. Under the engine's lock,
    /// it leaves that to a helper.
    pub fn shrink(self: &Arc<Self>, age: Duration, limit: Duration) {
        struct Releasing(Arc<Arena>, Vec<usize>, Vec<usize>);
        impl Drop for Releasing {
            fn drop(&mut self) {
                self.0.release(&self.1, &self.2);
            }
        }
        let Some(mut state) = self.state.try_lock() else { return };
        state.age = age;
        let stale = state.idle.iter_mut().filter(|(_, idle)| age - idle.since >= limit);
        let stale = Vec::from_iter(stale.map(|(&page, idle)| {
            idle.since = age;
            page
        }));
        let again = state.released.iter().filter(|(_, at)| age - **at >= limit);
        let again = Vec::from_iter(again.map(|(&page, _)| page));
        again.iter().for_each(|page| _ = state.released.remove(page));
        drop(state);
        if !stale.is_empty() || !again.is_empty() {
            drop(Deferred::new(Releasing(self.clone(), stale, again)));
        }
    }

    fn release(&self, pages: &[usize], again: &[usize]) {
        again.iter().for_each(|&page| self.state.lock().release_again(page));
        pages.iter().for_each(|&page| self.state.lock().release(page));
        let mut state = self.state.lock();
        state.unmap_unused();
        crate::table::shrink(&mut state.seen);
    }

    /// Frees all that is idle.
    pub fn clear(&self) {
        let pages = Vec::from_iter(self.state.lock().idle.keys().copied());
        let again = Vec::from_iter(self.state.lock().released.keys().copied());
        self.release(&pages, &again);
    }

    /// Gives out no more blocks, and keeps none warm.
    pub fn close(&self) {
        let mut state = self.state.lock();
        (state.file, state.for_readers) = (None, None);
        drop(state);
        self.clear();
    }

    /// Rounded down to huge pages, since the index's own scraps come and go.
    pub fn idle_bytes(&self) -> usize {
        self.state.lock().idle_bytes / HUGE_PAGE * HUGE_PAGE
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::FallocateFlags;

    use super::pages::MOST_IDLE;
    use super::*;

    const MIB: usize = 1 << 20;

    fn resident(arena: &Arena) -> usize {
        fs::fstat(&**arena.state.lock().file.as_ref().unwrap()).unwrap().st_blocks as usize * 512
    }

    #[test]
    fn pages_stay_warm_up_to_a_bound_and_come_back_from_between_live_blocks() {
        let arena = Arena::open(false).unwrap();
        let pair = |_| (arena.store(&[7; 100]).unwrap(), arena.store(&[1; MIB]).unwrap());
        let (short, long): (Vec<_>, Vec<_>) = (0..100).map(pair).unzip();
        let last = long[99].offset;
        drop(long);
        arena.shrink(Duration::from_secs(1), Duration::from_secs(2));
        assert!(resident(&arena) > MOST_IDLE / 2 && last > 99 * MIB);
        arena.shrink(Duration::from_secs(2), Duration::from_secs(2));
        assert!(resident(&arena) < 8 * MIB, "{}", resident(&arena));
        // SAFETY: each block has that many bytes, and nothing writes them.
        assert!(short.iter().all(|it| unsafe { it.start.cast::<[u8; 100]>().read() } == [7; 100]));

        drop(short);
        drop(Vec::from_iter((0..100).map(|_| arena.store(&[1; MIB]).unwrap())));
        assert!(resident(&arena) <= MOST_IDLE + 8 * MIB, "{}", resident(&arena));
        arena.clear();
        assert!(resident(&arena) < MIB && arena.state.lock().segments.len() == 1);

        let late_reader = arena.state.lock().file.as_ref().unwrap().try_clone().unwrap();
        let pages = (3 * MIB as u64, 50 * MIB as u64);
        fs::fallocate(late_reader, FallocateFlags::empty(), pages.0, pages.1).unwrap();
        arena.shrink(Duration::from_secs(4), Duration::from_secs(2));
        assert!(resident(&arena) < MIB, "{}", resident(&arena));
    }
}
