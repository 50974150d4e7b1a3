//! Calls into the program.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Says that memory lent to the library is the caller's again. `free` fits, with the memory as
/// its context.
///
/// It runs once, on the thread that lets go of the memory last: inside the call that lent it, if
/// that fails; inside a later call, such as bt_remove or bt_batch_free; or on one of the library's
/// helper threads, which bt_shutdown and bt_close wait for. It never runs for memory that a lost
/// peer's transfer may still touch.
pub type bt_release_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// The pointer that the program gave with a callback.
#[derive(Clone, Copy)]
pub(crate) struct Context(pub *mut c_void);

// SAFETY: it is only handed back to its callback, which is documented to run on any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn call_back(callback: impl FnOnce()) {
    let outer = IN_CALLBACK.replace(true);
    callback();
    IN_CALLBACK.set(outer);
}

pub(crate) fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls the release function when dropped. Made before any check, so that no path misses it.
pub(crate) struct Release(bt_release_fn, Context);

impl Release {
    /// # Safety
    /// `release` may be called once with `context`, on any thread.
    pub unsafe fn new(release: bt_release_fn, context: *mut c_void) -> Self {
        Self(release, Context(context))
    }

    pub fn is_given(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: promised to `new`.
            call_back(|| unsafe { release(self.1.0) });
        }
    }
}
