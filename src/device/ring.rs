//! The pinned host memory that every copy to or from a GPU passes through.
//!
//! A slot is taken for one block's copy, and never across a wait for a peer or for the caller's
//! stream, so neither can hold up other transfers. Slots are made when first needed and never
//! freed, because unpinning waits for every kernel on the GPU.

use std::sync::{Condvar, Mutex, PoisonError};

use super::gpu::Gpu;
use crate::error::Result;
use crate::lock;
use crate::memory::BatchMut;

/// The bytes of one slot.
pub(super) const BLOCK_LEN: usize = 4 << 20;
pub(super) const SLOTS: usize = 12;

struct Ring {
    idle: Vec<BatchMut>,
    taken: usize,
}

static RING: Mutex<Ring> = Mutex::new(Ring { idle: Vec::new(), taken: 0 });
static HAS_ROOM: Condvar = Condvar::new();

/// The right to one slot, and its memory once it has any.
struct Slot(Option<BatchMut>);

impl Slot {
    fn take() -> Self {
        let ring = HAS_ROOM.wait_while(lock(&RING), |ring| ring.taken == SLOTS);
        let mut ring = ring.unwrap_or_else(PoisonError::into_inner);
        ring.taken += 1;
        Self(ring.idle.pop())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut ring = lock(&RING);
        ring.taken -= 1;
        ring.idle.extend(self.0.take());
        drop(ring);
        HAS_ROOM.notify_one();
    }
}

/// Lends `len` bytes, at most [`BLOCK_LEN`], that are pinned for `gpu`.
pub(super) fn with_slot(
    gpu: &dyn Gpu,
    len: usize,
    work: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut slot = Slot::take();
    let pages = match &mut slot.0 {
        Some(pages) => pages,
        none => none.insert(BatchMut::zeroed(BLOCK_LEN)?),
    };
    // SAFETY: a batch of this length has pages of its own, and the ring keeps it.
    unsafe { gpu.pin(pages) }?;
    work(&mut pages[..len])
}
