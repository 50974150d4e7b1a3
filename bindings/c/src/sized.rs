//! Structs whose size in the program may differ from their size here.
//!
//! `sized.h` passes the program's `sizeof` to each `*_sized` function. A struct grows only at its
//! end, by fields for which 0 means "not used". They leave no padding, since its bytes would look
//! like a field that is set.

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use batch_transport::Result;

use crate::args::{required, slice};
use crate::status::{bt_status, guard, invalid};

/// A struct that the program fills.
///
/// # Safety
/// Any bytes are a valid value.
pub(crate) unsafe trait Input: Sized {
    const NAME: &str;
    /// Its size in the first header that had it.
    const FIRST_SIZE: usize;

    /// The fields that both sides know, and 0 in those that the program lacks.
    ///
    /// # Safety
    /// `from` is null, or has `size` bytes.
    unsafe fn known_fields(from: *const Self, size: usize) -> Result<Self> {
        required(NonNull::new(from.cast_mut()), Self::NAME)?;
        if size < Self::FIRST_SIZE {
            return Err(invalid(format!("no header has a bt_{} of {size} bytes", Self::NAME)));
        }
        let mut value = MaybeUninit::<Self>::zeroed();
        // SAFETY: both sides have that many bytes, and any bytes are valid.
        unsafe {
            let known = size.min(size_of::<Self>());
            ptr::copy_nonoverlapping(from.cast::<u8>(), value.as_mut_ptr().cast(), known);
            Ok(value.assume_init())
        }
    }

    /// Refuses a newer program's struct that asks for something that this library cannot do.
    ///
    /// # Safety
    /// As for [`Self::known_fields`].
    unsafe fn check_unknown_fields(from: *const Self, size: usize) -> Result<()> {
        let (start, len) = (from.wrapping_add(1), size.saturating_sub(size_of::<Self>()));
        // SAFETY: those are the last of the `size` bytes.
        if unsafe { slice(start.cast::<u8>(), len, Self::NAME) }?.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        Err(invalid(format!(
            "the {} sets a field that batch-transport {} lacks; run with a library as new as the \
             program's header",
            Self::NAME,
            env!("CARGO_PKG_VERSION")
        )))
    }
}

/// Fills `size` bytes with those of `value` from `offset`, and then with zeros.
///
/// # Safety
/// `out` has room for `size` bytes.
pub(crate) unsafe fn write<T>(value: &T, offset: usize, out: *mut u8, size: usize) {
    let known = size.min(size_of::<T>() - offset);
    // SAFETY: `value` has `known` bytes from `offset`, and the caller answers for `out`.
    unsafe {
        ptr::copy_nonoverlapping(ptr::from_ref(value).cast::<u8>().add(offset), out, known);
        out.add(known).write_bytes(0, size - known);
    }
}

/// Guards a function that gives a struct.
///
/// # Safety
/// `out` is null, or has room for `size` bytes.
pub(crate) unsafe fn put_sized<T>(
    out: *mut T,
    size: usize,
    body: impl FnOnce() -> Result<T>,
) -> bt_status {
    guard(|| {
        required(NonNull::new(out), "out")?;
        // SAFETY: passed on from the caller.
        body().map(|value| unsafe { write(&value, 0, out.cast(), size) })
    })
}
