//! Shows readers, with no system call, that an arena's owner is still there.
//!
//! The polling thread holds a robust mutex in the file. When a thread ends, even by SIGKILL, the
//! kernel takes its id out of each such mutex that it holds.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use super::Arena;

/// The bits of a robust mutex's word that have its holder's id.
const HOLDER: u32 = 0x3fff_ffff;

#[repr(C, align(64))]
pub(super) struct Presence {
    /// Room for any libc's mutex.
    mutex: [AtomicU32; 16],
    /// Which of those words the kernel changes, counted from 1. It is 0 until the mutex is held.
    word: AtomicU32,
}

const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= 64);

impl Presence {
    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.mutex.as_ptr().cast_mut().cast()
    }

    /// `None` if the owner has yet to say.
    #[inline]
    pub fn is_there(&self) -> Option<bool> {
        let word = self.mutex.get((self.word.load(Relaxed) as usize).wrapping_sub(1))?;
        fence(Acquire);
        Some(word.load(Relaxed) & HOLDER != 0)
    }
}

/// Readers trust the arena until this is dropped, or its thread ends.
pub(crate) struct Present<'a>(&'a Presence, PhantomData<*const ()>);

impl Arena {
    /// Call it once. It gives `None` where there are no robust mutexes, and readers then always ask.
    pub fn be_present(&self) -> Option<Present<'_>> {
        let (presence, mut attributes) = (&self.head().presence, MaybeUninit::uninit());
        let (mutex, attributes) = (presence.mutex(), attributes.as_mut_ptr());
        // SAFETY: both have room and are aligned, and no other thread of this process uses them.
        let is_held = unsafe {
            libc::pthread_mutexattr_init(attributes) == 0
                && libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) == 0
                && libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) == 0
                && libc::pthread_mutex_init(mutex, attributes) == 0
                && libc::pthread_mutex_lock(mutex) == 0
        };
        let present = is_held.then(|| Present(presence, PhantomData))?;
        // glibc's is the first word, and musl's the second.
        let word = usize::from(cfg!(target_env = "musl"));
        let id = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        (presence.mutex[word].load(Relaxed) == id).then_some(())?;
        presence.word.store(word as u32 + 1, Release);
        Some(present)
    }
}

impl Drop for Present<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread holds it.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}
