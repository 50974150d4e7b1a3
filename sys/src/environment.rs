//! Keeps libpsm, which Debian's libfabric loads, from taking Ctrl-C.
//!
//! As it loads, it installs handlers that exit the process, unless it finds one variable. Putting
//! the program's back afterwards is too late for a signal that reaches another thread meanwhile.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

const NAME: &CStr = c"IPATH_NO_BACKTRACE";
const ENTRY: &CStr = c"IPATH_NO_BACKTRACE=1";

/// Tells leak checkers that the copy is kept on purpose, once `setenv` has moved on from it.
#[used]
static KEPT: AtomicPtr<*mut c_char> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Has the variable set while `load` runs.
///
/// `setenv` could free the list under a thread that is reading it. So a longer copy takes its place,
/// which starts with the variable and is never freed, and then the same copy from its second entry.
pub(crate) fn without_psm_handlers<R>(load: impl FnOnce() -> R) -> R {
    // SAFETY: the list is an aligned pointer, to null or to entries that end with null. As for any
    // reader of the environment, no other thread may be changing it.
    let (list, copy) = unsafe {
        if !libc::getenv(NAME.as_ptr()).is_null() {
            return load();
        }
        let list = AtomicPtr::from_ptr(&raw mut environ);
        let old = list.load(SeqCst);
        let entries = (0..).map_while(|at| (!old.is_null()).then(|| *old.add(at)));
        let mut copy = vec![ENTRY.as_ptr().cast_mut()];
        copy.extend(entries.take_while(|entry| !entry.is_null()).chain([ptr::null_mut()]));
        (list, copy.leak().as_mut_ptr())
    };
    KEPT.store(copy, SeqCst);
    list.store(copy, SeqCst);
    let result = load();
    // SAFETY: the copy has at least two entries, and the name is a string.
    unsafe {
        let is_first = *copy == ENTRY.as_ptr().cast_mut();
        if !is_first || list.compare_exchange(copy, copy.add(1), SeqCst, SeqCst).is_err() {
            // Something that was loaded has set a variable of its own.
            libc::unsetenv(NAME.as_ptr());
        }
    }
    result
}
