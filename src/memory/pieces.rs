//! The pieces of a selection: finding them by their place in the result, and copying them together.

use std::ops::Range;
use std::sync::Arc;

use twox_hash::XxHash3_64;

use super::mapping::no_memory;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{MAX_BATCH_LEN, MAX_PIECES};

/// See [`Selection::strided`](super::Selection::strided).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stride {
    pub start: u64,
    pub length: u64,
    pub stride: u64,
    pub count: u64,
}

/// A piece of a list: where it starts in the batch, and where it ends in the result.
#[derive(Clone, Copy)]
#[repr(C)]
struct Listed {
    start: u64,
    result_end: u64,
}

#[derive(Clone)]
enum Layout {
    Stride(Stride),
    /// No piece is empty.
    List(Arc<Vec<Listed>>),
}

/// A selection of several pieces. An *offset* counts bytes of the result.
pub(crate) struct Pieces {
    layout: Layout,
    /// How many bytes at the start of the layout are not selected.
    skipped: u64,
    /// A hash of the layout, if it is a list.
    digest: u64,
    pub len: u64,
    /// A range of the batch that has every piece.
    pub extent: Range<u64>,
}

fn past_any_batch() -> Error {
    Error::new(
        ErrorKind::OutOfRange,
        "the selection ends past 4 TiB, the size of the largest batch",
    )
}

fn too_long() -> Error {
    Error::new(ErrorKind::Limit, "the selection has more than 4 TiB, which is the limit")
}

impl Pieces {
    pub fn strided(layout: Stride) -> Result<Self> {
        let Stride { start, length, stride, count } = layout;
        let end = match count.checked_sub(1) {
            None => start.into(),
            Some(last) => {
                u128::from(last) * u128::from(stride) + u128::from(start) + u128::from(length)
            }
        };
        let end = u64::try_from(end).ok().filter(|&end| end <= MAX_BATCH_LEN);
        let extent = start..end.ok_or_else(past_any_batch)?;
        let len = length.checked_mul(count).filter(|&len| len <= MAX_BATCH_LEN);
        Ok(Self {
            layout: Layout::Stride(layout),
            skipped: 0,
            digest: 0,
            len: len.ok_or_else(too_long)?,
            extent,
        })
    }

