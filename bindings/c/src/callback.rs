//! Calls into the program, and the memory that it lends.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use batch_transport::Result;

use crate::args::{array, required};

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
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: promised to `new`.
            call_back(|| unsafe { release(self.1.0) });
        }
    }
}

/// The program's memory, until it is released.
pub(crate) struct Lent {
    bytes: NonNull<[u8]>,
    _release: Release,
}

// SAFETY: the bytes belong to this value until it is dropped.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl Lent {
    /// # Safety
    /// `data` is null or has `len` bytes, which the program leaves alone until the release. They
    /// must be writable if `as_mut` is used.
    pub unsafe fn new(data: *const c_void, len: usize, release: Release) -> Result<Self> {
        required(release.0, "release")?;
        Ok(Self { bytes: array(data.cast(), len, "data")?, _release: release })
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: promised to `new`.
        unsafe { self.bytes.as_mut() }
    }
}

/// Counts a transport's completion callbacks that have yet to return, so that closing can wait
/// for them, and the program can then free what they use. It has no lock for a fork to catch.
pub(crate) struct Outstanding {
    count: AtomicUsize,
    process: u32,
}

/// One in the count, until dropped.
pub(crate) struct Ticket(Arc<Outstanding>);

impl Outstanding {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { count: AtomicUsize::new(0), process: std::process::id() })
    }

    pub fn ticket(self: Arc<Self>) -> Ticket {
        self.count.fetch_add(1, Ordering::Relaxed);
        Ticket(self)
    }

    /// Call only when every fetch has ended.
    pub fn wait(&self) {
        // A forked child would wait for threads that it does not have.
        if self.process == std::process::id() {
            while self.count.load(Ordering::Acquire) > 0 {
                thread::sleep(Duration::from_micros(200));
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Ordering::Release);
    }
}
