//! A batch whose size is not known in advance.

use std::io;

use super::{Batch, BatchMut};
use crate::error::Result;

/// Growth doubles up to this step, so that a long batch reserves little more than it needs.
const MAX_STEP: usize = 32 << 20;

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
            self.batch.resize(end.max(self.batch.len() + self.batch.len().min(MAX_STEP)))?;
        }
        self.batch[self.written..end].copy_from_slice(bytes);
        self.written = end;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
