//! Immutable bytes: what a fetch gives, and what any buffer becomes when it is published.

use std::ffi::c_int;
use std::io;

use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PySlice};
use pyo3::{IntoPyObjectExt, ffi};

use crate::courier;
use crate::errors::OrRaise;
use crate::process::Local;
use crate::source::{Exported, LONG, detach_if_long, export};

/// Immutable bytes with a read-only buffer, which may outlive their transport.
///
/// `memoryview`, `numpy.frombuffer` and `pyarrow.py_buffer` use them with no copy, as do slicing
/// and publishing.
#[pyclass(frozen, sequence, module = "batch_transport")]
pub struct Batch(Local<batch_transport::Batch>);

impl From<batch_transport::Batch> for Batch {
    fn from(batch: batch_transport::Batch) -> Self {
        Self(Local::new(batch))
    }
}

impl Batch {
    /// A forked child has the bytes too, and since it never drops this handle, never frees them.
    fn bytes(&self) -> &batch_transport::Batch {
        self.0.even_if_inherited()
    }
}

#[pymethods]
impl Batch {
    /// The size of the whole batch, even if these bytes are only a part of it.
    #[getter]
    fn size(&self) -> u64 {
        self.bytes().meta().size
    }

    /// The version that the batch was published with.
    #[getter]
    fn version(&self) -> u64 {
        self.bytes().meta().version
    }

    /// Identifies one publish among all of its owner's.
    #[getter]
    fn generation(&self) -> u64 {
        self.bytes().meta().generation
    }

    fn __len__(&self) -> usize {
        self.bytes().len()
    }

    fn __getitem__(&self, py: Python<'_>, index: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let bytes = self.bytes();
        let Ok(slice) = index.cast::<PySlice>() else {
            let index: isize = index.extract()?;
            let at = if index < 0 { bytes.len().wrapping_add_signed(index) } else { index as _ };
            let byte = bytes.get(at).ok_or_else(|| PyIndexError::new_err("index out of range"));
            return byte?.into_py_any(py);
        };
        let slice = slice.indices(bytes.len() as isize)?;
        if slice.step != 1 {
            return Err(PyValueError::new_err("a step needs a memoryview of the batch"));
        }
        let start = slice.start as usize;
        Self::from(bytes.slice(start..start + slice.slicelength)).into_py_any(py)
    }

    fn __eq__(&self, py: Python<'_>, other: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let Ok(other) = Exported::readable(other) else { return Ok(py.NotImplemented()) };
        let ours = &self.bytes()[..];
        let compare = || other.len() == ours.len() && other.write_to(&mut Expect(ours)).is_ok();
        detach_if_long(py, ours.len(), compare).into_py_any(py)
    }

    fn __repr__(&self) -> String {
        format!("<Batch of {} bytes, version {}>", self.__len__(), self.version())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the class is frozen, so it has these bytes for as long as it lives.
        unsafe { export(&this, &this.get().bytes()[..], false, view, flags) }
    }
}

/// Fails a write of anything but these bytes.
struct Expect<'a>(&'a [u8]);

impl io::Write for Expect<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.strip_prefix(bytes).ok_or(io::ErrorKind::InvalidData)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A `bytes` object in the store. It may be dropped on a thread of the library's, where PyO3 only
/// queues the reference for release.
struct Lent {
    bytes: PyBackedBytes,
    /// Declared last, so that it runs when the reference is in the queue.
    _wake: WakeCourier,
}

struct WakeCourier;

impl Drop for WakeCourier {
    fn drop(&mut self) {
        courier::wake();
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The bytes of `data` as they are now, for good.
///
/// Only two types are sure never to change. A read-only flag says nothing, since it may be on a
/// view of memory that another object writes.
pub fn snapshot(
    transport: &dyn batch_transport::Transport,
    data: &Bound<'_, PyAny>,
) -> PyResult<batch_transport::Batch> {
    if let Ok(batch) = data.cast::<Batch>() {
        return Ok(batch.get().bytes().clone());
    }
    if let Ok(bytes) = data.cast_exact::<PyBytes>()
        && bytes.as_bytes().len() >= LONG
    {
        let lent = Lent { bytes: bytes.clone().into(), _wake: WakeCourier };
        return Ok(batch_transport::Batch::from_owner(lent));
    }
    let source = Exported::readable(data)?;
    let copy = || -> io::Result<_> {
        let mut copy = transport.allocate(source.len())?;
        source.write_to(&mut &mut copy[..])?;
        Ok(copy.freeze())
    };
    detach_if_long(data.py(), source.len(), copy).or_raise(data.py())
}
