//! Memory that is kept warm and registered between fetches: receive buffers, above all.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::allocations::Allocations;
use super::deferred::Deferred;
use super::mapping::Mapping;
use super::slabs::{Slabs, Slot};
use super::{Regions, Registrars};
use crate::error::Result;
use crate::fork::Origin;
use crate::lock;

/// Buffers in use and in the pool together stay within this much of the most ever in use.
const SLACK: usize = 16 << 20;
/// Bounds the search for a buffer that fits.
const MAX_IDLE: usize = 1024;

pub(super) struct Buffer {
    // Declared first, so deregistered before the pages go.
    pub regions: Regions,
    pub mapping: Mapping,
}

#[derive(Default)]
struct State {
    /// Oldest first, each with the pool's age when it came back.
    idle: VecDeque<(Duration, Deferred<Buffer>)>,
    idle_bytes: usize,
    used_bytes: usize,
    /// The part of the buffers in use that their batches do not need. It stays within `SLACK`.
    excess_bytes: usize,
    peak_bytes: usize,
    age: Duration,
    /// Buffers taken before the last `clear` do not come back.
    epoch: u64,
}

impl State {
    /// Removes the oldest buffers while `excess` holds. The caller frees them outside the lock.
    fn evict(&mut self, excess: impl Fn(&Self, Duration) -> bool) -> Vec<Deferred<Buffer>> {
        let mut evicted = Vec::new();
        while self.idle.front().is_some_and(|(since, _)| excess(self, *since)) {
            let (_, buffer) = self.idle.pop_front().expect("just seen");
            self.idle_bytes -= buffer.mapping.len();
            evicted.push(buffer);
        }
        evicted
    }
}

pub(crate) struct Pool {
    registrars: Registrars,
    state: Mutex<State>,
    slabs: Slabs,
    pub(super) allocations: Allocations,
    origin: Origin,
}

impl Pool {
    pub fn new(registrars: Registrars) -> Arc<Self> {
        let (state, slabs, allocations) = Default::default();
        Arc::new(Self { registrars, state, slabs, allocations, origin: Origin::here() })
    }

    pub fn registrars(&self) -> &Registrars {
        &self.registrars
    }

    /// A used buffer that fits `len` closely, with whatever it held before.
    pub(super) fn reuse(self: &Arc<Self>, len: usize) -> Option<Pooled> {
        let mut state = lock(&self.state);
        let excess = (len / 32).min(SLACK.saturating_sub(state.excess_bytes));
        let fits = len..=len + excess + rustix::param::page_size();
        let at = state.idle.iter().rposition(|(_, buffer)| fits.contains(&buffer.mapping.len()))?;
        let (_, buffer) = state.idle.remove(at)?;
        state.idle_bytes -= buffer.mapping.len();
        Some(self.lend(&mut state, buffer, len))
    }

    /// A new buffer, which takes the place of idle ones that fit nothing.
    pub(super) fn allocate(self: &Arc<Self>, len: usize) -> Result<Pooled> {
        let evicted = lock(&self.state).evict(|state, _| {
            let used = state.used_bytes + len;
            used + state.idle_bytes > state.peak_bytes.max(used) + SLACK
        });
        drop(evicted);
        let buffer = self.making_room(|| self.register(len))?;
        Ok(self.lend(&mut lock(&self.state), Deferred::new(buffer), len))
    }

    /// If `register` fails, tries it again without what is idle, which counts as locked memory too.
    pub(super) fn making_room<T>(&self, mut register: impl FnMut() -> Result<T>) -> Result<T> {
        register().or_else(|_| {
            let evicted = lock(&self.state).evict(|_, _| true);
            // Now, even under the engine's lock, or the second try has no more room.
            evicted.into_iter().for_each(|buffer| drop(buffer.into_inner()));
            self.slabs.shrink(None, Duration::ZERO);
            self.allocations.deregister();
            register()
        })
    }

    /// See [`Slabs::filled`].
    pub(super) fn slot(&self, len: usize, fill: impl Fn(&mut [u8])) -> Result<Slot> {
        self.making_room(|| self.slabs.filled(&self.registrars, len, &fill))
    }

    /// A used buffer if one fits, and otherwise a new one.
    pub(super) fn take(self: &Arc<Self>, len: usize) -> Result<Pooled> {
        self.reuse(len).map_or_else(|| self.allocate(len), Ok)
    }

