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
    let _restore = Restore { mask: block_interrupts(), dispositions: SIGNALS.map(disposition) };
    INSIDE.set(true);
    work()
}

struct Restore {
    mask: libc::sigset_t,
    dispositions: [libc::sigaction; SIGNALS.len()],
}

impl Drop for Restore {
    fn drop(&mut self) {
        INSIDE.set(false);
        for (signal, saved) in SIGNALS.into_iter().zip(&self.dispositions) {
            if disposition(signal).sa_sigaction != saved.sa_sigaction {
                // SAFETY: this is the disposition that the program had a moment ago.
                unsafe { libc::sigaction(signal, saved, ptr::null_mut()) };
            }
        }
        // SAFETY: this is the mask that the thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut()) };
    }
}

/// Makes this thread's SIGINT and SIGTERM wait for the program's handlers. Returns the old mask.
fn block_interrupts() -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and both pointers are to locals.
    unsafe {
        let (mut interrupts, mut old) = mem::zeroed();
        libc::sigaddset(&mut interrupts, libc::SIGINT);
        libc::sigaddset(&mut interrupts, libc::SIGTERM);
        libc::pthread_sigmask(libc::SIG_BLOCK, &interrupts, &mut old);
        old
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
