//! Registration: telling a NIC about memory.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Batch;
use crate::error::Result;

/// Where a reader finds a byte: its address as the provider counts, and the memory key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u64,
}

/// Registered memory. Dropping it, on any thread and even after the NIC has closed, deregisters.
pub(crate) struct Region {
    /// The first byte, for readers. Unused in a landing region.
    pub remote: Remote,
    /// The provider's descriptor for local operations, as an exposed address.
    pub descriptor: usize,
    pub _guard: Box<dyn Send + Sync>,
}

/// The half of a NIC that registers memory. It is called without the engine's lock.
pub(crate) trait Registrar: Send + Sync {
    /// Lets peers read `batch`, which is not empty. The registrar keeps no strong handle to it.
    ///
    /// # Safety
    /// The batch must outlive the region.
    unsafe fn expose(&self, batch: &Batch) -> Result<Region>;

    /// Whether reads can land only in memory from [`landing`](Self::landing).
    fn registers_landings(&self) -> bool;

    /// Whether every read pins the batch's pages anew.
    fn pins_each_read(&self) -> bool {
        false
    }

    /// Lets this NIC's reads land in `memory`, which is not empty.
    ///
    /// # Safety
    /// The memory must be writable, and outlive the region.
    unsafe fn landing(&self, memory: NonNull<[u8]>) -> Result<Region>;
}

/// One entry per rail. A rail that never reads has no registrar.
#[derive(Clone, Default)]
pub(crate) struct Registrars(pub Arc<[Option<Arc<dyn Registrar>>]>);

impl Registrars {
    pub fn register_landings(&self) -> bool {
        self.0.iter().flatten().any(|registrar| registrar.registers_landings())
    }

    pub fn pin_each_read(&self) -> bool {
        self.0.iter().flatten().any(|registrar| registrar.pins_each_read())
    }

    /// # Safety
    /// As for [`Registrar::landing`].
    pub(super) unsafe fn landing(&self, memory: NonNull<[u8]>) -> Result<Vec<Option<Region>>> {
        let register = |registrar: &Option<Arc<dyn Registrar>>| {
            let registrar = registrar.as_ref().filter(|registrar| registrar.registers_landings());
            // SAFETY: passed on from the caller.
            registrar.map(|registrar| unsafe { registrar.landing(memory) }).transpose()
        };
        self.0.iter().map(register).collect()
    }
}

/// A batch that peers can read on every rail.
pub(crate) struct Exposed {
    // Declared first, so deregistered before the batch is freed.
    regions: Vec<Option<Region>>,
    batch: Batch,
    discarded: AtomicBool,
}

impl Exposed {
    pub fn new(batch: Batch, registrars: &Registrars) -> Result<Self> {
        let expose = |registrar: &Option<Arc<dyn Registrar>>| {
            // SAFETY: the regions are dropped before the batch, here on failure and later by `Self`.
            registrar.as_ref().map(|registrar| unsafe { registrar.expose(&batch) }).transpose()
        };
        let regions = registrars.0.iter().map(expose).collect::<Result<_>>()?;
        Ok(Self { regions, batch, discarded: AtomicBool::new(false) })
    }

    pub fn remote(&self, rail: usize) -> Option<Remote> {
        self.regions.get(rail)?.as_ref().map(|region| region.remote)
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
            // SAFETY: ours is the only handle, and `Exposed` gives it to no one. The same-host NIC
            // can still make one from its weak handle, but only to pass the range to the kernel.
            unsafe { self.batch.discard() }
        }
    }
}
