//! Batches and packs that peers can read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::slabs::Slot;
use super::{Batch, Pool, Regions, Remote};
use crate::error::Result;

/// A batch that peers can read on every rail.
pub(crate) struct Exposed {
    // Declared first, so deregistered before the batch is freed.
    regions: Regions,
    /// The same bytes, for the rails that have no region.
    slot: Option<Arc<Slot>>,
    batch: Batch,
    discarded: AtomicBool,
}

/// Lends a slot's bytes to a batch.
struct InSlot(Arc<Slot>);

impl AsRef<[u8]> for InSlot {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl Exposed {
    /// Slow if a rail registers it.
    pub fn new(batch: Batch, pool: &Pool) -> Result<Self> {
        let is_copied = pool.registrars().cost().is_some_and(|it| batch.len() <= it.copies_up_to);
        let slot = is_copied.then(|| pool.slot(batch.len(), |slot| slot.copy_from_slice(&batch)));
        let slot = slot.transpose()?.map(Arc::new);
        Self::with_slot(batch, slot, pool)
    }

    /// `len` new bytes, all of which `fill` must write.
    pub fn filled(pool: &Arc<Pool>, len: usize, fill: impl Fn(&mut [u8])) -> Result<Self> {
        if pool.registrars().cost().is_none() {
            let batch = pool.filled(len, |bytes| {
                fill(bytes);
                Ok(())
            })?;
            return Self::with_slot(batch, None, pool);
        }
        let slot = Arc::new(pool.slot(len, fill)?);
        Self::with_slot(Batch::from_owner(InSlot(slot.clone())), Some(slot), pool)
    }

    fn with_slot(batch: Batch, slot: Option<Arc<Slot>>, pool: &Pool) -> Result<Self> {
        // SAFETY: `Self` drops the regions before the batch.
        let regions = pool.making_room(|| unsafe {
            pool.registrars().expose(&batch, |it| slot.is_none() || it.cost().is_none())
        })?;
        Ok(Self { regions, slot, batch, discarded: AtomicBool::new(false) })
    }

    pub fn remote(&self, rail: usize) -> Option<Remote> {
        self.regions.remote(rail).or_else(|| self.slot.as_ref()?.remote(rail))
    }

    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn len(&self) -> usize {
        self.batch.len()
    }

    /// Whether nothing but this value, which lends the bytes to no one, still refers to them.
    pub fn is_unused(&self) -> bool {
        self.batch.is_unique()
    }

    pub fn can_discard(&self) -> bool {
        self.is_unused() && !self.discarded.load(Ordering::Relaxed)
    }

    /// Frees the pages of a batch that a NIC may still be sending to a reader who lost its pin.
    pub fn discard(&self) {
        if self.batch.is_unique() && !self.discarded.swap(true, Ordering::AcqRel) {
            // SAFETY: ours is the only handle, and a relay clones it only when it is new. The same-host NIC
            // can still make one from its weak handle, but only to pass the range to the kernel.
            unsafe { self.batch.discard() }
        }
    }
}
