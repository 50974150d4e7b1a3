//! Limits the mappings of shared pages, so that the program keeps room for its own.
//!
//! The kernel joins neighbouring private mappings into one, but each mapping of a file takes one
//! of the 65,530 that a process has by default. Each also takes addresses, of which it has 128 TiB.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAPPINGS: usize = 32 << 10;
const BYTES: usize = 64 << 40;

static USED_MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static USED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// One mapping's part of the quota, until it is dropped.
pub(super) struct Quota(usize);

impl Quota {
    /// For a mapping that serves one batch or one result. It leaves a quarter of the quota.
    pub fn take(len: usize) -> io::Result<Self> {
        Self::take_up_to(len, MAPPINGS / 4 * 3, BYTES / 4 * 3)
    }

    /// For a mapping that serves any number of results.
    pub fn take_reserve(len: usize) -> io::Result<Self> {
        Self::take_up_to(len, MAPPINGS, BYTES)
    }

    fn take_up_to(len: usize, most_mappings: usize, most_bytes: usize) -> io::Result<Self> {
        let mappings = USED_MAPPINGS.fetch_add(1, Relaxed);
        let bytes = USED_BYTES.fetch_add(len, Relaxed);
        let quota = Self(len);
        if mappings >= most_mappings || bytes + len > most_bytes {
            return Err(io::Error::other(format!(
                "this process has {mappings} mappings of shared pages, of {bytes} bytes, and the \
                 rest are left to the program"
            )));
        }
        Ok(quota)
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        USED_MAPPINGS.fetch_sub(1, Relaxed);
        USED_BYTES.fetch_sub(self.0, Relaxed);
    }
}
