//! Batches that are still being filled: in place, or by appending.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use batch_transport::{BatchMut, BatchWriter};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::batch::{Batch, Data};
use crate::contents::Exposed;
use crate::errors::OrRaise;
use crate::lock;
use crate::process::Local;
use crate::source::{detach_if_long, export};
use crate::views::{self, ManagedBuffer, Views};

fn finished() -> PyErr {
    PyValueError::new_err("the batch is already finished")
}

/// What a draft's views refer to.
///
/// Counting exports would not show that the writers are gone: `numpy.ndarray(buffer=...)` releases
/// the buffer at once, and keeps only the pointer and the exporter. So the exporter is an object of
/// its own, which lives as long as any writer.
#[pyclass(frozen, module = "batch_transport._native")]
struct Exporter(Arc<Exposed>);

#[pymethods]
impl Exporter {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: this keeps the memory, which is not frozen while any exporter lives.
        unsafe { export(&this, this.get().0.bytes().as_ptr(), true, view, flags) }
    }
}

/// Zeroed memory to fill in place through `view`, and then `finish` and publish with no copy.
#[pyclass(frozen, module = "batch_transport")]
pub struct Draft(Local<Mutex<Option<Unfinished>>>);

struct Unfinished {
    memory: Arc<Exposed>,
    views: Views,
}

impl Draft {
    pub fn new(batch: BatchMut) -> Self {
        let memory = Arc::new(Exposed::new(batch));
        Self(Local::new(Mutex::new(Some(Unfinished { memory, views: Views::default() }))))
    }
}

#[pymethods]
impl Draft {
    /// A writable view of the bytes.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let draft = self.0.get(py)?;
        let memory = lock(draft).as_ref().ok_or_else(finished)?.memory.clone();
        let view = PyMemoryView::from(Bound::new(py, Exporter(memory))?.as_any())?;
        let buffer = ManagedBuffer::of(&view)?;
        lock(draft).as_mut().ok_or_else(finished)?.views.add(py, buffer);
        Ok(view)
    }

    /// Makes the bytes immutable. Raises `BufferError` while a view that was not released, or an
    /// array made from one, still exists.
    fn finish(&self, py: Python<'_>) -> PyResult<Batch> {
        let Unfinished { memory, mut views } = {
            let mut draft = lock(self.0.get(py)?);
            if Arc::strong_count(&draft.as_ref().ok_or_else(finished)?.memory) > 1 {
                return Err(PyBufferError::new_err(
                    "the draft can still be written; `del` its views and the arrays made from them",
                ));
            }
            draft.take().ok_or_else(finished)?
        };
        views::free_recent_drafts(py);
        let mut batch = Arc::into_inner(memory).expect("no exporter is left").into_inner();
        if !views.any_exists(py) {
            return Ok(detach_if_long(py, batch.len(), || batch.freeze()).into());
        }
        // A released view may belong to a tensor that still has the address.
        let snapshot = detach_if_long(py, batch.len(), || batch.snapshot());
        let memory = Arc::new(Exposed::new(batch));
        match snapshot {
            Ok(_) => views.keep(py, memory),
            Err(_) => *lock(self.0.get(py)?) = Some(Unfinished { memory, views }),
        }
        Ok(snapshot.or_raise(py)?.into())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.0.is_inherited()
            && let Some(Unfinished { memory, views }) = lock(self.0.even_if_inherited()).take()
        {
            // Only the interpreter drops a draft, so this thread has the GIL already.
            Python::try_attach(|py| views.keep(py, memory));
        }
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
        let (writer, source) = (self.0.get(py)?, Data::of(data)?);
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
