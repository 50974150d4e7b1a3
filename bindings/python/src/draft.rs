//! Batches that are still being filled: in place, or by appending.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use batch_transport::{BatchMut, BatchWriter};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::batch::Batch;
use crate::errors::OrRaise;
use crate::lock;
use crate::process::{self, Local};
use crate::source::{Exported, detach_if_long, export};

fn finished() -> PyErr {
    PyValueError::new_err("the batch is already finished")
}

struct Memory {
    batch: BatchMut,
    bytes: NonNull<[u8]>,
}

// SAFETY: `bytes` points into `batch`, which is `Send` and is not touched while it is shared.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// What a draft's views refer to.
///
/// Counting exports would not show that the writers are gone: `numpy.ndarray(buffer=...)` and
/// `torch.frombuffer` release the buffer at once, and keep only the pointer and the exporter. So
/// the exporter is an object of its own, whose life is the loan.
#[pyclass(frozen, module = "batch_transport._native")]
struct Loan(Arc<Memory>);

#[pymethods]
impl Loan {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the loan keeps the memory, which is not frozen while any loan lives.
        unsafe { export(&this, this.get().0.bytes.as_ptr(), true, view, flags) }
    }
}

/// Zeroed memory to fill in place through `view`, and then `finish` and publish with no copy.
#[pyclass(frozen, module = "batch_transport")]
pub struct Draft {
    memory: Local<Mutex<Option<Arc<Memory>>>>,
    forks: u64,
}

impl Draft {
    pub fn new(mut batch: BatchMut) -> Self {
        let bytes = NonNull::from(&mut batch[..]);
        let memory = Mutex::new(Some(Arc::new(Memory { batch, bytes })));
        Self { memory: Local::new(memory), forks: process::forks() }
    }
}

#[pymethods]
impl Draft {
    /// A writable view of the bytes.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let memory = lock(self.memory.get(py)?).clone().ok_or_else(finished)?;
        PyMemoryView::from(Bound::new(py, Loan(memory))?.as_any())
    }

    /// Makes the bytes immutable. Raises `BufferError` while a view, or an array made from one,
    /// still exists.
    fn finish(&self, py: Python<'_>) -> PyResult<Batch> {
        let taken = {
            let mut memory = lock(self.memory.get(py)?);
            let taken = Arc::try_unwrap(memory.take().ok_or_else(finished)?);
            taken.map_err(|shared| *memory = Some(shared))
        };
        let message =
            "the draft can still be written; `del` its views and the arrays made from them";
        let Memory { batch, .. } = taken.map_err(|()| PyBufferError::new_err(message))?;
        if self.forks == process::forks() {
            return Ok(batch.freeze().into());
        }
        // A child may have inherited a view, and the pages may be shared with it.
        Ok(py.detach(|| batch_transport::Batch::copy_from(&batch)).or_raise(py)?.into())
    }
}

/// The native half of `batch_transport.Writer`.
#[pyclass(frozen, module = "batch_transport._native")]
pub struct Writer(Local<Mutex<Option<BatchWriter>>>);

impl From<BatchWriter> for Writer {
    fn from(writer: BatchWriter) -> Self {
        Self(Local::new(Mutex::new(Some(writer))))
    }
}

#[pymethods]
impl Writer {
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (writer, source) = (self.0.get(py)?, Exported::readable(data)?);
        let written = detach_if_long(py, source.len(), || {
            let mut writer = lock(writer);
            // Part of the data may be in the batch after a failure, so it must not be finished.
            Some(source.write_to(writer.as_mut()?).inspect_err(|_| *writer = None))
        });
        let message = "the writer is finished, or an earlier write has failed";
        written.ok_or_else(|| PyValueError::new_err(message))?.or_raise(py)?;
        Ok(source.len())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Batch> {
        let writer = lock(self.0.get(py)?).take();
        let message = "the writer is already finished, or a write has failed";
        let writer = writer.ok_or_else(|| PyValueError::new_err(message))?;
        Ok(py.detach(|| writer.finish()).or_raise(py)?.into())
    }
}
