//! A batch that is still being filled.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, slice};

use super::batch::Storage;
use super::carving::Piece;
use super::mapping::{Mapping, check_len};
use super::shared::SharedFile;
use super::{ALIGN, Batch};
use crate::error::Result;

/// From this length a batch has pages of its own, which return to the system with it.
pub(super) const MAPPED_FROM: usize = 128 << 10;
/// From this length a shareable batch has a memfd.
const SHARED_FROM: usize = 1 << 20;

enum Memory {
    Heap(Vec<u8>),
    Mapped(Mapping),
    Carved(Piece),
    Shared(SharedFile),
}

/// Zeroed, 64-byte aligned memory to fill in place and then publish.
pub struct BatchMut {
    memory: Memory,
    len: usize,
    shareable: bool,
}

impl BatchMut {
    /// Private memory. [`Transport::allocate`](crate::Transport::allocate) gives the kind that
    /// suits a transport best.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::allocate(len, false)
    }

    /// If `shareable`, a long batch gets a memfd that processes on this host can map.
    pub(crate) fn allocate(len: usize, shareable: bool) -> Result<Self> {
        check_len(len)?;
        let memory = match len {
            ..MAPPED_FROM => Memory::Heap(vec![0; len + ALIGN]),
            SHARED_FROM.. if shareable => match SharedFile::create(len) {
                Ok(shared) => Memory::Shared(shared),
                Err(error) => {
                    log::info!("ranks on this host will copy a batch of {len} bytes: {error}");
                    return Self::allocate(len, false);
                }
            },
            _ => Memory::Mapped(Mapping::anonymous(len)?),
        };
        Ok(Self { memory, len, shareable })
    }

    /// `len` is within the piece.
    pub(super) fn carved(piece: Piece, len: usize) -> Self {
        assert!(len <= piece.mapping.len());
        Self { memory: Memory::Carved(piece), len, shareable: false }
    }

    /// Shortens the batch, or extends it with zeros. A long batch is not copied.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let wants_file = self.shareable && len >= SHARED_FROM;
        match &mut self.memory {
            Memory::Heap(_) | Memory::Carved(_) if len == self.len => {}
            Memory::Shared(shared) if wants_file => shared.resize(len)?,
            Memory::Mapped(mapping) if len >= MAPPED_FROM && !wants_file => {
                mapping.resize(len)?;
                // The last page stays, and what was cut from it must not come back on growth.
                let kept = self.len.min(mapping.len());
                self.len = kept.max(len);
                self[len..].fill(0);
            }
            _ => {
                let mut next = Self::allocate(len, self.shareable)?;
                let kept = len.min(self.len);
                next[..kept].copy_from_slice(&self[..kept]);
                *self = next;
            }
        }
        self.len = len;
        Ok(())
    }

    /// Makes the batch immutable. Publishing does this for you.
    pub fn freeze(self) -> Batch {
        let start = NonNull::from(&*self).cast();
        let storage = match self.memory {
            Memory::Heap(heap) => Storage::Heap(heap),
            Memory::Mapped(mapping) => Storage::Mapped(mapping),
            Memory::Carved(piece) => Storage::Carved(piece),
            Memory::Shared(shared) => {
                shared.seal();
                Storage::Shared(shared)
            }
        };
        // SAFETY: the bytes stay in place when their owner moves, and the only writer is consumed.
        unsafe { Batch::new(start, self.len, storage) }
    }
}

impl Deref for BatchMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(heap) => &heap[heap.as_ptr().align_offset(ALIGN)..][..self.len],
            Memory::Mapped(mapping)
            | Memory::Carved(Piece { mapping, .. })
            | Memory::Shared(SharedFile { mapping, .. }) => {
                // SAFETY: the mapping is at least `len` long, and only this value refers to it.
                unsafe { slice::from_raw_parts(mapping.start().as_ptr(), self.len) }
            }
        }
    }
}

impl DerefMut for BatchMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(heap) => {
                let padding = heap.as_ptr().align_offset(ALIGN);
                &mut heap[padding..][..self.len]
            }
            Memory::Mapped(mapping)
            | Memory::Carved(Piece { mapping, .. })
            | Memory::Shared(SharedFile { mapping, .. }) => {
                // SAFETY: as in `deref`, and the mapping is writable.
                unsafe { slice::from_raw_parts_mut(mapping.start().as_ptr(), self.len) }
            }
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
        for shareable in [false, true] {
            let mut batch = BatchMut::allocate(10, shareable).unwrap();
            for len in [5, 170_000, 169_000, 169_500, 3 << 20, (3 << 20) - 9, 9 << 20, 100, 0] {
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
}
