//! The native half of `batch_transport.Stream`.

use std::io::{self, BufRead, Read};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::batch::Batch;
use crate::bell::Bell;
use crate::errors::OrRaise;
use crate::source::Exported;
use crate::waiting::{Pending, Shared};

impl Pending for batch_transport::Stream {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_timeout(timeout)
    }

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.poll_ready(context)
    }

    fn ended(_: Python<'_>) -> PyErr {
        PyValueError::new_err("the stream was closed, or a read was interrupted half way")
    }
}

#[pyclass(frozen, module = "batch_transport._native")]
pub struct Stream {
    stream: Shared<batch_transport::Stream>,
    position: AtomicU64,
}

impl From<batch_transport::Stream> for Stream {
    fn from(stream: batch_transport::Stream) -> Self {
        Self { stream: Shared::new(stream), position: AtomicU64::new(0) }
    }
}

impl Stream {
    /// Calls `step` whenever there are bytes, until it has consumed none or says that it is done.
    /// It is told how many it has consumed so far, and the total is returned.
    fn consume(
        &self,
        py: Python<'_>,
        mut step: impl FnMut(&mut batch_transport::Stream, usize) -> io::Result<(usize, bool)> + Send,
    ) -> PyResult<usize> {
        let mut total = 0;
        let mut consume = || loop {
            let stepped = self.stream.when_ready(py, None, |stream| step(stream, total))?;
            let (len, is_done) = match stepped {
                Ok(stepped) => stepped,
                Err(error) => return Ok(Err(error)),
            };
            total += len;
            // Here, and not just after the call returns, an exception is known to lose bytes.
            py.check_signals()?;
            if is_done || len == 0 {
                return PyResult::Ok(Ok(()));
            }
        };
        let consumed = consume();
        if consumed.is_err() && total > 0 {
            // The caller never gets those bytes, so reading on would skip them. The library's own
            // errors need no such care, since the stream repeats them.
            self.close(py);
        }
        consumed?.or_raise(py)?;
        self.position.fetch_add(total as u64, Relaxed);
        Ok(total)
    }

    fn fill(&self, py: Python<'_>, buffer: &mut [u8]) -> PyResult<usize> {
        self.consume(py, |stream, at| {
            stream.read(&mut buffer[at..]).map(|len| (len, at + len == buffer.len()))
        })
    }
}

#[pymethods]
impl Stream {
    /// The stream's length, and its batch's size, version and generation.
    fn heading(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
        let heading = |stream: &mut batch_transport::Stream| {
            let meta = stream.meta()?;
            stream.total_len().map(|len| (len, meta.size, meta.version, meta.generation))
        };
        self.stream.when_ready(py, None, heading)?.or_raise(py)
    }

    fn tell(&self) -> u64 {
        self.position.load(Relaxed)
    }

    /// Exactly `len` bytes, which the stream must have left.
    fn read<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, len, |bytes| match self.fill(py, bytes)? == len {
            true => Ok(()),
            false => Err(PyValueError::new_err("another thread is reading the same stream")),
        })
    }

    fn readinto(&self, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        Exported::fill(buffer, |bytes| self.fill(buffer.py(), bytes))?
    }

    fn readline(&self, py: Python<'_>, limit: usize) -> PyResult<Vec<u8>> {
        let mut line = Vec::new();
        self.consume(py, |stream, at| {
            // No further than this piece, since waiting for the next must answer Ctrl-C.
            let room = stream.fill_buf()?.len().min(limit - at);
            let len = stream.take(room as u64).read_until(b'\n', &mut line)?;
            Ok((len, line.ends_with(b"\n") || line.len() == limit))
        })?;
        Ok(line)
    }

    /// At most `limit` bytes of one piece, which are not consumed.
    fn peek(&self, py: Python<'_>, limit: usize) -> PyResult<Vec<u8>> {
        let peek = |stream: &mut batch_transport::Stream| {
            stream.fill_buf().map(|piece| piece[..piece.len().min(limit)].to_vec())
        };
        self.stream.when_ready(py, None, peek)?.or_raise(py)
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<Batch>> {
        let piece = self.stream.take_next(py, |stream| stream.next_piece())?.or_raise(py)?;
        self.position.fetch_add(piece.as_ref().map_or(0, |piece| piece.len() as u64), Relaxed);
        Ok(piece.map(Batch::from))
    }

    fn close(&self, py: Python<'_>) {
        self.stream.end_if(py, |_| true);
    }

    fn _poll(&self, py: Python<'_>, bell: &Bell, token: usize) -> PyResult<bool> {
        self.stream.poll(py, bell, token)
    }
}
