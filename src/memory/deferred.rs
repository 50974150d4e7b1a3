//! Keeps slow or foreign destructors out of the engine's lock.
//!
//! The last handle to a batch can go anywhere in the engine, and freeing it may unmap gigabytes
//! or run the user's code. Such values are wrapped in [`Deferred`], and whoever holds the lock
//! collects them with [`deferring`].

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// Values whose drop was put off. Dropping this runs their destructors.
pub(crate) type Garbage = Vec<Box<dyn Send>>;

thread_local! {
    /// The garbage of the innermost [`deferring`]. It has no destructor, so it is still there when
    /// another thread-local's drops a transport.
    static COLLECTOR: Cell<Option<NonNull<Garbage>>> = const { Cell::new(None) };
}

/// Runs `work`, and returns the [`Deferred`] values that it dropped.
#[inline]
pub(crate) fn deferring<R>(work: impl FnOnce() -> R) -> (R, Garbage) {
    struct Restore(Option<NonNull<Garbage>>);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            COLLECTOR.set(self.0);
        }
    }
    let mut garbage = Garbage::new();
    let outer = Restore(COLLECTOR.replace(Some(NonNull::from(&mut garbage))));
    let result = work();
    drop(outer);
    (result, garbage)
}

/// Runs `work` now or, inside [`deferring`], with the garbage. For wakers and loggers.
pub(crate) fn defer(work: impl FnOnce() + Send + 'static) {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            if let Some(work) = self.0.take() {
                work();
            }
        }
    }
    drop(Deferred::new(OnDrop(Some(work))));
}

/// A value that is not dropped inside [`deferring`].
pub(crate) struct Deferred<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().expect("present until consumed")
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("present until consumed")
    }
}

impl<T: Send + 'static> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("present until consumed")
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        if let Some(mut garbage) = COLLECTOR.get()
            && let Some(value) = self.0.take()
        {
            let value = Box::new(value);
            // SAFETY: `deferring` leaves its vector alone for as long as the collector points to it.
            unsafe { garbage.as_mut() }.push(value);
        }
    }
}
