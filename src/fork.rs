//! Surviving a fork. The child has the parent's memory but only one of its threads, so a lock
//! that another thread held at that moment would stay locked for ever.
//!
//! State that the child has no use for records its [`Origin`], and is left alone there. State
//! that the child may use is in a [`ForkSafe`] lock, which makes the fork wait.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread;

use crate::error::{Error, Result};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);
/// How many times this process, or one before it, has forked.
static FORKS_MADE: AtomicU64 = AtomicU64::new(0);
/// How many threads hold [`ForkSafe`] locks, or [`FORKING`].
static HOLDERS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = usize::MAX;
static WORK: OnceLock<Work> = OnceLock::new();

/// What runs at a fork, while no other thread holds a [`ForkSafe`] lock.
pub(crate) struct Work {
    pub before: fn(),
    pub in_parent: fn(),
    pub in_child: fn(),
}

/// A fork by a thread that holds a lock, from a signal handler, runs none of it.
fn run(part: fn(&Work) -> fn()) {
    WORK.get().filter(|_| HELD.get() == 1).into_iter().for_each(|work| part(work)());
}

thread_local! {
    /// How many [`ForkSafe`] locks this thread holds. A fork that it is making counts as one.
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// Installs the handlers once. Unlike `std::sync::Once`, `pthread_once` survives a fork.
#[inline]
fn watch_forks() {
    extern "C" fn install() {
        // SAFETY: the handlers have no preconditions, and go when this library is unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    static ONCE: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(Acquire) {
        // SAFETY: only this call touches the control word.
        unsafe { libc::pthread_once(ONCE.as_ptr(), install) };
        IS_DONE.store(true, Release);
    }
}

extern "C" fn before_fork() {
    // A signal handler may fork on a thread that holds a lock, and must not wait for itself.
    if HELD.replace(HELD.get() + 1) == 0 {
        while HOLDERS.compare_exchange_weak(0, FORKING, Acquire, Relaxed).is_err() {
            thread::yield_now();
        }
    }
    run(|work| work.before);
}

/// A number that changes with each fork, in the parent too.
pub(crate) fn count() -> u64 {
    watch_forks();
    FORKS_MADE.load(Acquire)
}

extern "C" fn in_parent() {
    run(|work| work.in_parent);
    after_fork();
}

fn after_fork() {
    FORKS_MADE.fetch_add(1, Release);
    if HELD.replace(HELD.get() - 1) == 1 {
        HOLDERS.store(0, Release);
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    run(|work| work.in_child);
    if let Some(mut unshared) = UNSHARED.try_lock() {
        for &descriptor in ManuallyDrop::new(std::mem::take(&mut *unshared)).iter() {
            // SAFETY: its `Unshared` is from another process now, and so never closes it again.
            unsafe { libc::close(descriptor) };
        }
    }
    after_fork();
}

static UNSHARED: ForkSafe<BTreeSet<RawFd>> = ForkSafe::new(BTreeSet::new());

/// A descriptor that a forked child closes at once, and must not use. A child that kept a socket
/// would keep its port, and hide the parent's death from its peers.
pub(crate) struct Unshared<T: AsRawFd>(ManuallyDrop<T>, Origin);

impl<T: AsRawFd> Unshared<T> {
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let mut unshared = UNSHARED.lock();
        let opened = open()?;
        unshared.insert(opened.as_raw_fd());
        Ok(Self(ManuallyDrop::new(opened), Origin::here()))
    }

    pub fn is_open(&self) -> bool {
        self.1.is_here()
    }
}

impl<T: AsRawFd> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        if self.is_open() {
            let mut unshared = UNSHARED.lock();
            unshared.remove(&self.0.as_raw_fd());
            // SAFETY: nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Only the first call counts.
pub(crate) fn around_each_fork(work: Work) {
    let _no_fork = NoFork::begin();
    WORK.get_or_init(|| work);
}

/// The process in which something was made. Unlike a process id, it is checked with no system call.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u64);

impl Origin {
    #[inline]
    pub fn here() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Refuses the use of something that a forked child has inherited.
    #[inline]
    pub fn check(self) -> Result<()> {
        let message = "the transport belongs to the parent process; open a new one after a fork";
        self.is_here().then_some(()).ok_or_else(|| Error::invalid(message))
    }
}

/// Makes other threads' forks wait while it lives. A fork that is only waiting keeps nobody out,
/// so holders may wait for each other.
struct NoFork(PhantomData<*const ()>);

impl NoFork {
    fn begin() -> Self {
        watch_forks();
        if HELD.replace(HELD.get() + 1) == 0 {
            while HOLDERS.fetch_update(Acquire, Relaxed, |count| count.checked_add(1)).is_err() {
                thread::yield_now();
            }
        }
        Self(PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        if HELD.replace(HELD.get() - 1) == 1 {
            HOLDERS.fetch_sub(1, Release);
        }
    }
}

/// A lock that is never held at a fork. Hold it briefly, and run none of the user's code under it.
pub(crate) struct ForkSafe<T>(Mutex<T>);

pub(crate) struct Guard<'a, T> {
    // Declared first, so unlocked before a fork may go ahead.
    guard: MutexGuard<'a, T>,
    _no_fork: NoFork,
}

impl<T> ForkSafe<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let _no_fork = NoFork::begin();
        Guard { guard: crate::lock(&self.0), _no_fork }
    }

    /// It waits neither for a holder nor, as far as it can tell, for a fork.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        (HELD.get() > 0 || HOLDERS.load(Relaxed) != FORKING).then_some(())?;
        let _no_fork = NoFork::begin();
        Some(Guard { guard: self.0.try_lock().ok()?, _no_fork })
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
