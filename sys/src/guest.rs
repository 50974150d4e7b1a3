//! Keeps libfabric's start-up from taking the program's signals.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

/// The libraries that libfabric loads may take any of these. The shm provider takes four.
const SIGNALS: [c_int; 6] =
    [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV, libc::SIGTERM];

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs calls that load or initialise libfabric, and afterwards puts back the signal handlers that
/// they replaced.
pub fn as_guest<R>(work: impl FnOnce() -> R) -> R {
    // Otherwise a second thread could save, and later restore, a handler of libfabric's.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if INSIDE.get() {
        return work();
    }
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let (mask, dispositions) = (block_interrupts(), SIGNALS.map(disposition));
    let _restore = Restore { mask, dispositions, programs_code: programs_code() };
    INSIDE.set(true);
    work()
}

struct Restore {
    mask: libc::sigset_t,
    dispositions: [libc::sigaction; SIGNALS.len()],
    programs_code: Vec<Range<usize>>,
}

impl Drop for Restore {
    fn drop(&mut self) {
        INSIDE.set(false);
        for (signal, saved) in SIGNALS.into_iter().zip(&self.dispositions) {
            // Another of the program's threads may have installed a handler meanwhile.
            let handler = disposition(signal).sa_sigaction;
            let is_programs = [libc::SIG_DFL, libc::SIG_IGN].contains(&handler)
                || self.programs_code.iter().any(|code| code.contains(&handler));
            if handler != saved.sa_sigaction && !is_programs {
                // SAFETY: this is the disposition that the program had a moment ago.
                unsafe { libc::sigaction(signal, saved, ptr::null_mut()) };
            }
        }
        // SAFETY: this is the mask that the thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut()) };
    }
}

/// Where the objects loaded so far are, other than libfabric and its plug-ins.
fn programs_code() -> Vec<Range<usize>> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and `all` is the vector below.
        let (base, path, segments, all) = unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let path = CStr::from_ptr(info.dlpi_name).to_string_lossy();
            (info.dlpi_addr, path, segments, &mut *all.cast::<Vec<Range<usize>>>())
        };
        let file = path.rsplit('/').next().unwrap_or_default();
        if !file.contains("fabric") && !file.ends_with("-fi.so") {
            let start = |segment: &libc::Elf64_Phdr| (base + segment.p_vaddr) as usize;
            all.extend(segments.iter().map(|it| start(it)..start(it) + it.p_memsz as usize));
        }
        0
    }
    let mut all = Vec::new();
    // SAFETY: `visit` takes the pointer as the vector that it is.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut all).cast()) };
    all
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_that_the_program_installs_meanwhile_stays() {
        extern "C" fn ours(_: c_int) {}
        let foreign = 1 << 12;
        as_guest(|| {
            // SAFETY: neither signal is raised.
            unsafe {
                libc::signal(libc::SIGTERM, ours as *const () as usize);
                libc::signal(libc::SIGINT, foreign);
            }
        });
        assert_eq!(disposition(libc::SIGTERM).sa_sigaction, ours as *const () as usize);
        assert_ne!(disposition(libc::SIGINT).sa_sigaction, foreign);
    }
}
