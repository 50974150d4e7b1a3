//! Keeps libfabric's start-up from changing the process.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

/// Debian's libfabric loads libpsm, which takes all of these. The shm provider takes four.
const SIGNALS: [c_int; 6] =
    [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV, libc::SIGTERM];

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`as_guest`].
pub(crate) fn inside() -> bool {
    INSIDE.get()
}

/// Runs calls that load or initialise libfabric. It ignores their `setenv` calls, and afterwards
/// puts back the signal handlers that they replaced.
pub fn as_guest<R>(work: impl FnOnce() -> R) -> R {
    // Otherwise a second thread could save, and later restore, a handler of libfabric's.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if inside() {
        return work();
    }
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let _restore = Restore(SIGNALS.map(disposition));
    INSIDE.set(true);
    work()
}

struct Restore([libc::sigaction; SIGNALS.len()]);

impl Drop for Restore {
    fn drop(&mut self) {
        INSIDE.set(false);
        for (signal, saved) in SIGNALS.into_iter().zip(&self.0) {
            if disposition(signal).sa_sigaction != saved.sa_sigaction {
                // SAFETY: this is the disposition that the program had a moment ago.
                unsafe { libc::sigaction(signal, saved, ptr::null_mut()) };
            }
        }
    }
}

fn disposition(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and a null action only reads the current one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}