    fn register(&self, len: usize) -> Result<Buffer> {
        let mapping = Mapping::anonymous(len)?;
        let memory = NonNull::slice_from_raw_parts(mapping.start(), mapping.len());
        // SAFETY: the mapping is writable, and `Buffer` drops the regions first.
        let regions = unsafe { self.registrars.landing(memory) }?;
        Ok(Buffer { regions, mapping })
    }

    fn lend(self: &Arc<Self>, state: &mut State, buffer: Deferred<Buffer>, len: usize) -> Pooled {
        let excess = buffer.mapping.len() - len;
        state.excess_bytes += excess;
        state.used_bytes += buffer.mapping.len();
        state.peak_bytes = state.peak_bytes.max(state.used_bytes);
        Pooled { buffer: Some(buffer), pool: Arc::downgrade(self), epoch: state.epoch, excess }
    }

    /// Moves the pool's clock to `age`, and frees the buffers unused for `limit`.
    pub fn shrink(&self, age: Duration, limit: Duration) {
        self.slabs.shrink(Some(age), limit);
        let mut state = lock(&self.state);
        state.age = age;
        let evicted = state.evict(|_, since| age.saturating_sub(since) >= limit);
        if !evicted.is_empty() {
            state.peak_bytes = state.used_bytes + state.idle_bytes;
        }
        drop(state);
    }

    /// Frees every idle buffer now, and each buffer in use when it is dropped.
    pub fn clear(&self) {
        self.slabs.shrink(None, Duration::ZERO);
        self.allocations.deregister();
        let mut state = lock(&self.state);
        let _evicted = state.evict(|_, _| true);
        state.peak_bytes = state.used_bytes;
        state.epoch += 1;
        drop(state);
    }

    pub fn idle_bytes(&self) -> u64 {
        (self.slabs.idle_bytes() + lock(&self.state).idle_bytes) as u64
    }
}

/// A buffer that returns to its pool when dropped.
pub(super) struct Pooled {
    buffer: Option<Deferred<Buffer>>,
    pool: Weak<Pool>,
    epoch: u64,
    excess: usize,
}

impl Pooled {
    /// Has the buffer go back to the system instead.
    pub fn never_return(&mut self) {
        self.epoch = u64::MAX;
    }

    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("present until dropped")
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        if !pool.origin.is_here() {
            // In a forked child, a thread that no longer exists may hold the lock, and the
            // registrations are the parent's.
            return std::mem::forget((self.buffer.take(), pool));
        }
        let len = self.buffer().mapping.len();
        let mut state = lock(&pool.state);
        state.used_bytes -= len;
        state.excess_bytes -= self.excess;
        if state.epoch == self.epoch && state.idle.len() < MAX_IDLE {
            let age = state.age;
            state.idle.extend(self.buffer.take().map(|buffer| (age, buffer)));
            state.idle_bytes += len;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_buffer_is_reused_until_it_has_idled_too_long() {
        let pool = Pool::new(Registrars::default());
        let start = pool.allocate(MIB).unwrap().buffer().mapping.start();
        assert!(pool.reuse(MIB / 2).is_none());
        assert_eq!(pool.reuse(MIB).unwrap().buffer().mapping.start(), start);
        pool.shrink(Duration::from_secs(1), Duration::from_secs(2));
        assert_eq!(pool.idle_bytes(), MIB as u64);
        pool.shrink(Duration::from_secs(2), Duration::from_secs(2));
        assert_eq!(pool.idle_bytes(), 0);
    }

    #[test]
    fn changing_sizes_do_not_pile_up() {
        let pool = Pool::new(Registrars::default());
        for size in 1..=20 {
            drop(pool.allocate(size * 10 * MIB).unwrap());
            assert!(pool.idle_bytes() as usize <= size * 10 * MIB + SLACK);
        }
    }

    #[test]
    fn reused_buffers_together_exceed_their_batches_by_little() {
        let pool = Pool::new(Registrars::default());
        drop([(); 2].map(|()| pool.allocate(1024 * MIB).unwrap()));
        let first = pool.reuse(1014 * MIB);
        assert!(first.is_some() && pool.reuse(1014 * MIB).is_none());
        drop(first);
        assert!(pool.reuse(1014 * MIB).is_some());
    }

    #[test]
    fn a_buffer_in_use_during_clear_is_freed_when_dropped() {
        let pool = Pool::new(Registrars::default());
        let buffer = pool.allocate(MIB).unwrap();
        pool.clear();
        drop(buffer);
        assert_eq!(pool.idle_bytes(), 0);
    }
}
