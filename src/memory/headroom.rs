//! Refuses work while memory is nearly gone.
//!
//! A failed allocation of a few bytes ends a Rust process, and even an error needs some. So the
//! library stops taking memory a little early, and leaves the rest for errors and for the program.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::mapping::{Mapping, no_memory};
use crate::error::Result;

const HEADROOM: usize = 8 << 20;
/// How much may be taken between two checks.
const STEP: usize = 2 << 20;
/// The records that go with one fetch or batch. An allocator that is short of addresses gives
/// each a page of its own.
const RECORDS: usize = 16 << 10;

/// An estimate, so threads may overwrite each other's counts.
static TAKEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// What this thread has yet to add to that. Threads that all wrote it would slow each other.
    static UNTOLD: Cell<usize> = const { Cell::new(0) };
}

/// Notes that `len` bytes and their records are being taken, and fails if little would be left.
#[inline]
pub(crate) fn take(len: usize) -> Result<()> {
    let own = UNTOLD.get() + len + RECORDS;
    UNTOLD.set(if own < STEP / 16 { own } else { 0 });
    if own < STEP / 16 && TAKEN.load(Relaxed) < STEP {
        return Ok(());
    }
    let taken = TAKEN.load(Relaxed) + own;
    TAKEN.store(taken.min(STEP), Relaxed);
    if taken < STEP { Ok(()) } else { check(len) }
}

#[cold]
fn check(len: usize) -> Result<()> {
    // The allocator may have room that the kernel does not see. It is asked second, since glibc
    // keeps more memory for good once it has mapped and freed a block of this size.
    if !Mapping::would_fit(HEADROOM) && !allocator_has(HEADROOM) {
        let cause = "this process has under 8 MiB left; drop results, or raise `ulimit -v`";
        return Err(no_memory(len, cause));
    }
    TAKEN.store(0, Relaxed);
    Ok(())
}

fn allocator_has(len: usize) -> bool {
    let mut block = Vec::<u8>::new();
    let has_it = block.try_reserve_exact(len).is_ok();
    // The optimiser takes an allocation that nothing uses to have succeeded, and leaves it out.
    std::hint::black_box(block);
    has_it
}

/// An empty vector with room for `len` bytes.
#[inline]
pub(super) fn vector(len: usize) -> Result<Vec<u8>> {
    take(len)?;
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|error| no_memory(len, error))?;
    Ok(vector)
}

#[cfg(test)]
mod tests {
    /// Only a release build optimises enough to fail this.
    #[test]
    fn the_allocator_is_really_asked() {
        assert!(super::allocator_has(100) && !super::allocator_has(1 << 60));
    }
}
