//! The parts of an arena that are in use: batches, copies of batches, and the index's cells.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Arena, Cell};

/// The most bytes of an arena that repeat other memory.
const MOST_COPIED: usize = 64 << 20;

/// Initialised, aligned bytes that no other block has. It is free again when dropped.
pub(crate) struct Block {
    pub(in crate::memory) start: NonNull<u8>,
    pub(super) offset: usize,
    pub(in crate::memory) len: usize,
    pub(super) is_copy: bool,
    pub(super) arena: Arc<Arena>,
}

// SAFETY: the arena keeps the bytes mapped, and a block hands out only raw pointers.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// Its place in the arena's file.
    pub fn offset(&self) -> u64 {
        self.offset as u64
    }

    pub(in crate::memory) fn is_in(&self, arena: &Arc<Arena>) -> bool {
        Arc::ptr_eq(&self.arena, arena)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A forked child has no part in the file.
        if self.arena.origin.is_here() {
            self.arena.state.lock().give(self.offset..self.offset + self.len);
        }
        if self.is_copy {
            self.arena.copied.fetch_sub(self.len, Relaxed);
        }
    }
}

/// A handle to a block that the program can see, and of which a forked child therefore gets a copy.
pub(in crate::memory) struct Seen(pub Arc<Block>);

impl Seen {
    pub fn new(block: Arc<Block>) -> Self {
        block.arena.state.lock().seen.entry(block.offset).or_insert((block.len, 0)).1 += 1;
        Self(block)
    }
}

impl Drop for Seen {
    fn drop(&mut self) {
        let seen = &mut self.0.arena.state.lock().seen;
        let (_, count) = seen.get_mut(&self.0.offset).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            seen.remove(&self.0.offset);
        }
    }
}

/// A block that is used only as atomic words.
pub(crate) struct Cells(Block);

impl Cells {
    pub fn offset(&self) -> u64 {
        self.0.offset()
    }

    pub fn all(&self) -> &[Cell] {
        let Block { start, len, .. } = self.0;
        // SAFETY: the block is aligned and initialised, and is reached in no other way.
        unsafe { std::slice::from_raw_parts(start.cast().as_ptr(), len / size_of::<Cell>()) }
    }
}

impl Arena {
    fn zeroed(self: &Arc<Self>, len: usize) -> Option<Block> {
        let block = self.take(len)?;
        // SAFETY: the block is new, and has that length.
        unsafe { block.start.write_bytes(0, block.len) };
        Some(block)
    }

    /// At least `len` zeros, for the program.
    pub(in crate::memory) fn allocate(self: &Arc<Self>, len: usize) -> Option<Seen> {
        Some(Seen::new(Arc::new(self.zeroed(len)?)))
    }

    /// `count` cells of zeros.
    pub fn cells(self: &Arc<Self>, count: usize) -> Option<Cells> {
        self.zeroed(count * size_of::<Cell>()).map(Cells)
    }

    /// A block that starts with `bytes`.
    pub fn store(self: &Arc<Self>, bytes: &[u8]) -> Option<Block> {
        let block = self.take(bytes.len())?;
        // SAFETY: the block is new, and at least that long.
        unsafe { block.start.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(block)
    }

    /// The same for a batch that also stays elsewhere. `None` also if the arena has too many such.
    pub fn copy_of(self: &Arc<Self>, batch: &[u8]) -> Option<Block> {
        if self.copied.load(Relaxed) + batch.len() > MOST_COPIED {
            return self.refuse("it has 64 MiB of copies; fill batches from `allocate` instead");
        }
        let mut block = self.store(batch)?;
        self.copied.fetch_add(block.len, Relaxed);
        block.is_copy = true;
        Some(block)
    }
}
