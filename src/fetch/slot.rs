//! Where a value waits for the caller: a fetch's result, or the buffers that it lent.
//!
//! `tests/handover` compiles this file a second time, with loom's types as `super::sync`.

use std::task::Waker;
use std::time::Instant;

use super::Wakers;
use super::sync::atomic::{AtomicBool, Ordering};
use super::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use crate::error::{Error, Result};
use crate::fork::Origin;
use crate::lock;
use crate::memory::Batch;

struct State<T> {
    value: Option<T>,
    wakers: Wakers,
    sleepers: usize,
}

pub(crate) struct Slot<T = Result<Batch>> {
    ready: AtomicBool,
    state: Mutex<State<T>>,
    filled: Condvar,
    origin: Origin,
}

impl<T> Slot<T> {
    pub(super) fn new() -> Self {
        Self::with(None)
    }

    #[inline]
    pub(super) fn with(value: Option<T>) -> Self {
        let ready = AtomicBool::new(value.is_some());
        let state = Mutex::new(State { value, wakers: Wakers::default(), sleepers: 0 });
        Self { ready, state, filled: Condvar::default(), origin: Origin::here() }
    }

    /// Whether waiting is over. In a forked child it always is, since no thread there sets a value.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire) || !self.origin.is_here()
    }

    /// `None` in a forked child, if a thread that no longer exists has the lock.
    #[inline]
    fn state(&self) -> Option<MutexGuard<'_, State<T>>> {
        if self.origin.is_here() { Some(lock(&self.state)) } else { self.state.try_lock().ok() }
    }

    /// Sleeps until the value has come or `until` has passed.
    pub fn sleep(&self, until: Option<Instant>) {
        let mut state = lock(&self.state);
        state.sleepers += 1;
        let pending = |_: &mut State<T>| !self.is_ready();
        state = match until.map(|until| until.saturating_duration_since(Instant::now())) {
            None => self.filled.wait_while(state, pending).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                let woken = self.filled.wait_timeout_while(state, left, pending);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
        };
        state.sleepers -= 1;
    }

    /// Wakes `waker` when the value comes. If it `is_only_one`, earlier wakers are forgotten.
    ///
    /// Ask [`is_ready`](Self::is_ready) afterwards: a value that has just come wakes nobody.
    pub(super) fn add_waker(&self, waker: &Waker, is_only_one: bool) {
        if !self.is_ready() {
            let mut state = lock(&self.state);
            let _dropped_unlocked = is_only_one.then(|| std::mem::take(&mut state.wakers));
            state.wakers.add(waker);
            drop(state);
        }
    }

    pub(super) fn take(&self) -> Option<T> {
        self.state()?.value.take()
    }

    pub(super) fn set(&self, value: T) {
        let Some(mut state) = self.state() else { return };
        state.value = Some(value);
        self.ready.store(true, Ordering::Release);
        let wakers = (!state.wakers.is_empty()).then(|| std::mem::take(&mut state.wakers));
        let sleepers = state.sleepers;
        drop(state);
        if sleepers > 0 {
            self.filled.notify_all();
        }
        if let Some(wakers) = wakers {
            wakers.wake_all();
        }
    }
}

impl Slot {
    pub(super) fn take_result(&self) -> Result<Batch> {
        self.take().unwrap_or_else(|| {
            self.origin.check()?;
            Err(Error::invalid("the fetch's result was already taken"))
        })
    }
}
