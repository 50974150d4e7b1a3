//! Runs a plan of several fetches, whether its consumer blocks, awaits, or is busy computing.
//!
//! A plan has no thread. It advances in its consumer's calls and in the waker of its fetches.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{mem, thread};

use crate::error::Result;
use crate::fetch::{Fetch, Wakers};
use crate::fork::Origin;
use crate::lock;
use crate::memory::Batch;

/// One fetch of a plan, and then its result.
pub(super) enum Step {
    /// Shared with a consumer that blocks on it outside the plan's lock.
    Running(Arc<Fetch>),
    Done(Result<Batch>),
}

impl From<Fetch> for Step {
    fn from(fetch: Fetch) -> Self {
        Self::Running(Arc::new(fetch))
    }
}

impl Step {
    /// The result, if there is one. Otherwise the plan will be advanced when there is.
    pub fn poll(&mut self, waker: &Waker) -> Option<&mut Result<Batch>> {
        if let Self::Running(fetch) = self {
            // A consumer that is blocked on the fetch advances the plan when it lets go.
            let fetch = Arc::get_mut(fetch)?;
            // Not `Future::poll`: waking itself would advance the plan again at once, in a loop.
            if let Poll::Ready(result) = fetch.poll_passively(&mut Context::from_waker(waker)) {
                *self = Self::Done(result);
            }
        }
        match self {
            Self::Running(_) => None,
            Self::Done(result) => Some(result),
        }
    }

    pub fn running(&self) -> Option<&Arc<Fetch>> {
        match self {
            Self::Running(fetch) => Some(fetch),
            Self::Done(_) => None,
        }
    }

    pub fn into_result(self) -> Option<Result<Batch>> {
        match self {
            Self::Running(_) => None,
            Self::Done(result) => Some(result),
        }
    }
}

/// Fetches that depend on each other. No method blocks.
pub(super) trait Plan: Send + 'static {
    /// Collects results, and starts what can start. `waker` leads to another call.
    fn advance(&mut self, waker: &Waker);

    /// The consumer wants its next output now.
    fn demand(&mut self) {}

    /// After `demand` and `advance`: the fetch that the next output needs, or `None` if it is there.
    fn awaited(&self) -> Option<&Arc<Fetch>>;
}

struct State<P> {
    /// Taken when the consumer leaves, so that no waker drops a transport on its own thread.
    plan: Option<P>,
    /// The tasks that wait for the next output.
    consumers: Wakers,
}

struct Shared<P> {
    state: Mutex<State<P>>,
    /// Something has happened since the plan last advanced.
    stale: AtomicBool,
    /// A forked child never locks the state, which a thread that it lacks may have been changing.
    origin: Origin,
}

impl<P: Plan> Shared<P> {
    /// Unlocks, and wakes the waiting tasks if the output has come.
    fn unlock(mut state: MutexGuard<'_, State<P>>) {
        let is_ready = |plan: &P| plan.awaited().is_none();
        if !state.consumers.is_empty() && state.plan.as_ref().is_some_and(is_ready) {
            let consumers = mem::take(&mut state.consumers);
            drop(state);
            consumers.wake_all();
        }
    }

    /// Advances a stale plan, or leaves that to whoever has the lock. A waker must not wait for
    /// the lock, since a backend may run it inside a call that the plan makes.
    fn catch_up(self: &Arc<Self>) {
        loop {
            // Either a waker sees the lock free, or its holder sees the flag.
            fence(Ordering::SeqCst);
            if !self.stale.load(Ordering::SeqCst) {
                return;
            }
            let Ok(mut state) = self.state.try_lock() else { return };
            self.stale.swap(false, Ordering::SeqCst);
            if let Some(plan) = &mut state.plan {
                plan.advance(&self.clone().into());
            }
            Self::unlock(state);
        }
    }
}

impl<P: Plan> Wake for Shared<P> {
    fn wake(self: Arc<Self>) {
        if self.origin.is_here() {
            self.stale.store(true, Ordering::SeqCst);
            self.catch_up();
        }
    }
}

/// The consumer's handle on a running plan. Dropping it cancels the plan's fetches.
///
/// In a forked child it is always ready, and taking gives an error.
pub(super) struct Pump<P: Plan>(Arc<Shared<P>>);

impl<P: Plan> Pump<P> {
    pub fn start(plan: P) -> Self {
        let state = Mutex::new(State { plan: Some(plan), consumers: Wakers::default() });
        let shared =
            Arc::new(Shared { state, stale: AtomicBool::new(false), origin: Origin::here() });
        shared.wake_by_ref();
        Self(shared)
    }

    /// Fails in a forked child.
    pub fn check_process(&self) -> Result<()> {
        self.0.origin.check()
    }

    fn locked<R>(&self, work: impl FnOnce(&mut P, &Waker, &mut Wakers) -> R) -> Result<R> {
        self.check_process()?;
        let mut state = lock(&self.0.state);
        let State { plan, consumers } = &mut *state;
        let plan = plan.as_mut().expect("present until dropped");
        let result = work(plan, &self.0.clone().into(), consumers);
        Shared::unlock(state);
        self.0.catch_up();
        Ok(result)
    }

    /// Takes an output that is ready, and starts the fetches that this makes room for.
    pub fn take<R>(&self, take: impl FnOnce(&mut P) -> Result<R>) -> Result<R> {
        self.locked(|plan, waker, _| {
            let output = take(plan);
            plan.advance(waker);
            output
        })?
    }

    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        let poll = self.locked(|plan, waker, consumers| match Self::demand(plan, waker) {
            Some(_) => {
                consumers.add(context.waker());
                Poll::Pending
            }
            None => Poll::Ready(()),
        });
        poll.unwrap_or(Poll::Ready(()))
    }

    fn demand<'a>(plan: &'a mut P, waker: &Waker) -> Option<&'a Arc<Fetch>> {
        plan.demand();
        plan.advance(waker);
        plan.awaited()
    }

    pub fn wait(&self) {
        while !self.wait_timeout(Duration::MAX) {}
    }

    /// Says whether the next output is there.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        // The plan can take a result only when every thread has let go of its fetch. Threads that
        // picked it up again after it had ended could keep each other from ever getting there.
        let pick_up = |fetch: &Arc<Fetch>| {
            (Arc::strong_count(fetch) == 1 || !fetch.is_ready()).then(|| fetch.clone())
        };
        while let Ok(Some(awaited)) =
            self.locked(|plan, waker, _| Self::demand(plan, waker).map(pick_up))
        {
            let Some(fetch) = awaited else {
                thread::yield_now();
                continue;
            };
            // Blocking on the fetch itself lets this thread drive the NIC.
            if !fetch.wait_timeout(timeout.saturating_sub(start.elapsed())) {
                drop(fetch);
                self.0.wake_by_ref();
                return false;
            }
        }
        true
    }
}

impl<P: Plan> Drop for Pump<P> {
    fn drop(&mut self) {
        if !self.0.origin.is_here() {
            // The plan may be half changed, so its destructor must never run.
            return mem::forget(self.0.clone());
        }
        let mut state = lock(&self.0.state);
        let _dropped_unlocked = (state.plan.take(), mem::take(&mut state.consumers));
        drop(state);
    }
}
