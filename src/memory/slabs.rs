//! Memory that peers can read, registered once for many short batches and packs.
//!
//! Where a registration is costly, a copy into a slot here takes its place. A slot's next user may
//! write while a read whose pin has lapsed is under way, and that reader discards what it got.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::batch::Storage;
use super::deferred::Deferred;
use super::mapping::Mapping;
use super::{Batch, Regions, Registrars, Remote};
use crate::error::Result;
use crate::fork::Origin;
use crate::lock;

/// A new slab doubles the room for its slots' length, within these bounds. One slot in use keeps
/// a whole slab.
const SHORTEST_SLAB: usize = 1 << 20;
const LONGEST_SLAB: usize = 4 << 20;

/// Slots of one length, in one registration for each rail.
struct Slab {
    // Declared first, so deregistered before the pages go.
    regions: Regions,
    start: NonNull<u8>,
    /// Keeps the pages. Slots change them, so it is never read as a batch.
    memory: Batch,
}

// SAFETY: `memory` keeps the bytes, and only slots, which never overlap, reach them.
unsafe impl Send for Slab {}
// SAFETY: as above.
unsafe impl Sync for Slab {}

struct Shelf {
    slab: Arc<Deferred<Slab>>,
    /// The offsets of the slots that nobody has.
    free: Vec<usize>,
    /// The age when a slot last came back.
    freed_at: Duration,
}

impl Shelf {
    fn is_unused(&self, slot_len: usize) -> bool {
        self.free.len() * slot_len == self.slab.memory.len()
    }
}

#[derive(Default)]
struct State {
    /// By the length of their slots, which is a power of two. Oldest first.
    shelves: BTreeMap<usize, Vec<Shelf>>,
    age: Duration,
}

#[derive(Default)]
pub(super) struct Slabs(Arc<Mutex<State>>);

impl Slabs {
    /// A slot of `len` bytes, all of which `fill` must write. Slow if it needs a new slab.
    pub fn filled(
        &self,
        registrars: &Registrars,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Slot> {
        let slot_len = len.next_power_of_two();
        let (slab, offset) = match self.take(slot_len) {
            Ok(free) => free,
            // A limit on locked memory may still allow one slot.
            Err(so_far) => self
                .grow(
                    registrars,
                    slot_len,
                    so_far.next_power_of_two().clamp(SHORTEST_SLAB, LONGEST_SLAB),
                )
                .or_else(|_| self.grow(registrars, slot_len, 0))?,
        };
        let slot =
            Slot { slab, offset, len, state: Arc::downgrade(&self.0), origin: Origin::here() };
        // SAFETY: the slot is within the slab, and nothing else has it.
        fill(unsafe { std::slice::from_raw_parts_mut(slot.start().as_ptr(), len) });
        Ok(slot)
    }

    /// A free slot, or else the length of all the slabs that have such slots.
    fn take(&self, slot_len: usize) -> Result<(Arc<Deferred<Slab>>, usize), usize> {
        let mut state = lock(&self.0);
        let shelves = state.shelves.entry(slot_len).or_default();
        let free = shelves.iter_mut().find_map(|it| it.free.pop().map(|at| (it.slab.clone(), at)));
        free.ok_or_else(|| shelves.iter().map(|shelf| shelf.slab.memory.len()).sum())
    }

    fn grow(
        &self,
        registrars: &Registrars,
        slot_len: usize,
        len: usize,
    ) -> Result<(Arc<Deferred<Slab>>, usize)> {
        let len = len.max(slot_len);
        let mapping = Mapping::anonymous(len)?;
        let start = mapping.start();
        // SAFETY: mapped pages are initialised, and only registrars see this batch.
        let memory = unsafe { Batch::new(start, len, Storage::Mapped(mapping)) };
        // SAFETY: the slab drops the regions first.
        let regions = unsafe { registrars.expose(&memory, |it| it.cost().is_some()) }?;
        let slab = Arc::new(Deferred::new(Slab { regions, start, memory }));
        let free = (1..len / slot_len).rev().map(|index| index * slot_len).collect();
        let shelf = Shelf { slab: slab.clone(), free, freed_at: Duration::ZERO };
        lock(&self.0).shelves.entry(slot_len).or_default().push(shelf);
        Ok((slab, 0))
    }

    /// Moves the clock to `age`, if one is given, and frees the slabs that have been unused for `limit`.
    pub fn shrink(&self, age: Option<Duration>, limit: Duration) {
        let mut state = lock(&self.0);
        state.age = age.unwrap_or(state.age);
        let (age, mut freed) = (state.age, Vec::new());
        for (&slot_len, shelves) in &mut state.shelves {
            let is_stale = |it: &mut Shelf| it.is_unused(slot_len) && age - it.freed_at >= limit;
            freed.extend(shelves.extract_if(.., is_stale));
        }
        drop(state);
    }

    /// Those of the free slots.
    pub fn idle_bytes(&self) -> usize {
        let free = |all: &[Shelf]| all.iter().map(|shelf| shelf.free.len()).sum::<usize>();
        lock(&self.0).shelves.iter().map(|(slot_len, all)| slot_len * free(all)).sum()
    }
}

/// Bytes that peers can read on every costly rail, until this is dropped.
pub(super) struct Slot {
    slab: Arc<Deferred<Slab>>,
    offset: usize,
    len: usize,
    state: std::sync::Weak<Mutex<State>>,
    origin: Origin,
}

impl Slot {
    fn start(&self) -> NonNull<u8> {
        // SAFETY: the offset is within the slab.
        unsafe { self.slab.start.add(self.offset) }
    }

    pub fn remote(&self, rail: usize) -> Option<Remote> {
        let Remote { address, key } = self.slab.regions.remote(rail)?;
        Some(Remote { address: address + self.offset as u64, key })
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the slab keeps the bytes, and nothing writes them while the slot lives.
        unsafe { std::slice::from_raw_parts(self.start().as_ptr(), self.len) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        let Some(state) = self.state.upgrade().filter(|_| self.origin.is_here()) else { return };
        let State { shelves, age } = &mut *lock(&state);
        let mut shelves = shelves.get_mut(&self.len.next_power_of_two()).into_iter().flatten();
        let shelf = shelves.find(|it| Arc::ptr_eq(&it.slab, &self.slab)).expect("it is in use");
        shelf.free.push(self.offset);
        shelf.freed_at = *age;
    }
}
