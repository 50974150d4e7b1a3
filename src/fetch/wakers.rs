//! The tasks that wait for one thing.

use std::task::Waker;

use rustc_hash::FxHashMap;

/// Each distinct waker once. The usual single one takes no allocation.
#[derive(Default)]
pub(crate) struct Wakers {
    first: Option<Waker>,
    /// By the two pointers that [`Waker::will_wake`] compares.
    others: FxHashMap<(usize, usize), Waker>,
}

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        match &self.first {
            None => self.first = Some(waker.clone()),
            Some(first) if first.will_wake(waker) => {}
            Some(_) => {
                let identity = (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr());
                self.others.entry(identity).or_insert_with(|| waker.clone());
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Under the engine's lock, each is left for a helper thread, so none can hold up another.
    pub fn wake_all(self) {
        self.first.into_iter().chain(self.others.into_values()).for_each(crate::memory::wake);
    }
}
