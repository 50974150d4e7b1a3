//! Where a fetch's result waits for its caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Instant;

use super::Wakers;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Origin;
use crate::key::{Key, Rank};
use crate::lock;
use crate::memory::{Batch, Deferred, Target};
use crate::request::Request;

#[derive(Default)]
struct State {
    result: Option<Result<Batch>>,
    /// The caller's buffer, whenever no read refers to it.
    target: Option<Deferred<Target>>,
    wakers: Wakers,
    sleepers: usize,
}

pub(crate) struct Slot {
    ready: AtomicBool,
    state: Mutex<State>,
    resolved: Condvar,
    origin: Origin,
}

impl Slot {
    /// In a forked child, nothing more will come.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire) || !self.origin.is_here()
    }

    /// `None` in a forked child, if a thread that no longer exists has the lock.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        if self.origin.is_here() { Some(lock(&self.state)) } else { self.state.try_lock().ok() }
    }

    /// Sleeps until the slot is resolved or `until` has passed.
    pub fn sleep(&self, until: Option<Instant>) {
        let mut state = lock(&self.state);
        state.sleepers += 1;
        let pending = |_: &mut State| !self.is_ready();
        state = match until.map(|until| until.saturating_duration_since(Instant::now())) {
            None => {
                self.resolved.wait_while(state, pending).unwrap_or_else(PoisonError::into_inner)
            }
            Some(left) => {
                let woken = self.resolved.wait_timeout_while(state, left, pending);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
        };
        state.sleepers -= 1;
    }

    /// Wakes `waker` when the slot is resolved. If it `is_only_one`, earlier wakers are forgotten.
    pub(super) fn add_waker(&self, waker: &Waker, is_only_one: bool) {
        if !self.is_ready() {
            let mut state = lock(&self.state);
            let _dropped_unlocked = is_only_one.then(|| std::mem::take(&mut state.wakers));
            state.wakers.add(waker);
            drop(state);
        }
    }

    pub(super) fn take(&self) -> Result<Batch> {
        self.state().and_then(|mut state| state.result.take()).unwrap_or_else(|| {
            self.origin.check()?;
            Err(Error::invalid("the fetch's result was already taken"))
        })
    }

    pub(super) fn take_target(&self) -> Option<Target> {
        self.state()?.target.take().map(Deferred::into_inner)
    }

    fn set(&self, result: Result<Batch>) {
        let Some(mut state) = self.state() else { return };
        state.result = Some(result);
        self.ready.store(true, Ordering::Release);
        let wakers = (!state.wakers.is_empty()).then(|| std::mem::take(&mut state.wakers));
        let sleepers = state.sleepers;
        drop(state);
        if sleepers > 0 {
            self.resolved.notify_all();
        }
        wakers.into_iter().for_each(Wakers::wake_all);
    }
}

/// A backend's end of a [`Fetch`](crate::Fetch). Dropping it unresolved fails the fetch.
pub struct Resolver {
    slot: Arc<Slot>,
    owner: Rank,
    key: Key,
    has_target: bool,
}

impl Resolver {
    pub(super) fn new(request: &mut Request) -> Self {
        let has_target = request.target.is_some();
        let state = Mutex::new(State { target: request.target.take(), ..State::default() });
        let (ready, resolved) = Default::default();
        let slot = Arc::new(Slot { ready, state, resolved, origin: Origin::here() });
        Self { slot, owner: request.owner, key: request.key.clone(), has_target }
    }

    pub(super) fn slot(&self) -> Arc<Slot> {
        self.slot.clone()
    }

    /// Ends the fetch. Bytes are copied into the caller's buffer if it handed one over, and an
    /// error is given the request's owner and key.
    pub fn resolve(self, result: Result<Batch>) {
        self.set(result.and_then(|batch| self.fill_target(batch)));
    }

    /// Copies `batch` into the caller's buffer, if there is one, and gives the result to set.
    fn fill_target(&self, batch: Batch) -> Result<Batch> {
        let Some(mut target) = self.take_target() else { return Ok(batch) };
        let copied = target.bytes().get_mut(..batch.len()).map(|to| to.copy_from_slice(&batch));
        target.filled = batch.len();
        self.return_target(target);
        copied.ok_or_else(|| Error::new(ErrorKind::TooLarge, "the buffer is too small"))?;
        Ok(Batch::default().with_meta(batch.meta()))
    }

    pub(crate) fn owner(&self) -> Rank {
        self.owner
    }

    pub(crate) fn key(&self) -> &Key {
        &self.key
    }

    /// Ends the fetch without touching the caller's buffer.
    pub(crate) fn set(&self, result: Result<Batch>) {
        self.slot
            .set(result.map_err(|error| error.with_peer(self.owner).with_key(self.key.clone())));
    }

    /// Whether the caller handed over a buffer, wherever that is now.
    pub(crate) fn has_target(&self) -> bool {
        self.has_target
    }

    /// False while the caller's buffer is lent out, since no other can take its place.
    pub(crate) fn can_restart(&self) -> bool {
        !self.has_target || lock(&self.slot.state).target.is_some()
    }

    pub(crate) fn take_target(&self) -> Option<Target> {
        self.has_target.then(|| self.slot.take_target()).flatten()
    }

    pub(crate) fn return_target(&self, target: Target) {
        lock(&self.slot.state).target = Some(Deferred::new(target));
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        if !self.slot.is_ready() {
            self.set(Err(Error::new(ErrorKind::Failed, "the backend gave up the fetch")));
        }
    }
}
