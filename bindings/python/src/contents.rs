//! The memory behind a `Batch` and its slices.
//!
//! torch writes to a buffer whatever its read-only flag says. So the library's own batch, which the
//! store or other results may share, is never exported: the first export makes it private memory.

use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Mutex;

use batch_transport::{Batch, BatchMut, Result};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::{lock, process};

/// Making memory private seldom copies it, so the GIL is released only where a copy would be slow.
const SLOW_TO_COPY: usize = 1 << 20;

/// Memory that Python code writes to through a pointer, with no regard for Rust's borrows.
pub struct Exposed {
    batch: BatchMut,
    bytes: NonNull<[u8]>,
}

// SAFETY: `bytes` points into `batch`, which is `Send` and is not touched while this exists.
unsafe impl Send for Exposed {}
// SAFETY: as above.
unsafe impl Sync for Exposed {}

impl Exposed {
    pub fn new(mut batch: BatchMut) -> Self {
        Self { bytes: NonNull::from(&mut batch[..]), batch }
    }

    /// Valid for reads and writes as long as the memory is neither dropped nor frozen.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub fn into_inner(self) -> BatchMut {
        self.batch
    }
}

enum State {
    Immutable(Batch),
    /// Final, so a pointer to it is valid as long as the contents are.
    Exported(Exposed),
}

/// The lock's holder never waits for the GIL, and no fork happens while it is held.
pub struct Contents {
    /// `None` only under the lock.
    state: Mutex<Option<State>>,
    len: usize,
}

/// Bytes to copy or compare, perhaps without the GIL.
pub enum Reading<'a> {
    Immutable(Batch),
    /// A write meanwhile gives a mix of old and new bytes, as with any other buffer.
    Exported(&'a [u8]),
}

impl Deref for Reading<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Immutable(batch) => batch,
            Self::Exported(bytes) => bytes,
        }
    }
}

impl Contents {
    pub fn new(batch: Batch) -> Self {
        Self { len: batch.len(), state: Mutex::new(Some(State::Immutable(batch))) }
    }

    /// Gives `range` without exporting it.
    pub fn read(&self, _: Python<'_>, range: Range<usize>) -> Reading<'_> {
        match lock(&self.state).as_ref().expect("present when unlocked") {
            State::Immutable(batch) => Reading::Immutable(batch.slice(range)),
            // SAFETY: the memory stays until `self` is dropped.
            State::Exported(memory) => Reading::Exported(unsafe { &memory.bytes.as_ref()[range] }),
        }
    }

    /// The start of memory that nothing else sees, which is valid as long as `self`.
    pub fn export(&self, py: Python<'_>) -> PyResult<NonNull<u8>> {
        let exported = || match &*lock(&self.state) {
            Some(State::Exported(memory)) => Some(memory.bytes.cast()),
            _ => None,
        };
        if let Some(start) = exported() {
            return Ok(start);
        }
        let made = match self.len < SLOW_TO_COPY {
            true => self.make_private(),
            false => process::detach_between_forks(py, || self.make_private()),
        };
        made.or_raise(py).map(|()| exported().expect("it was just made private"))
    }

    fn make_private(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let (next, result) = match state.take().expect("present when unlocked") {
            State::Immutable(batch) => match batch.into_mut() {
                Ok(private) => (State::Exported(Exposed::new(private)), Ok(())),
                Err((error, batch)) => (State::Immutable(batch), Err(error)),
            },
            exported => (exported, Ok(())),
        };
        *state = Some(next);
        result
    }
}
