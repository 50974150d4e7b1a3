//! Blocking without the GIL and with Ctrl-C, and awaiting, for everything that takes time.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::notifier::{Listeners, Notifier};
use crate::process::Local;

/// How long a signal or a cancellation may go unnoticed. Each slice starts with a short spin.
const SLICE: Duration = Duration::from_millis(100);

/// Calls `attempt` without the GIL until it gives a result, and runs signal handlers in between.
/// It may block for as long as it is told.
pub fn block<R: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Option<R> + Send,
) -> PyResult<R> {
    let until = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left = until.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        if let Some(result) = py.detach(|| attempt(left.min(SLICE))) {
            return Ok(result);
        }
        py.check_signals()?;
        if let Some(timeout) = timeout.filter(|_| left.is_zero()) {
            return Err(PyTimeoutError::new_err(format!("not finished after {timeout:?}")));
        }
    }
}

/// Something of the library's that has a next result.
pub trait Pending: Send + Sync {
    fn wait_timeout(&self, timeout: Duration) -> bool;
    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()>;
    /// The exception for using it after [`Shared::end_if`].
    fn ended(py: Python<'_>) -> PyErr;
}

/// Lets any number of threads and tasks wait for, take from and end one [`Pending`].
///
/// Whoever holds the lock never needs the GIL, and lets go within one slice.
pub struct Shared<P> {
    pending: Local<RwLock<Option<P>>>,
    /// Held by a thread that waits to change or end it. `RwLock` alone lets a waiter win every slice.
    next_writer: Mutex<()>,
    listeners: OnceLock<Arc<Listeners>>,
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

impl<P: Pending> Shared<P> {
    pub fn new(pending: P) -> Self {
        let (next_writer, listeners) = Default::default();
        Self { pending: Local::new(RwLock::new(Some(pending))), next_writer, listeners }
    }

    /// Blocks until there is a result, and calls `take` without the GIL.
    pub fn when_ready<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        mut take: impl FnMut(&mut P) -> R + Send,
    ) -> PyResult<R> {
        let lock = self.pending.get(py)?;
        let taken = block(py, timeout, |slice| {
            drop(crate::lock(&self.next_writer));
            if read(lock).as_ref().is_some_and(|pending| !pending.wait_timeout(slice)) {
                return None;
            }
            match &mut *write(lock) {
                // Another thread may have taken the result in between.
                Some(pending) => pending.wait_timeout(Duration::ZERO).then(|| Some(take(pending))),
                None => Some(None),
            }
        });
        taken?.ok_or_else(|| P::ended(py))
    }

    /// Like [`when_ready`](Self::when_ready), for a result that can be taken only once. A signal
    /// that came during the wait is raised first, since raising it afterwards would lose the result.
    pub fn take_next<R: Send>(
        &self,
        py: Python<'_>,
        take: impl FnMut(&mut P) -> R + Send,
    ) -> PyResult<R> {
        self.when_ready(py, None, |_| ())?;
        py.check_signals()?;
        self.when_ready(py, None, take)
    }

    /// Looks at it, unless it was ended.
    pub fn peek<R>(&self, py: Python<'_>, look: impl FnOnce(&P) -> R) -> PyResult<Option<R>> {
        Ok(read(self.pending.get(py)?).as_ref().map(look))
    }

    /// Changes it without waiting for a result.
    pub fn change<R: Send>(
        &self,
        py: Python<'_>,
        change: impl FnOnce(&mut P) -> R + Send,
    ) -> PyResult<R> {
        let lock = self.pending.get(py)?;
        let changed = py.detach(|| {
            let _turn = crate::lock(&self.next_writer);
            write(lock).as_mut().map(change)
        });
        self.wake_listeners();
        changed.ok_or_else(|| P::ended(py))
    }

    fn wake_listeners(&self) {
        if let Some(listeners) = self.listeners.get() {
            listeners.wake_by_ref();
        }
    }

    /// Says whether [`when_ready`](Self::when_ready) would return at once. If not, `notifier`
    /// reports `token` when it may.
    pub fn poll(&self, py: Python<'_>, notifier: &Notifier, token: usize) -> PyResult<bool> {
        let is_ready = self.peek(py, |pending| {
            let listeners = self.listeners.get_or_init(Arc::default);
            listeners.add(notifier, token);
            let waker = Waker::from(listeners.clone());
            pending.poll_ready(&mut Context::from_waker(&waker)).is_ready()
        });
        Ok(is_ready?.unwrap_or(true))
    }

    /// Drops it if `should_end` agrees, which fails its waiters. Says whether it is gone.
    pub fn end_if(&self, py: Python<'_>, should_end: fn(&mut P) -> bool) -> bool {
        let Ok(lock) = self.pending.get(py) else { return true };
        let is_gone = py.detach(|| {
            let _turn = crate::lock(&self.next_writer);
            let mut pending = write(lock);
            pending.take_if(should_end);
            pending.is_none()
        });
        self.wake_listeners();
        is_gone
    }
}
