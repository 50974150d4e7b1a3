//! Memory that reads land in.
//!
//! Each posted read owns a [`Chunk`], and each chunk keeps the whole buffer alive. So a buffer
//! cannot be delivered, reused or freed while a read may still write to it.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::batch::Storage;
use super::deferred::Deferred;
use super::pool::Pooled;
use super::{Batch, Pool, Region};
use crate::error::{Error, Result};

/// The caller's buffer, handed over for one fetch.
pub(crate) struct Target {
    owner: NonNull<dyn Any + Send>,
    memory: NonNull<[u8]>,
    /// Dropped before the buffer is freed or handed back.
    regions: Vec<Option<Region>>,
    /// How many bytes at the start the fetch has filled.
    pub filled: usize,
}

// SAFETY: the owner is `Send`, and only `&mut self` or `self` reaches it or its memory.
unsafe impl Send for Target {}
// SAFETY: as above.
unsafe impl Sync for Target {}

impl Target {
    pub fn new<B: AsMut<[u8]> + Send + 'static>(buffer: B) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box was just leaked, and is not touched again until `memory` is given up.
        let memory = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        Self { owner, memory, regions: Vec::new(), filled: 0 }
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the slice borrows from the owner, which only this value can reach.
        unsafe { self.memory.as_mut() }
    }

    /// The buffer that [`new`](Self::new) took, if it was a `B`.
    pub fn into_inner<B: 'static>(mut self) -> Option<B> {
        self.regions = Vec::new();
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a box, and the destructor will not free it again.
        unsafe { Box::from_raw(this.owner.as_ptr()) }.downcast().ok().map(|buffer| *buffer)
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.regions.clear();
        // SAFETY: the pointer came from a box, which nothing else frees.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

enum Memory {
    Pooled(Pooled),
    Caller(Deferred<Target>),
}

impl Memory {
    fn parts(&self) -> (NonNull<u8>, &[Option<Region>]) {
        match self {
            Self::Pooled(pooled) => (pooled.buffer().mapping.start(), &pooled.buffer().regions),
            Self::Caller(target) => (target.memory.cast(), &target.regions),
        }
    }
}

/// The buffer of one fetch, while reads fill it.
pub(crate) struct Landing {
    memory: Arc<Memory>,
    len: usize,
}

/// A buffer that no read refers to any more.
pub(crate) enum Landed {
    Batch(Batch),
    Caller(Deferred<Target>),
}

impl Landing {
    /// A warm buffer from the pool, if one fits. Never slow.
    pub fn reuse(pool: &Arc<Pool>, len: usize) -> Option<Self> {
        pool.reuse(len).map(|pooled| Self { memory: Arc::new(Memory::Pooled(pooled)), len })
    }

    /// A new buffer. Slow if a rail registers it.
    pub fn allocate(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        Ok(Self { memory: Arc::new(Memory::Pooled(pool.allocate(len)?)), len })
    }

    /// The first `len` bytes of the caller's buffer. Slow if a rail registers it.
    pub fn in_target(pool: &Pool, mut target: Target, len: usize) -> Result<Self, (Error, Target)> {
        assert!(len <= target.len());
        let memory = NonNull::slice_from_raw_parts(target.memory.cast(), len);
        // SAFETY: the memory is writable, and the target drops its regions first.
        match unsafe { pool.registrars().landing(memory) } {
            Ok(regions) => {
                (target.regions, target.filled) = (regions, len);
                Ok(Self { memory: Arc::new(Memory::Caller(Deferred::new(target))), len })
            }
            Err(error) => Err((error, target)),
        }
    }

    /// The part that one read on `rail` fills. Chunks that are alive together must not overlap.
    pub fn chunk(&self, range: Range<usize>, rail: usize) -> Chunk {
        assert!(range.start <= range.end && range.end <= self.len);
        Chunk { memory: self.memory.clone(), range, rail }
    }

    /// The filled buffer, or `None` if a read still refers to it.
    pub fn finish(self) -> Option<Landed> {
        Some(match Arc::into_inner(self.memory)? {
            Memory::Caller(target) => Landed::Caller(target),
            Memory::Pooled(pooled) => {
                let start = pooled.buffer().mapping.start();
                // SAFETY: mapped pages are initialised, and no chunk is left to write to them.
                Landed::Batch(unsafe { Batch::new(start, self.len, Storage::Pooled(pooled)) })
            }
        })
    }
}

/// The target of one read. A NIC keeps it until the read can write no more, or else leaks it.
pub(crate) struct Chunk {
    memory: Arc<Memory>,
    range: Range<usize>,
    rail: usize,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Valid for writes of [`len`](Self::len) bytes while the chunk lives.
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: `Landing::chunk` checked that the range is within the buffer.
        unsafe { self.memory.parts().0.add(self.range.start) }
    }

    /// The rail's descriptor for this memory, or 0 if it needs none.
    pub fn descriptor(&self) -> usize {
        let region = self.memory.parts().1.get(self.rail).and_then(Option::as_ref);
        region.map_or(0, |region| region.descriptor)
    }

    /// The bytes, for a NIC that fills them in software.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised and alive, and no other chunk overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.start().as_ptr(), self.len()) }
    }
}
