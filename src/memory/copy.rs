//! Copies selected bytes to the caller's buffers, or to a result of their own.

use std::sync::Arc;

use super::batch_mut::MAPPED_FROM;
use super::{Batch, Destination, Pieces, Pool};
use crate::error::{Error, ErrorKind, Result};

/// How many bytes slow work handles before it asks whether it is still wanted.
pub(crate) const BLOCK: usize = 4 << 20;

pub(crate) fn called_off() -> Error {
    Error::new(ErrorKind::Failed, "the fetch was called off")
}

/// Fills `buffers`, one after another, from the start of `from` or of its `pieces`.
fn fill<'a>(
    from: &[u8],
    pieces: Option<&Pieces>,
    buffers: impl IntoIterator<Item = &'a mut [u8]>,
    is_wanted: impl Fn() -> bool,
) -> Result<()> {
    let mut offset = 0;
    for block in buffers.into_iter().flat_map(|buffer| buffer.chunks_mut(BLOCK)) {
        is_wanted().then_some(()).ok_or_else(called_off)?;
        match pieces {
            Some(pieces) => pieces.gather(from, offset, block),
            None => block.copy_from_slice(&from[offset..][..block.len()]),
        }
        offset += block.len();
    }
    Ok(())
}

impl Pool {
    /// Copies `from`, or its `pieces`. If they go `to` the caller's buffers, the result is empty.
    #[inline]
    pub fn copy(
        self: &Arc<Self>,
        from: &[u8],
        pieces: Option<&Pieces>,
        to: Option<&mut Destination>,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Batch> {
        let len = pieces.map_or(from.len(), |pieces| pieces.len as usize);
        match to {
            None if pieces.is_none() && len < MAPPED_FROM => Batch::copy_from(from),
            None => self.filled(len, |to| fill(from, pieces, [to], is_wanted)),
            Some(to) => {
                fill(from, pieces, to.buffers(0..len), is_wanted).map(|()| Batch::default())
            }
        }
    }
}
