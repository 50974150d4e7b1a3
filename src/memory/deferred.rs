//! Keeps slow or foreign destructors out of the engine's lock.
//!
//! The last handle to a batch can go anywhere in the engine, and freeing it may unmap gigabytes
//! or run the user's code. Such values are wrapped in [`Deferred`], and whoever holds the lock
//! collects them with [`deferring`].

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// Values whose drop was put off. Dropping this runs their destructors.
pub(crate) type Garbage = Vec<Box<dyn Send>>;

thread_local! {
    static COLLECTED: RefCell<Option<Garbage>> = const { RefCell::new(None) };
}

/// Runs `work`, and returns the [`Deferred`] values that it dropped.
pub(crate) fn deferring<R>(work: impl FnOnce() -> R) -> (R, Garbage) {
    struct Restore(Option<Garbage>);
    impl Drop for Restore {
        fn drop(&mut self) {
            drop(swap(self.0.take()));
        }
    }
    // A transport may be dropped by another thread-local's destructor, after ours has run.
    fn swap(next: Option<Garbage>) -> Option<Garbage> {
        COLLECTED.try_with(|collected| collected.replace(next)).ok().flatten()
    }
    let _outer = Restore(swap(Some(Garbage::new())));
    let result = work();
    (result, swap(None).unwrap_or_default())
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
        let _ = COLLECTED.try_with(|collected| {
            if let Some(garbage) = collected.borrow_mut().as_mut()
                && let Some(value) = self.0.take()
            {
                garbage.push(Box::new(value));
            }
        });
    }
}
