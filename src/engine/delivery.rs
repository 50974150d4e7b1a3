//! The last step of a fetch: checking bytes that have arrived, and copying them where they belong.

use std::hash::Hasher;
use std::sync::Arc;

use twox_hash::XxHash3_64;

use super::task::{QUICK_COPY, QUICK_PIECES};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{BLOCK, Batch, Destination, Meta, Pieces, Pool, Unscattered, called_off};
use crate::protocol::action::{Checksums, Path};
use crate::store::checksum;

/// Bytes on their way to the caller.
pub(crate) struct Arrived {
    pub(super) bytes: Bytes,
    pub(super) meta: Meta,
    pub(super) path: Path,
    pub(super) checksums: Checksums,
}

pub(super) enum Bytes {
    /// The result, as it is.
    Final(Batch),
    /// The result is a copy of these or, with `pieces`, of some of them.
    ToCopy { from: Batch, pieces: Option<Arc<Pieces>>, to: Option<Destination> },
    /// Reads have put `len` bytes in the caller's buffers, but for those of the short ones.
    InPlace { destination: Destination, len: usize, rest: Option<Unscattered> },
}

/// A fetch's result, yet to be counted and handed over. The caller's buffers are
/// already back, but for `unfilled`.
pub(crate) struct Delivered {
    pub(super) result: Result<Batch>,
    pub(super) path: Path,
    pub(super) len: usize,
    /// The caller's buffers, if their bytes failed the check, since the fetch may start over.
    pub(super) unfilled: Option<Destination>,
}

fn compare(found: Option<u64>, expected: u64) -> Result<()> {
    let message = "the bytes do not match the owner's checksum: they were damaged on the way, or \
                   the owner's memory changed after it was published";
    let is_right = found.ok_or_else(called_off)? == expected;
    is_right.then_some(()).ok_or_else(|| Error::new(ErrorKind::Checksum, message))
}

fn verify(bytes: &[u8], checksums: &Checksums, is_wanted: impl Fn() -> bool) -> Result<()> {
    checksums.iter().try_for_each(|(range, expected)| {
        compare(checksum(&bytes[range.clone()], &is_wanted).filter(|_| is_wanted()), *expected)
    })
}

fn verify_in_place(
    destination: &mut Destination,
    checksums: &Checksums,
    is_wanted: impl Fn() -> bool,
) -> Result<()> {
    checksums.iter().try_for_each(|(range, expected)| {
        let mut hasher = XxHash3_64::new();
        let mut blocks = destination.buffers(range.clone()).flat_map(|it| it.chunks(BLOCK));
        let hashed = blocks.try_for_each(|block| is_wanted().then(|| hasher.write(block)));
        compare(hashed.map(|()| hasher.finish()), *expected)
    })
}

impl Arrived {
    /// The length of the result.
    #[inline]
    pub(super) fn len(&self) -> usize {
        match &self.bytes {
            Bytes::ToCopy { pieces: Some(pieces), .. } => pieces.len as usize,
            Bytes::Final(batch) | Bytes::ToCopy { from: batch, .. } => batch.len(),
            Bytes::InPlace { len, .. } => *len,
        }
    }

    /// Whether it is better delivered at once, under the engine's lock.
    #[inline]
    pub(super) fn is_quick(&self) -> bool {
        let (copied, copies) = match &self.bytes {
            Bytes::Final(_) | Bytes::InPlace { rest: None, .. } => (0, 0),
            Bytes::InPlace { rest: Some(rest), destination, .. } => {
                (rest.bytes.len(), destination.buffer_count())
            }
            Bytes::ToCopy { pieces, to, .. } => {
                let pieces = pieces.as_ref().map_or(0, |pieces| pieces.count());
                (self.len(), pieces + to.as_ref().map_or(0, Destination::buffer_count))
            }
        };
        self.checksums.is_empty() && copied <= QUICK_COPY && copies <= QUICK_PIECES
    }

    pub(super) fn deliver(self, pool: &Arc<Pool>, is_wanted: impl Fn() -> bool) -> Delivered {
        let (len, Self { bytes, meta, path, checksums }) = (self.len(), self);
        let mut unfilled = None;
        let is_copy = matches!(bytes, Bytes::ToCopy { .. });
        let filled = |mut destination: Destination| {
            destination.set_filled(len);
            Batch::default()
        };
        let result = match bytes {
            Bytes::Final(batch) => verify(&batch, &checksums, is_wanted).map(|()| batch),
            Bytes::ToCopy { from, pieces, mut to } => verify(&from, &checksums, &is_wanted)
                .and_then(|()| pool.copy(&from, pieces.as_deref(), to.as_mut(), is_wanted))
                .map(|copy| to.map_or(copy, filled)),
            Bytes::InPlace { mut destination, rest, .. } => {
                match rest.is_none_or(|rest| rest.scatter(&mut destination, &is_wanted)) {
                    true => match verify_in_place(&mut destination, &checksums, is_wanted) {
                        Ok(()) => Ok(filled(destination)),
                        Err(error) => {
                            unfilled = Some(destination);
                            Err(error)
                        }
                    },
                    false => Err(called_off()),
                }
            }
        };
        let path = if path == Path::Shared && is_copy { Path::Copied } else { path };
        Delivered { result: result.map(|batch| batch.with_meta(meta)), path, len, unfilled }
    }
}
