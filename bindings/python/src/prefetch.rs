//! The native half of a prefetched sequence of batches.

use std::task::{Context, Poll};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::errors::OrRaise;
use crate::notifier::Notifier;
use crate::waiting::{Pending, Shared};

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
