//! Operations in flight, and the contexts by which completions name them.

use std::cell::UnsafeCell;
use std::collections::VecDeque;

use super::calls::Context;

/// How many other operations start before a context is used again. A provider may report one
/// completion twice, and the repeat must find its context still free.
const QUARANTINE: usize = 2048;

/// A `fi_context2`. The provider may write to it, and we never look inside.
type Scratch = UnsafeCell<[usize; 8]>;
const _: () = assert!(size_of::<Scratch>() == size_of::<libfabric_sys::fi_context2>());

/// A table of `T`s, each with a context at a fixed address.
pub(super) struct Operations<T> {
    scratch: Vec<Scratch>,
    slots: Vec<Option<T>>,
    free: VecDeque<u32>,
}

impl<T> Operations<T> {
    /// The caller keeps at most `capacity` in flight.
    pub fn new(capacity: usize) -> Self {
        let len = capacity + QUARANTINE;
        Self {
            scratch: (0..len).map(|_| Scratch::default()).collect(),
            slots: (0..len).map(|_| None).collect(),
            free: (0..len as u32).collect(),
        }
    }

    /// The context that the next [`start`](Self::start) takes.
    pub fn next_context(&self) -> Context {
        Context(self.scratch[self.free[0] as usize].get().expose_provenance())
    }

    pub fn start(&mut self, operation: T) {
        let index = self.free.pop_front().expect("the quarantine is never used up");
        self.slots[index as usize] = Some(operation);
    }

    /// `None` if `context` is null, not ours, or already finished.
    pub fn finish(&mut self, context: Context) -> Option<T> {
        let offset = context.0.checked_sub(self.scratch.as_ptr().addr())?;
        let index = (offset % size_of::<Scratch>() == 0).then(|| offset / size_of::<Scratch>())?;
        let operation = self.slots.get_mut(index)?.take()?;
        self.free.push_back(index as u32);
        Some(operation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_foreign_and_repeated_contexts_finish_nothing() {
        let mut operations = Operations::new(1);
        let first = operations.next_context();
        operations.start(0);
        for wrong in [0, first.0 - 64, first.0 + 8, first.0 + 64, usize::MAX] {
            assert_eq!(operations.finish(Context(wrong)), None);
        }
        assert_eq!(operations.finish(first), Some(0));
        for later in 1..=QUARANTINE {
            let context = operations.next_context();
            operations.start(later);
            assert_eq!(operations.finish(first), None);
            assert_eq!(operations.finish(context), Some(later));
        }
    }
}
