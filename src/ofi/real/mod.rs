//! The calls of [`calls`](super::calls), made on the real library.

mod cxi;
mod domain;
mod endpoint;
mod info;
mod library;
mod queues;
mod siblings;

pub(super) use endpoint::RealEndpoint;
pub(super) use info::Info;
pub(super) use library::{Starting, is_inherited, library, version};

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use libfabric_sys as sys;

use super::calls::{Call, Errno};
use crate::error::{Error, ErrorKind};

/// Turns a return value into a count, or the error that it negates.
fn check(code: impl TryInto<i64>) -> Call<usize> {
    let code = code.try_into().unwrap_or(i64::MIN);
    usize::try_from(code).map_err(|_| Errno(code.saturating_neg().try_into().unwrap_or(libc::EIO)))
}

/// The error for a call that failed while opening.
fn failed(call: &str) -> impl Fn(Errno) -> Error {
    move |error| {
        let advice = match error.0 {
            libc::EADDRINUSE => "; choose another BATCH_TRANSPORT_PORT, or 0 for a free one",
            libc::EMFILE => "; raise `ulimit -n`",
            _ => "",
        };
        let kind =
            if error == Errno::NO_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Unavailable };
        Error::new(kind, format!("{call} failed: {error}{advice}"))
    }
}

/// A struct that the library fills in, with room for fields that it has gained since 1.17.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

/// An open libfabric object, closed on drop. `T` starts with a `fid`.
struct Fid<T>(NonNull<T>);

// SAFETY: objects are opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    /// If `open` succeeds, it has stored an object whose parents outlive the result.
    unsafe fn open(open: impl FnOnce(*mut *mut T) -> i32) -> Call<Self> {
        let mut object = ptr::null_mut();
        check(open(&mut object))?;
        NonNull::new(object).map(Self).ok_or(Errno(libc::EIO))
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.get().cast()
    }

    fn close(self) -> Call {
        // SAFETY: the object is open, and will not be dropped.
        check(unsafe { sys::fi_close(ManuallyDrop::new(self).fid()) }).map(drop)
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        if let Err(error) = Self(self.0).close() {
            crate::log_later!(
                Debug,
                "fi_close of a {} failed: {error}",
                std::any::type_name::<T>()
            );
        }
    }
}