    pub fn listed(ranges: impl IntoIterator<Item = Range<u64>>) -> Result<Self> {
        let too_many = || {
            let message = format!("the selection has more than {MAX_PIECES} ranges, the limit");
            Error::new(ErrorKind::Limit, message)
        };
        let ranges = ranges.into_iter();
        if ranges.size_hint().0 > MAX_PIECES {
            return Err(too_many());
        }
        let mut list = Vec::<Listed>::new();
        let (mut len, mut lowest, mut highest, mut last_end) = (0, u64::MAX, 0, None);
        for (index, Range { start, end }) in ranges.enumerate() {
            if index == MAX_PIECES {
                return Err(too_many());
            } else if start > end {
                let message = format!("range {index}, {start}..{end}, ends before it starts");
                return Err(Error::new(ErrorKind::OutOfRange, message));
            } else if end > MAX_BATCH_LEN {
                return Err(past_any_batch());
            }
            (len, highest) = (len + (end - start), highest.max(end));
            if len > MAX_BATCH_LEN {
                return Err(too_long());
            } else if start == end {
                continue;
            }
            match list.last_mut().filter(|_| last_end == Some(start)) {
                Some(neighbour) => neighbour.result_end = len,
                None => {
                    list.try_reserve(1).map_err(|error| no_memory(size_of_val(&*list), error))?;
                    list.push(Listed { start, result_end: len });
                }
            }
            (lowest, last_end) = (lowest.min(start), Some(end));
        }
        let extent = lowest.min(highest)..highest;
        // SAFETY: a `Listed` is two integers, with no padding.
        let bytes =
            unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), size_of_val(&*list)) };
        let digest = XxHash3_64::oneshot(bytes);
        Ok(Self { layout: Layout::List(Arc::new(list)), skipped: 0, digest, len, extent })
    }

    /// Equal for selections that were made alike, in any process.
    pub fn fingerprint(&self) -> u64 {
        let layout = match self.layout {
            Layout::Stride(Stride { start, length, stride, count }) => {
                [start, length, stride, count]
            }
            Layout::List(_) => [self.digest, 0, 0, 0],
        };
        XxHash3_64::oneshot_with_seed(self.skipped, layout.map(u64::to_le_bytes).as_flattened())
    }

    pub(super) fn is_one_range(&self) -> bool {
        match &self.layout {
            Layout::Stride(it) => it.count == 1 || it.stride == it.length,
            Layout::List(list) => {
                list.len() == 1 && self.len == self.extent.end - self.extent.start
            }
        }
    }

    /// The pieces that give only these offsets.
    pub fn part(&self, offsets: Range<u64>) -> Self {
        assert!(offsets.start <= offsets.end && offsets.end <= self.len);
        let extent = match offsets.end.checked_sub(1).filter(|_| !offsets.is_empty()) {
            None => self.extent.clone(),
            Some(last) => self.extent_of(self.locate(offsets.start).0, self.locate(last).0),
        };
        Self {
            layout: self.layout.clone(),
            skipped: self.skipped + offsets.start,
            digest: self.digest,
            len: offsets.end - offsets.start,
            extent,
        }
    }

    /// The shortest range that has the pieces from index `first` to `last`.
    fn extent_of(&self, first: usize, last: usize) -> Range<u64> {
        let join = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
        match self.layout {
            Layout::Stride(_) => join(self.piece(first), self.piece(last)),
            Layout::List(_) => (first..last).map(|it| self.piece(it)).fold(self.piece(last), join),
        }
    }

    /// The stride, if it is one, and where `offset` is in all of its pieces.
    pub fn stride_at(&self, offset: u64) -> Option<(Stride, u64)> {
        match self.layout {
            Layout::Stride(stride) => Some((stride, self.skipped + offset)),
            Layout::List(_) => None,
        }
    }

    /// The index of the piece that has `offset`, and how far into it that is.
    fn locate(&self, offset: u64) -> (usize, u64) {
        let offset = self.skipped + offset;
        match &self.layout {
            Layout::Stride(it) => ((offset / it.length.max(1)) as usize, offset % it.length.max(1)),
            Layout::List(list) => {
                let index = list.partition_point(|piece| piece.result_end <= offset);
                (index, offset - index.checked_sub(1).map_or(0, |before| list[before].result_end))
            }
        }
    }

    #[inline]
    fn piece(&self, index: usize) -> Range<u64> {
        let (start, length) = match &self.layout {
            Layout::Stride(it) => (it.start + index as u64 * it.stride, it.length),
            Layout::List(list) => {
                let before = index.checked_sub(1).map_or(0, |before| list[before].result_end);
                (list[index].start, list[index].result_end - before)
            }
        };
        start..start + length
    }

    /// The whole piece that has `offset`, and the place of that byte in the batch.
    pub fn piece_at(&self, offset: u64) -> (Range<u64>, u64) {
        let (index, into) = self.locate(offset);
        let piece = self.piece(index);
        let place = piece.start + into;
        (piece, place)
    }

    pub fn count(&self) -> usize {
        self.len.checked_sub(1).map_or(0, |last| self.locate(last).0 + 1 - self.locate(0).0)
    }

    /// The ranges of the batch that give these offsets.
    #[inline]
    pub fn ranges(&self, offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        assert!(offsets.start <= offsets.end && offsets.end <= self.len);
        let ((mut index, mut into), mut left) =
            (self.locate(offsets.start), offsets.end - offsets.start);
        std::iter::from_fn(move || {
            let piece = (left > 0).then(|| self.piece(index))?;
            let start = piece.start + std::mem::take(&mut into);
            let end = piece.end.min(start + left);
            (index, left) = (index + 1, left - (end - start));
            Some(start..end)
        })
    }

    /// Fills `to` with the result's bytes from `offset`. `extent` has those of [`Self::extent`].
    pub fn gather(&self, extent: &[u8], mut offset: usize, mut to: &mut [u8]) {
        let base = self.extent.start;
        while !to.is_empty() {
            let (piece, place) = self.piece_at(offset as u64);
            let from = &extent[(place - base) as usize..];
            let copied = match self.layout {
                Layout::Stride(Stride { length, stride, .. })
                    if place == piece.start && length <= to.len() as u64 =>
                {
                    copy_rows(from, length as usize, stride as usize, to)
                }
                Layout::Stride(_) => {
                    let len = to.len().min((piece.end - place) as usize);
                    to[..len].copy_from_slice(&from[..len]);
                    len
                }
                Layout::List(_) => return self.gather_listed(extent, offset, to),
            };
            (offset, to) = (offset + copied, &mut to[copied..]);
        }
    }

    fn gather_listed(&self, extent: &[u8], offset: usize, mut to: &mut [u8]) {
        let base = self.extent.start;
        for piece in self.ranges(offset as u64..(offset + to.len()) as u64) {
            let from = &extent[(piece.start - base) as usize..(piece.end - base) as usize];
            to.split_off_mut(..from.len()).expect("the pieces fill it").copy_from_slice(from);
        }
    }
}

/// Copies as many whole rows as fit in `to`, and gives their length together.
fn copy_rows(from: &[u8], length: usize, stride: usize, to: &mut [u8]) -> usize {
    #[inline(always)]
    fn each(from: &[u8], length: usize, stride: usize, to: &mut [u8]) {
        for (index, row) in to.chunks_exact_mut(length).enumerate() {
            row.copy_from_slice(&from[index * stride..][..length]);
        }
    }
    // A length that the compiler knows takes a few instructions, where `memcpy` takes a call.
    match length {
        4 => each(from, 4, stride, to),
        8 => each(from, 8, stride, to),
        16 => each(from, 16, stride, to),
        32 => each(from, 32, stride, to),
        64 => each(from, 64, stride, to),
        _ => each(from, length, stride, to),
    }
    to.len() - to.len() % length
}
