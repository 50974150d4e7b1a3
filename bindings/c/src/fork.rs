//! Keeps a forked child from inheriting a lock that another thread holds.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

unsafe extern "C" {
    fn pthread_once(control: *mut c_int, run: extern "C" fn()) -> c_int;
    safe fn pthread_atfork(
        before: extern "C" fn(),
        in_parent: extern "C" fn(),
        in_child: extern "C" fn(),
    ) -> c_int;
}

/// A fork holds it for writing.
static FORKS: RwLock<()> = RwLock::new(());

thread_local! {
    /// Without a destructor, so that a thread can fork while it exits.
    static FORKING: Cell<Option<Held>> = const { Cell::new(None) };
}

type Held = std::mem::ManuallyDrop<RwLockWriteGuard<'static, ()>>;

/// Runs `work` while forks wait. It must be brief, and call neither the program nor this function.
pub(crate) fn between_forks<R>(work: impl FnOnce() -> R) -> R {
    extern "C" fn before() {
        FORKING.set(Some(Held::new(FORKS.write().unwrap_or_else(PoisonError::into_inner))));
    }
    extern "C" fn after() {
        drop(FORKING.take().map(Held::into_inner));
    }
    extern "C" fn install() {
        pthread_atfork(before, after, after);
    }
    // Unlike `std::sync::Once`, this survives a fork.
    static ONCE: AtomicI32 = AtomicI32::new(0);
    // SAFETY: on Linux a control word is an `int` that starts at 0, and only this call touches it.
    unsafe { pthread_once(ONCE.as_ptr(), install) };
    let _no_fork = FORKS.read().unwrap_or_else(PoisonError::into_inner);
    work()
}
