//! The memory that a transport has allocated for the program, and its registrations as a destination.
//!
//! A registration holds the pages that were at an address when it was made. Only for memory of our
//! own do we know that the same pages are still there, so only that is registered once for many fetches.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use super::{Regions, Registrars};
use crate::fork::{self, Origin};
use crate::lock;

struct Allocation {
    len: usize,
    registered: Mutex<Option<Registered>>,
}

struct Registered {
    /// The count of forks before it, since a fork may give the memory other pages.
    forks: u64,
    /// `None` if it failed, which takes as long to find out again.
    regions: Option<Arc<Regions>>,
}

/// By address.
type Table = Mutex<BTreeMap<usize, Arc<Allocation>>>;

#[derive(Default)]
pub(super) struct Allocations(Arc<Table>);

/// An allocation's entry. It must be dropped before the memory moves, goes or gets other pages.
pub(super) struct Listing {
    table: Weak<Table>,
    address: usize,
    origin: Origin,
}

impl Allocations {
    pub fn list(&self, memory: &[u8]) -> Listing {
        let (address, len) = (memory.as_ptr().addr(), memory.len());
        lock(&self.0).insert(address, Arc::new(Allocation { len, registered: Mutex::default() }));
        Listing { table: Arc::downgrade(&self.0), address, origin: Origin::here() }
    }

    /// Registrations that cover `memory`, if it lies in an allocation. Slow the first time, when it
    /// registers the whole allocation if that has at most `longest` bytes.
    ///
    /// # Safety
    /// The memory must stay lent until the result is dropped.
    pub unsafe fn regions(
        &self,
        registrars: &Registrars,
        memory: NonNull<[u8]>,
        longest: usize,
    ) -> Option<Arc<Regions>> {
        let address = memory.addr().get();
        let (offset, allocation) = {
            let table = lock(&self.0);
            let (start, found) = table.range(..=address).next_back()?;
            (address - start + memory.len() <= found.len)
                .then(|| (address - start, found.clone()))?
        };
        let (mut registered, forks) = (lock(&allocation.registered), fork::count());
        registered.take_if(|it| it.forks != forks);
        if registered.is_none() && allocation.len <= longest {
            // SAFETY: the allocation starts there. It is writable, and its listing goes before it.
            let made = unsafe {
                let start = memory.cast::<u8>().sub(offset);
                registrars.landing(NonNull::slice_from_raw_parts(start, allocation.len))
            };
            *registered = Some(Registered { forks, regions: made.ok().map(Arc::new) });
        }
        registered.as_ref()?.regions.clone()
    }

    /// Lets go of every registration. One that a fetch is using lasts until that ends.
    pub fn deregister(&self) {
        let take = |it: &Arc<Allocation>| it.registered.try_lock().ok()?.take();
        let _freed_unlocked = Vec::from_iter(lock(&self.0).values().filter_map(take));
    }
}

impl Listing {
    /// Drops the entry, and gives the way to make another once the memory has changed.
    pub fn suspend(self) -> Option<Allocations> {
        self.table.upgrade().filter(|_| self.origin.is_here()).map(Allocations)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if let Some(table) = self.table.upgrade().filter(|_| self.origin.is_here()) {
            let _freed_unlocked = lock(&table).remove(&self.address);
        }
    }
}
