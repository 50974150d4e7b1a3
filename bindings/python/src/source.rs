//! Reading and filling other objects' memory, through the buffer protocol.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::{io, slice};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

/// Shorter work keeps the GIL, which can take milliseconds to get back from a busy thread.
pub const LONG: usize = 64 << 10;

/// Runs work on `len` bytes, without the GIL if they are many.
pub fn detach_if_long<R: Send>(py: Python<'_>, len: usize, work: impl FnOnce() -> R + Send) -> R {
    if len >= LONG { py.detach(work) } else { work() }
}

/// An exported buffer, which can neither move nor be resized while this lives.
///
/// It may be used without the GIL, as `file.write` uses one. A thread that changes the contents
/// meanwhile gets a mix of old and new bytes, which are only ever copied or compared.
pub struct Exported<'py>(Box<ffi::Py_buffer>, PhantomData<Python<'py>>);

// SAFETY: sharing gives only the memory and its layout. The type is not `Send`, so it is released
// on the thread that has the GIL.
unsafe impl Sync for Exported<'_> {}

impl<'py> Exported<'py> {
    fn get(object: &Bound<'py, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the GIL is held, and the box keeps the view, which may point into itself, still.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } < 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let exported = Self(view, PhantomData);
        if exported.holds_objects() {
            let message = "the buffer holds pointers to Python objects; serialize them first";
            return Err(PyTypeError::new_err(message));
        }
        Ok(exported)
    }

    /// Any buffer of plain data, in any layout.
    pub fn readable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::get(object, ffi::PyBUF_FULL_RO)
    }

    /// Calls `fill` with the memory of a writable, contiguous buffer.
    pub fn fill<R>(object: &Bound<'py, PyAny>, fill: impl FnOnce(&mut [u8]) -> R) -> PyResult<R> {
        let this = Self::get(object, ffi::PyBUF_CONTIG | ffi::PyBUF_FORMAT)?;
        Ok(fill(match this.len() {
            0 => &mut [],
            // SAFETY: the exporter has promised `len` writable bytes in a row.
            len => unsafe { slice::from_raw_parts_mut(this.0.buf.cast(), len) },
        }))
    }

    fn holds_objects(&self) -> bool {
        // SAFETY: a format is null or a C string, and lives as long as the export.
        let format = (!self.0.format.is_null()).then(|| unsafe { CStr::from_ptr(self.0.format) });
        // The names of a record's fields stand between colons.
        let codes = format.unwrap_or_default().to_bytes().split(|&byte| byte == b':').step_by(2);
        codes.flatten().any(|&code| code == b'O')
    }

    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// One of the view's arrays, which is empty if the exporter left it out.
    fn per_axis(&self, array: *const isize) -> &[isize] {
        match array.is_null() {
            true => &[],
            // SAFETY: each array has `ndim` entries, and lives as long as the export.
            false => unsafe { slice::from_raw_parts(array, self.0.ndim as usize) },
        }
    }

    /// Writes the bytes in C order, as `memoryview.tobytes` gives them.
    pub fn write_to(&self, out: &mut impl io::Write) -> io::Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        let [shape, strides, suboffsets] =
            [self.0.shape, self.0.strides, self.0.suboffsets].map(|array| self.per_axis(array));
        let axis = |(at, (&len, &stride))| Axis {
            len,
            stride,
            suboffset: suboffsets.get(at).copied().unwrap_or(-1),
        };
        let mut axes: Vec<_> = shape.iter().zip(strides).enumerate().map(axis).collect();
        // The innermost axes that lie in a row are copied as one run.
        let mut run = if axes.is_empty() { self.0.len } else { self.0.itemsize };
        while let Some(last) = axes.pop_if(|last| last.suboffset < 0 && last.stride == run) {
            run *= last.len;
        }
        // SAFETY: this is the exporter's own layout, and the export keeps the memory.
        unsafe { write_runs(self.0.buf.cast(), &axes, run as usize, out) }
    }
}

struct Axis {
    len: isize,
    stride: isize,
    /// If not negative, the axis holds pointers, and this is added to each.
    suboffset: isize,
}

/// # Safety
/// Every index of `axes` must lead from `start` to `run` readable bytes.
unsafe fn write_runs(
    start: *const u8,
    axes: &[Axis],
    run: usize,
    out: &mut impl io::Write,
) -> io::Result<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        let Some((axis, inner)) = axes.split_first() else {
            return out.write_all(slice::from_raw_parts(start, run));
        };
        (0..axis.len).try_for_each(|index| {
            let mut next = start.offset(index * axis.stride);
            if axis.suboffset >= 0 {
                next = next.cast::<*const u8>().read_unaligned().offset(axis.suboffset);
            }
            write_runs(next, inner, run, out)
        })
    }
}

impl Drop for Exported<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, and this thread holds the GIL for `'py`.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

/// Answers a request for `owner`'s buffer with `bytes`.
///
/// # Safety
/// `view` and `flags` must be those of `__getbuffer__`. The bytes must stay valid as long as
/// `owner`, and allow writing if `writable`.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    bytes: *const [u8],
    writable: bool,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let (start, len) = (bytes.cast_mut().cast(), bytes.len() as isize);
    // SAFETY: passed on from the caller. The view takes a reference to `owner`.
    let status = unsafe {
        ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, (!writable).into(), flags)
    };
    if status < 0 { Err(PyErr::fetch(owner.py())) } else { Ok(()) }
}
