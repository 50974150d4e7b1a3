//! The native half of `batch_transport.Stream`.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::task::{Context, Poll};
use std::time::Duration;

use batch_transport::{Error, ErrorKind};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::batch::Batch;
use crate::errors::OrRaise;
use crate::notifier::Notifier;
use crate::source::{Exported, to_bytes};
use crate::waiting::{Pending, Shared};

impl Pending for batch_transport::Stream {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_timeout(timeout)
    }

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.poll_ready(context)
    }

    fn ended(_: Python<'_>) -> PyErr {
        PyValueError::new_err("the stream is closed")
    }
}

#[pyclass(frozen, module = "batch_transport._native")]
pub struct Stream(Shared<batch_transport::Stream>);

impl From<batch_transport::Stream> for Stream {
    fn from(stream: batch_transport::Stream) -> Self {
        Self(Shared::new(stream))
    }
}

/// Like `extend_from_slice`, which would abort for lack of memory.
fn append(bytes: &mut Vec<u8>, more: &[u8]) -> io::Result<()> {
    bytes.try_reserve(more.len()).map_err(|_| {
        let message = format!("no memory for {} bytes of a stream", bytes.len() + more.len());
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    bytes.extend_from_slice(more);
    Ok(())
}

impl Stream {
    /// Runs `read`. If it raises, the caller never gets the bytes, so the stream goes back to them.
    fn or_rewind<R>(&self, py: Python<'_>, read: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
        let start = self.tell(py)?;
        read().inspect_err(|_| {
            if self.tell(py).is_ok_and(|position| position != start) {
                // Only a stream that is closed or has failed cannot seek, and it gives no more.
                let _ = self.seek(py, start);
            }
        })
    }

    /// Calls `step` whenever there are bytes, until it has consumed none or says that it is done.
    /// It is told how many it has consumed so far, and the total is returned.
    fn consume(
        &self,
        py: Python<'_>,
        mut step: impl FnMut(&mut batch_transport::Stream, usize) -> io::Result<(usize, bool)> + Send,
    ) -> PyResult<usize> {
        let mut total = 0;
        loop {
            let stepped = self.0.when_ready(py, None, |stream| step(stream, total))?;
            let (len, is_done) = stepped.or_raise(py)?;
            total += len;
            // Raised just after the call returns, an exception would come too late for a rewind.
            py.check_signals()?;
            if is_done || len == 0 {
                return Ok(total);
            }
        }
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
        self.0.when_ready(py, None, heading)?.or_raise(py)
    }

    fn tell(&self, py: Python<'_>) -> PyResult<u64> {
        let position = self.0.peek(py, batch_transport::Stream::position)?;
        position.ok_or_else(|| batch_transport::Stream::ended(py))
    }

    /// It does not block once `heading` has returned.
    fn seek(&self, py: Python<'_>, position: u64) -> PyResult<u64> {
        self.0.change(py, |stream| stream.seek(SeekFrom::Start(position)))?.or_raise(py)
    }

    /// Exactly `len` bytes, which the stream must have left.
    fn read<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyBytes>> {
        let fill = |bytes: &mut [u8]| match self.fill(py, bytes)? == len {
            true => Ok(()),
            false => Err(PyValueError::new_err("another thread is reading the same stream")),
        };
        self.or_rewind(py, || PyBytes::new_with(py, len, fill))
    }

    fn readinto(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.or_rewind(py, || Exported::fill(buffer, |bytes| self.fill(py, bytes)))
    }

    fn readline<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        self.or_rewind(py, || {
            let mut line = Vec::new();
            self.consume(py, |stream, at| {
                // No further than this piece, since waiting for the next must answer Ctrl-C.
                let piece = stream.fill_buf()?;
                let len = (&piece[..piece.len().min(limit - at)]).skip_until(b'\n')?;
                append(&mut line, &piece[..len])?;
                stream.consume(len);
                Ok((len, line.ends_with(b"\n") || line.len() == limit))
            })?;
            to_bytes(py, &line)
        })
    }

    /// At most `limit` bytes of one piece, which are not consumed.
    fn peek<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = Vec::new();
        let peek = |stream: &mut batch_transport::Stream| {
            stream.fill_buf().and_then(|piece| append(&mut bytes, &piece[..piece.len().min(limit)]))
        };
        self.0.when_ready(py, None, peek)?.or_raise(py)?;
        to_bytes(py, &bytes)
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<Batch>> {
        Ok(self.0.take_next(py, |stream| stream.next_piece())?.or_raise(py)?.map(Batch::from))
    }

    fn close(&self, py: Python<'_>) {
        self.0.end_if(py, |_| true);
    }

    fn _poll(&self, py: Python<'_>, notifier: &Notifier, token: usize) -> PyResult<bool> {
        self.0.poll(py, notifier, token)
    }
}
