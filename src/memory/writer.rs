//! A batch whose size is not known in advance.

use std::io;

use super::mapping::HUGE_PAGE;
use super::{Batch, BatchMut};
use crate::error::Result;

/// The length to grow to for `needed` bytes. A short batch is copied as it grows, so it grows fast.
/// A long one is not, and each page that it takes in vain has been zeroed.
fn grown(needed: usize) -> usize {
    match needed {
        ..=HUGE_PAGE => needed.next_power_of_two(),
        _ => (needed + (needed / 16).min(32 << 20)).next_multiple_of(HUGE_PAGE),
    }
}

/// An [`io::Write`] that grows a batch in place.
#[derive(Debug)]
pub struct BatchWriter {
    batch: BatchMut,
    written: usize,
}

impl BatchWriter {
    /// Writes from the start of `batch`, and grows it when it is full.
    pub fn new(batch: BatchMut) -> Self {
        Self { batch, written: 0 }
    }

    /// The batch, cut to what was written.
    pub fn finish(mut self) -> Result<Batch> {
        self.batch.resize(self.written)?;
        Ok(self.batch.freeze())
    }
}

impl io::Write for BatchWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let end = self.written + bytes.len();
        if end > self.batch.len() {
            self.batch.resize(grown(end))?;
        }
        self.batch[self.written..end].copy_from_slice(bytes);
        self.written = end;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
