//! An arena's file: how it grows, which pages are warm, and when they go back to the system.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{self, FallocateFlags};

use super::space::{SEGMENTS, Space, extent, segment_of};
use crate::fork::Unshared;
use crate::memory::mapping::{FileMode, HUGE_PAGE, Mapping};
use crate::memory::{headroom, shared};

/// Past this many idle bytes, a huge page goes back to the system as soon as it is free.
pub(super) const MOST_IDLE: usize = 16 << 20;
/// Shorter blocks do not bring in a whole huge page.
const HUGE_FROM: usize = 16 << 10;

/// The bytes of one huge page that were freed and not used again, and the arena's age at the last.
#[derive(Default)]
pub(super) struct Idle {
    bytes: usize,
    pub since: Duration,
}

#[derive(Default)]
pub(super) struct State {
    /// `None` once the arena has closed.
    pub file: Option<Unshared<OwnedFd>>,
    /// The same file, read-only.
    pub for_readers: Option<Arc<Unshared<OwnedFd>>>,
    file_len: usize,
    pub segments: Vec<Mapping>,
    space: Space,
    /// The pages that we have asked to be huge, by number.
    huge: FxHashSet<usize>,
    pub idle: BTreeMap<usize, Idle>,
    pub idle_bytes: usize,
    /// The pages that were released, and when. A reader that was copying from one brings it back, so
    /// each is released a second time.
    pub released: BTreeMap<usize, Duration>,
    /// For each block that the program can see, by offset: its length, and how many handles it has.
    pub seen: FxHashMap<usize, (usize, usize)>,
    pub age: Duration,
}

fn page_extent(page: usize) -> Range<usize> {
    page * HUGE_PAGE..(page + 1) * HUGE_PAGE
}

/// Each huge page that `range` touches, with its part of the range.
fn pages(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)).map(move |page| {
        let whole = page_extent(page);
        (page, range.start.max(whole.start)..range.end.min(whole.end))
    })
}

impl State {
    pub fn new(file: Unshared<OwnedFd>, for_readers: Option<Arc<Unshared<OwnedFd>>>) -> Self {
        Self { file: Some(file), for_readers, ..Self::default() }
    }

    pub fn grow(&mut self) -> io::Result<()> {
        let file = self.file.as_ref().filter(|_| self.segments.len() < SEGMENTS);
        let file = file.ok_or(io::ErrorKind::StorageFull)?.as_fd();
        let next = extent(self.segments.len());
        if next.end > self.file_len {
            shared::set_len(file, next.end)?;
            self.file_len = next.end;
        }
        let mapping = Mapping::file(file, next.clone(), FileMode::Write)?;
        headroom::take(next.len()).map_err(io::Error::other)?;
        self.segments.push(mapping);
        self.space.give(next);
        Ok(())
    }

    /// The segment that has `offset`, and where in it that is.
    fn locate(&self, offset: usize) -> (&Mapping, usize) {
        let segment = segment_of(offset);
        (&self.segments[segment], offset - extent(segment).start)
    }

    pub fn address(&self, offset: usize) -> NonNull<u8> {
        let (segment, at) = self.locate(offset);
        // SAFETY: the segment has that offset.
        unsafe { segment.start().add(at) }
    }

    pub fn take(&mut self, len: usize) -> io::Result<usize> {
        let offset = loop {
            match self.space.take(len) {
                Some(offset) => break offset,
                None => self.grow()?,
            }
        };
        for (page, part) in pages(offset..offset + len) {
            if let Some(idle) = self.idle.get_mut(&page) {
                let reused = idle.bytes.min(part.len());
                (idle.bytes, self.idle_bytes) = (idle.bytes - reused, self.idle_bytes - reused);
            }
            self.released.remove(&page);
            if len >= HUGE_FROM && self.huge.insert(page) {
                let (segment, at) = self.locate(page * HUGE_PAGE);
                segment.back_with_huge_pages(at..at + HUGE_PAGE);
            }
        }
        Ok(offset)
    }

    pub fn give(&mut self, range: Range<usize>) {
        self.space.give(range.clone());
        for (page, part) in pages(range) {
            let idle = self.idle.entry(page).or_default();
            *idle = Idle { bytes: idle.bytes + part.len(), since: self.age };
            self.idle_bytes += part.len();
            let is_surplus = self.idle_bytes > MOST_IDLE && self.space.is_free(page_extent(page));
            if is_surplus || self.file.is_none() {
                self.release(page);
            }
        }
    }

    /// Returns the free parts of a huge page to the system.
    pub fn release(&mut self, page: usize) {
        self.idle_bytes -= self.idle.remove(&page).map_or(0, |idle| idle.bytes);
        self.released.insert(page, self.age);
        self.punch(page);
    }

    pub fn release_again(&mut self, page: usize) {
        match &self.file {
            _ if segment_of(page * HUGE_PAGE) < self.segments.len() => self.punch(page),
            Some(file) => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fs::fallocate(&**file, flags, (page * HUGE_PAGE) as u64, HUGE_PAGE as u64);
            }
            None => {}
        }
    }

    fn punch(&mut self, page: usize) {
        self.huge.remove(&page);
        let small = rustix::param::page_size();
        for part in self.space.within(page_extent(page)) {
            let whole = part.start.next_multiple_of(small)..part.end - part.end % small;
            if !whole.is_empty() {
                let (segment, at) = self.locate(whole.start);
                // SAFETY: no block has these bytes.
                unsafe { segment.punch(at, whole.len()) };
            }
        }
    }

    /// Gives back the addresses of the last segments, as far as they are empty.
    pub fn unmap_unused(&mut self) {
        while let last = extent(self.segments.len() - 1)
            && self.space.is_free(last.clone())
            && self.idle.range(last.start / HUGE_PAGE..).next().is_none()
        {
            self.space.remove(last.start);
            self.segments.pop();
        }
    }
}
