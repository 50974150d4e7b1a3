//! Fetches in flight: one, several ranges, or a prefetched sequence.

use std::task::{Context, Poll};
use std::time::Duration;

use batch_transport::{FetchRanges, Result};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::seconds;
use crate::batch::Batch;
use crate::errors::{self, OrRaise};
use crate::notifier::Notifier;
use crate::waiting::{Pending, Shared};

/// Clones share their contents, so that an export finds the library's batch with no other handle.
#[derive(Clone)]
pub enum Outcome {
    One(Batch),
    Many(Vec<Batch>),
}

pub enum Progress {
    One(batch_transport::Fetch),
    Ranges(FetchRanges),
    Done(Result<Outcome>),
}

impl Progress {
    fn is_ready(&self) -> bool {
        match self {
            Self::One(fetch) => fetch.is_ready(),
            Self::Ranges(fetch) => fetch.is_ready(),
            Self::Done(_) => true,
        }
    }

    /// The result of a fetch that is ready, which it keeps for the next caller.
    fn outcome(&mut self) -> Result<Outcome> {
        let outcome = match std::mem::replace(self, Self::Done(Ok(Outcome::Many(Vec::new())))) {
            Self::One(fetch) => fetch.wait().map(|batch| Outcome::One(batch.into())),
            Self::Ranges(fetch) => {
                fetch.wait().map(|all| Outcome::Many(all.into_iter().map(Batch::from).collect()))
            }
            Self::Done(outcome) => outcome,
        };
        *self = Self::Done(outcome.clone());
        outcome
    }
}

impl Pending for Progress {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        match self {
            Self::One(fetch) => fetch.wait_timeout(timeout),
            Self::Ranges(fetch) => fetch.wait_timeout(timeout),
            Self::Done(_) => true,
        }
    }

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        match self {
            Self::One(fetch) => fetch.poll_ready(context),
            Self::Ranges(fetch) => fetch.poll_ready(context),
            Self::Done(_) => Poll::Ready(()),
        }
    }

    fn ended(py: Python<'_>) -> PyErr {
        errors::named(py, "FetchCancelledError", "the fetch was cancelled")
    }
}

/// A fetch in flight. `wait` for it or `await` it, as often as you like. The bytes move whether or
/// not anyone waits, and dropping it cancels it.
#[pyclass(frozen, generic, module = "batch_transport")]
pub struct Fetch(Shared<Progress>);

impl From<Progress> for Fetch {
    fn from(progress: Progress) -> Self {
        Self(Shared::new(progress))
    }
}

#[pymethods]
impl Fetch {
    /// Blocks for the result. After `timeout` seconds it raises the built-in `TimeoutError`; the
    /// fetch goes on after that, and after a `KeyboardInterrupt`.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let timeout = seconds(py, "timeout", timeout)?;
        match self.0.when_ready(py, timeout, Progress::outcome)?.or_raise(py)? {
            Outcome::One(batch) => batch.into_py_any(py),
            Outcome::Many(all) => all.into_py_any(py),
        }
    }

    /// Whether `wait` would return or raise at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.0.peek(py, Progress::is_ready)?.unwrap_or(true))
    }

    /// Stops the fetch unless it has ended, and says whether it is cancelled.
    fn cancel(&self, py: Python<'_>) -> bool {
        self.0.end_if(py, |progress| !progress.is_ready())
    }

    /// Whether `cancel` has stopped it.
    fn cancelled(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.0.peek(py, |_| ())?.is_none())
    }

    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: usize) -> PyResult<bool> {
        self.0.poll(py, notifier, token)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        // The module is loaded, and the coroutine is only made here: no Python code runs yet.
        let coroutine =
            this.py().import("batch_transport._aio")?.call_method1("outcome", (this,))?;
        coroutine.call_method0("__await__")
    }
}

impl Pending for batch_transport::Prefetch {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_timeout(timeout)
    }

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.poll_ready(context)
    }

    fn ended(_: Python<'_>) -> PyErr {
        PyValueError::new_err("the prefetch is closed")
    }
}

/// The source of the `batch_transport.Batches` that `prefetch` gives.
#[pyclass(frozen, module = "batch_transport._native")]
pub struct Prefetch(pub Shared<batch_transport::Prefetch>);

#[pymethods]
impl Prefetch {
    fn next(&self, py: Python<'_>) -> PyResult<Option<Batch>> {
        Ok(self.0.take_next(py, Iterator::next)?.transpose().or_raise(py)?.map(Batch::from))
    }

    fn close(&self, py: Python<'_>) {
        self.0.end_if(py, |_| true);
    }

    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: usize) -> PyResult<bool> {
        self.0.poll(py, notifier, token)
    }
}
