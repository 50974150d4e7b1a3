//! Where a fetch's result waits for its caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::key::{Key, Rank};
use crate::lock;
use crate::memory::{Batch, Deferred, Target, defer};
use crate::request::Request;

#[derive(Default)]
struct State {
    result: Option<Result<Batch>>,
    /// The caller's buffer, whenever no read refers to it.
    target: Option<Deferred<Target>>,
    waker: Option<Waker>,
    sleepers: usize,
}

#[derive(Default)]
pub(crate) struct Slot {
    ready: AtomicBool,
    state: Mutex<State>,
    resolved: Condvar,
}

impl Slot {
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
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

    pub(super) fn set_waker(&self, waker: &Waker) {
        if !self.is_ready() {
            let waker = waker.clone();
            // Bound to a name, so that the earlier waker is dropped after the guard.
            let _earlier = lock(&self.state).waker.replace(waker);
        }
    }

    pub(super) fn take(&self) -> Result<Batch> {
        let result = lock(&self.state).result.take();
        result.unwrap_or_else(|| Err(Error::invalid("the fetch's result was already taken")))
    }

    pub(super) fn take_target(&self) -> Option<Target> {
        lock(&self.state).target.take().map(Deferred::into_inner)
    }

    pub fn set(&self, result: Result<Batch>) {
        let mut state = lock(&self.state);
        state.result = Some(result);
        self.ready.store(true, Ordering::Release);
        let (waker, sleepers) = (state.waker.take(), state.sleepers);
        drop(state);
        if sleepers > 0 {
            self.resolved.notify_all();
        }
        if let Some(waker) = waker {
            defer(move || waker.wake());
        }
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
        let slot = Arc::new(Slot { state, ..Slot::default() });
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
    pub(crate) fn fill_target(&self, batch: Batch) -> Result<Batch> {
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
