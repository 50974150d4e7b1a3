//! Copying to and from an attempt's buffer on another thread, without keeping it from its caller.

use std::sync::{Arc, PoisonError, RwLock};

use super::landing::Memory;

/// The most that is copied before the buffer can be taken away.
const STEP: usize = 256 << 10;

/// A way into a [`Landing`](super::Landing), until that is finished.
#[derive(Clone)]
pub(crate) struct Tap(Arc<RwLock<Option<Arc<Memory>>>>);

impl Tap {
    pub(super) fn new(memory: Arc<Memory>) -> Self {
        Self(Arc::new(RwLock::new(Some(memory))))
    }

    /// Waits only for the steps that are under way.
    pub(super) fn close(&self) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// Calls `copy` with the offset and the length of each contiguous step. `false` if it closed first.
    fn in_steps(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&Arc<Memory>, usize, usize),
    ) -> bool {
        let mut done = 0;
        while done < len {
            let memory = self.0.read().unwrap_or_else(PoisonError::into_inner);
            let Some(memory) = &*memory else { return false };
            let step = memory.contiguous_from(offset + done).min(len - done).min(STEP);
            copy(memory, done, step);
            done += step;
        }
        true
    }

    /// # Panics
    /// If anything else is using those bytes.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        self.in_steps(offset, bytes.len(), |memory, at, len| {
            let mut chunk = memory.chunk(offset + at..offset + at + len, 0);
            chunk.bytes().copy_from_slice(&bytes[at..][..len]);
        })
    }

    /// # Panics
    /// If anything is writing to those bytes.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> bool {
        self.in_steps(offset, bytes.len(), |memory, at, len| {
            memory.copy_to(offset + at, &mut bytes[at..][..len]);
        })
    }
}
