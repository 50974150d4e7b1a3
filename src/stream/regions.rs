//! The batches that peers may read, by memory key.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::lock;
use crate::memory::{Batch, Region, Registrar, Remote, WeakBatch};

#[derive(Clone, Default)]
pub(super) struct Regions(Arc<Mutex<FxHashMap<u64, WeakBatch>>>);

impl Regions {
    /// The whole batch that has `len` bytes at `source`, if it is registered.
    pub fn find(&self, source: Remote, len: u64) -> Option<Batch> {
        let batch = lock(&self.0).get(&source.key)?.upgrade()?;
        (source.address.checked_add(len)? <= batch.len() as u64).then_some(batch)
    }
}

struct Registration {
    regions: Regions,
    key: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.regions.0).remove(&self.key);
    }
}

#[allow(unsafe_code, reason = "the trait's signatures; nothing here relies on their contracts")]
impl Registrar for Regions {
    unsafe fn expose(&self, batch: &Batch) -> Result<Region> {
        loop {
            let key = u64::from_ne_bytes(crate::random()?);
            if let std::collections::hash_map::Entry::Vacant(free) = lock(&self.0).entry(key) {
                free.insert(batch.downgrade());
                let _guard = Box::new(Registration { regions: self.clone(), key });
                return Ok(Region { remote: Remote { address: 0, key }, descriptor: 0, _guard });
            }
        }
    }

    fn registers_landings(&self) -> bool {
        false
    }

    unsafe fn landing(&self, _: NonNull<[u8]>) -> Result<Region> {
        Ok(Region { remote: Remote::default(), descriptor: 0, _guard: Box::new(()) })
    }
}
