//! A batch that is still being filled.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Weak;
use std::{fmt, io, slice};

use super::allocations::{Allocations, Listing};
use super::arena::{Arena, SHORT_BELOW, Seen};
use super::batch::Storage;
use super::mapping::{Mapping, check_len, room_for};
use super::shared::{SealedFile, UnsealedFile};
use super::{ALIGN, Batch, Meta, Pool, headroom};
use crate::error::Result;

/// From this length a batch has pages of its own, which return to the system with it.
pub(super) const MAPPED_FROM: usize = 128 << 10;

enum Memory {
    Heap(Vec<u8>),
    Mapped(Mapping),
    Block(Seen),
    Shared(UnsealedFile),
    /// See [`BatchMut::from_unique`].
    Unique(Batch),
}

/// 64-byte aligned memory to fill in place and then publish. After a fork, parent and child each
/// have their own.
pub struct BatchMut {
    // Declared first, so deregistered before the memory goes.
    listing: Option<Listing>,
    memory: Memory,
    len: usize,
    /// Whether it gets a memfd of its own once it is long.
    shareable: bool,
    /// Where it lies while it is short.
    arena: Weak<Arena>,
}

impl BatchMut {
    /// Private memory. [`Transport::allocate`](crate::Transport::allocate) gives the kind that
    /// suits a transport best.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::allocate(len, false)
    }

    /// If `shareable`, a long batch gets a memfd that processes on this host can map.
    pub(crate) fn allocate(len: usize, shareable: bool) -> Result<Self> {
        Self::allocate_in(Weak::new(), len, shareable)
    }

    /// A short batch comes from `arena`, as far as that has room.
    pub(crate) fn allocate_in(arena: Weak<Arena>, len: usize, shareable: bool) -> Result<Self> {
        check_len(len)?;
        let for_short = arena.upgrade().filter(|_| (1..SHORT_BELOW).contains(&len));
        let memory = match (len, for_short.and_then(|arena| arena.allocate(len))) {
            (_, Some(block)) => Memory::Block(block),
            (..MAPPED_FROM, _) => {
                let mut heap = headroom::vector(len + ALIGN)?;
                heap.resize(len + ALIGN, 0);
                Memory::Heap(heap)
            }
            (SHORT_BELOW.., _) if shareable => match UnsealedFile::create(len) {
                Ok(shared) => Memory::Shared(shared),
                Err(error) => {
                    log_not_shared(len, &error);
                    return Self::allocate_in(arena, len, false);
                }
            },
            _ => Memory::Mapped(Mapping::anonymous(room_for(len))?),
        };
        Ok(Self { listing: None, memory, len, shareable, arena })
    }

    /// Has fetches into this memory register it only once.
    pub(crate) fn listed_in(mut self, pool: &Pool) -> Self {
        self.list(Some(&pool.allocations).filter(|_| pool.registrars().register_landings()));
        self
    }

    fn list(&mut self, allocations: Option<&Allocations>) {
        let has_own_pages = self.len >= MAPPED_FROM && !matches!(self.memory, Memory::Unique(_));
        self.listing = allocations.filter(|_| has_own_pages).map(|it| it.list(self));
    }

    /// Runs `change`, which may move the memory or give it other pages, while nothing has it registered.
    fn unregistered<R>(&mut self, change: impl FnOnce(&mut Self) -> R) -> R {
        let allocations = self.listing.take().and_then(Listing::suspend);
        let result = change(self);
        self.list(allocations.as_ref());
        result
    }

    /// # Safety
    /// The bytes must be aligned and writable, and nothing else may see them.
    pub(super) unsafe fn from_unique(batch: Batch) -> Self {
        let (len, arena) = (batch.len(), Weak::new());
        Self { listing: None, len, memory: Memory::Unique(batch), shareable: false, arena }
    }

    /// Shortens the batch, or extends it with zeros. A long batch is not copied.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        check_len(len)?;
        if len == self.len { Ok(()) } else { self.unregistered(|this| this.set_len(len)) }
    }

    fn set_len(&mut self, len: usize) -> Result<()> {
        let wants_file = self.shareable && len >= SHORT_BELOW;
        let room = match &mut self.memory {
            Memory::Shared(file) if wants_file => file.resize(len).then(|| file.mapping.len()),
            Memory::Mapped(mapping) if len >= MAPPED_FROM && !wants_file => {
                mapping.resize(room_for(len))?;
                Some(mapping.len())
            }
            Memory::Block(Seen(block)) if len < SHORT_BELOW => {
                Some(block.len).filter(|&room| (room - room / 4..=room).contains(&len))
            }
            _ => None,
        };
        match room {
            Some(room) => {
                // What is cut off but stays mapped must not come back on growth.
                self.len = self.len.min(room).max(len);
                self[len..].fill(0);
                self.len = len;
            }
            None => *self = self.copy(len)?,
        }
        Ok(())
    }

    /// New memory of the same kind, with as many of these bytes as fit in `len`.
    fn copy(&self, len: usize) -> Result<Self> {
        let mut copy = Self::allocate_in(self.arena.clone(), len, self.shareable)?;
        let kept = len.min(self.len);
        copy[..kept].copy_from_slice(&self[..kept]);
        Ok(copy)
    }

    /// Makes the batch immutable. Publishing does this for you.
    pub fn freeze(mut self) -> Batch {
        self.listing = None;
        let (start, len) = (NonNull::from(&mut *self).cast(), self.len);
        // SAFETY: the bytes stay in place when their owner moves, and the only writer is consumed.
        let frozen = |storage| unsafe { Batch::new(start, len, storage) };
        match self.memory {
            Memory::Heap(heap) => frozen(Storage::Heap(heap)),
            Memory::Mapped(mapping) => frozen(Storage::Mapped(mapping)),
            Memory::Block(block) => frozen(Storage::Seen(block)),
            Memory::Unique(batch) => batch.with_meta(Meta { size: len as u64, ..Meta::default() }),
            Memory::Shared(file) => match file.seal() {
                Ok(sealed) => frozen(Storage::Shared(sealed)),
                Err((mapping, quota)) => {
                    let private = frozen(Storage::View(mapping, quota));
                    // Readers on this host can map only a file of its own. Without one they copy.
                    match SealedFile::copy_of(&private) {
                        // SAFETY: the mapping covers the file, which nothing writes to any more.
                        Ok(copy) => unsafe {
                            Batch::new(copy.mapping.start(), len, Storage::Shared(copy))
                        },
                        Err(error) => {
                            log_not_shared(len, &error);
                            private
                        }
                    }
                }
            },
        }
    }

    /// An immutable batch of the bytes as they are now. This memory keeps its address and its
    /// contents, and a later write to it changes nothing else.
    ///
    /// Pages that can be shared on this host are not copied the first time.
    pub fn snapshot(&mut self) -> Result<Batch> {
        let sealed = self.unregistered(|this| match &mut this.memory {
            Memory::Shared(file) => file.seal_apart(),
            _ => None,
        });
        let Some(sealed) = sealed else {
            return Ok(self.copy(self.len)?.freeze());
        };
        // SAFETY: the mapping covers the file, which no mapping of ours writes to any more.
        Ok(unsafe { Batch::new(sealed.mapping.start(), self.len, Storage::Shared(sealed)) })
    }

    fn start(&self) -> NonNull<u8> {
        match &self.memory {
            Memory::Heap(_) => unreachable!("a vector is borrowed as a slice"),
            Memory::Block(Seen(block)) => block.start,
            Memory::Mapped(mapping) | Memory::Shared(UnsealedFile { mapping, .. }) => {
                mapping.start()
            }
            Memory::Unique(batch) => batch.start(),
        }
    }
}

