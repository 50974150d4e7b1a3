//! Checks C's arguments, and turns them into Rust's.

use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::ptr::NonNull;
use std::time::Duration;

use batch_transport::{Error, ErrorKind, Result};

use crate::status::invalid;

/// As a time to wait: no limit.
pub const BT_FOREVER: f64 = 1e300;

/// The most ranges in a request, and the most segments in a list. A stride may have more pieces.
pub const BT_MAX_PIECES: usize = 16_777_216;
const _: () = assert!(BT_MAX_PIECES == batch_transport::limits::MAX_PIECES);

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// `len` items at `start`, which may be null if there are none.
pub(crate) fn array<T>(start: *const T, len: usize, name: &str) -> Result<NonNull<[T]>> {
    let start = if len == 0 { Some(NonNull::dangling()) } else { NonNull::new(start.cast_mut()) };
    let start = required(start, name)?;
    if len > (isize::MAX as usize).min(usize::MAX - start.addr().get()) / size_of::<T>() {
        return Err(invalid(format!("the length of {name}, {len}, is more than memory can hold")));
    }
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// # Safety
/// `start` is null, or has `len` items that stay unchanged for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { array(start, len, name)?.as_ref() })
}

/// A [`slice`] of ranges or segments.
///
/// # Safety
/// As for [`slice`].
pub(crate) unsafe fn pieces<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len > BT_MAX_PIECES {
        let message = format!("there are {len} {name}, and the limit is {BT_MAX_PIECES}");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    // SAFETY: passed on from the caller.
    unsafe { slice(start, len, name) }
}

/// An empty vector with room for `len` items.
pub(crate) fn room_for<T>(len: usize, name: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let no_memory = |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for {len} {name}"));
    items.try_reserve_exact(len).map_err(no_memory)?;
    Ok(items)
}

/// An array of handles to give, each set to null.
///
/// # Safety
/// `out` is null, or has room for `len` pointers that nothing else uses for `'a`.
pub(crate) unsafe fn handles<'a, T>(out: *mut *mut T, len: usize) -> Result<&'a mut [*mut T]> {
    // SAFETY: passed on from the caller.
    let out = unsafe { array(out, len, "out")?.as_mut() };
    out.fill(std::ptr::null_mut());
    Ok(out)
}

/// # Safety
/// `start` is null, or a string that stays unchanged for `'a`.
pub(crate) unsafe fn string<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    required(NonNull::new(start.cast_mut()), name)?;
    // SAFETY: passed on from the caller.
    Ok(unsafe { CStr::from_ptr(start) })
}

/// A time left that has run out is often negative, so that counts as 0.
pub(crate) fn duration(seconds: f64, name: &str) -> Result<Duration> {
    if seconds.is_nan() {
        return Err(invalid(format!("{name} is not a number")));
    }
    Ok(Duration::try_from_secs_f64(seconds.clamp(0.0, BT_FOREVER)).unwrap_or(Duration::MAX))
}

pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}