fn log_not_shared(len: usize, cause: &io::Error) {
    log::info!("ranks on this host will copy a batch of {len} bytes: {cause}");
}

impl Deref for BatchMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(heap) => &heap[heap.as_ptr().align_offset(ALIGN)..][..self.len],
            // SAFETY: the memory is at least `len` long, and only this value refers to it.
            _ => unsafe { slice::from_raw_parts(self.start().as_ptr(), self.len) },
        }
    }
}

impl DerefMut for BatchMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.memory {
            Memory::Heap(ref mut heap) => {
                let padding = heap.as_ptr().align_offset(ALIGN);
                &mut heap[padding..][..self.len]
            }
            // SAFETY: as in `deref`, and the memory is writable.
            _ => unsafe { slice::from_raw_parts_mut(self.start().as_ptr(), self.len) },
        }
    }
}

impl AsRef<[u8]> for BatchMut {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for BatchMut {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for BatchMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchMut").field("len", &self.len).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resizing_keeps_the_start_and_extends_with_zeros() {
        let arena = Arena::open(false).unwrap();
        let kinds = [Weak::new(), std::sync::Arc::downgrade(&arena)];
        for (arena, shareable) in kinds.iter().flat_map(|it| [(it, false), (it, true)]) {
            let mut batch = BatchMut::allocate_in(arena.clone(), 10, shareable).unwrap();
            let long = [3 << 20, (3 << 20) - 9000, 4 << 20, (2 << 20) + 1, 9 << 20];
            for len in [&[5, 170_000, 169_000, 169_500][..], &long, &[170_000, 100, 0]].concat() {
                batch.fill(7);
                let kept = batch.len().min(len);
                batch.resize(len).unwrap();
                assert_eq!(batch.len(), len);
                assert_eq!(batch.as_ptr().addr() % ALIGN, 0);
                assert!(batch[..kept].iter().all(|&byte| byte == 7));
                assert!(batch[kept..].iter().all(|&byte| byte == 0));
            }
        }
    }

    const LENGTHS: [usize; 5] = [0, 100, 200_000, 2 << 20, (5 << 20) + 3];

    #[test]
    fn a_snapshot_and_its_source_change_apart() {
        for len in LENGTHS {
            let mut batch = BatchMut::allocate(len, true).unwrap();
            batch.fill(1);
            let (address, first) = (batch.as_ptr(), batch.snapshot().unwrap());
            assert!(batch.as_ptr() == address && *batch == vec![1; len]);
            batch.fill(2);
            let second = batch.snapshot().unwrap();
            batch.resize(len + 1).unwrap();
            batch.fill(3);
            assert!(*first == vec![1; len] && *second == vec![2; len]);
            assert_eq!(first.with_file(|_| ()).is_some(), len >= SHORT_BELOW);
            assert!(*batch.freeze() == vec![3; len + 1]);
        }
    }

    #[test]
    fn a_batch_made_mutable_changes_alone_and_keeps_its_guard() {
        for (len, skipped) in LENGTHS.into_iter().flat_map(|len| [(len, 0), (len + 65, 64)]) {
            let mut batch = BatchMut::allocate(len, true).unwrap();
            batch.fill(1);
            let (batch, guard) = (batch.freeze(), std::sync::Arc::new(()));
            let mut own = batch.slice(skipped..).with_guard(guard.clone()).into_mut().unwrap();
            assert!(*own == batch[skipped..]);
            own.fill(2);
            assert!(*batch == vec![1; len]);
            assert_eq!(std::sync::Arc::strong_count(&guard), 2);

            let (address, only) = (own.as_ptr(), own.freeze());
            assert_eq!(only.into_mut().unwrap().as_ptr(), address, "a lone handle was copied");
        }
    }
}
