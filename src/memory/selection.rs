//! Which bytes of a batch a request asks for.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::pieces::{Pieces, Stride};
use crate::error::{Error, ErrorKind, Result};

/// Bytes `start..end` of a batch. No `end` means to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub start: u64,
    /// One past the last byte.
    pub end: Option<u64>,
}

impl Span {
    /// The span that a Rust range describes.
    pub fn new(range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => Some(end.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        Self { start, end }
    }

    /// The span's place in a batch of `size` bytes, or [`ErrorKind::OutOfRange`].
    #[inline]
    pub fn within(self, size: u64) -> Result<Range<u64>> {
        let end = self.end.unwrap_or(size);
        if self.start <= end && end <= size { Ok(self.start..end) } else { Err(self.outside(size)) }
    }

    #[cold]
    fn outside(self, size: u64) -> Error {
        let end = self.end.map(|end| end.to_string()).unwrap_or_default();
        let message =
            format!("the range {}..{end} is outside the batch's {size} bytes", self.start);
        Error::new(ErrorKind::OutOfRange, message)
    }
}

/// The bytes of a batch that a request asks for: one range, a list of ranges, or a stride.
///
/// The result has the pieces one after another, in the order given. They may overlap. A selection
/// is cheap to clone, so a long list can be made once and used for many requests. One that no batch
/// could satisfy fails its fetch at once.
#[derive(Clone)]
pub struct Selection(Kind);

#[derive(Clone)]
enum Kind {
    Range(Span),
    Pieces(Arc<Pieces>),
    Refused(Error),
}

/// The whole batch.
impl Default for Selection {
    fn default() -> Self {
        Span::default().into()
    }
}

impl From<Span> for Selection {
    fn from(span: Span) -> Self {
        Self(Kind::Range(span))
    }
}

impl Selection {
    /// Up to [`MAX_PIECES`](crate::limits::MAX_PIECES) ranges.
    pub fn ranges(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self::simplest(Pieces::listed(ranges))
    }

    /// `count` pieces of `length` bytes. The first is at `start`, and each begins `stride` bytes
    /// after the one before.
    pub fn strided(start: u64, length: u64, stride: u64, count: u64) -> Self {
        Self::simplest(Pieces::strided(Stride { start, length, stride, count }))
    }

    fn simplest(pieces: Result<Pieces>) -> Self {
        match pieces {
            Err(error) => Self(Kind::Refused(error)),
            Ok(Pieces { len: 0, extent, .. }) => Span::new(extent.end..extent.end).into(),
            Ok(pieces) if pieces.is_one_range() => Span::new(pieces.extent).into(),
            Ok(pieces) => Self(Kind::Pieces(Arc::new(pieces))),
        }
    }

    /// How many bytes it takes from a batch of `size` bytes, or the error that its fetch gives.
    #[inline]
    pub fn len_in(&self, size: u64) -> Result<u64> {
        match &self.0 {
            Kind::Range(span) => span.within(size).map(|range| range.end - range.start),
            Kind::Pieces(pieces) if pieces.extent.end <= size => Ok(pieces.len),
            Kind::Pieces(pieces) => Err(Error::new(
                ErrorKind::OutOfRange,
                format!(
                    "the selection ends at {}, past the batch's {size} bytes",
                    pieces.extent.end
                ),
            )),
            Kind::Refused(error) => Err(error.clone()),
        }
    }

    /// For backends: its ranges in a batch of `size` bytes, in order. Neighbours may be joined.
    pub fn ranges_in(&self, size: u64) -> Result<impl Iterator<Item = Range<u64>> + '_> {
        self.len_in(size)?;
        let pieces = self.pieces().into_iter().flat_map(|pieces| pieces.ranges(0..pieces.len));
        let whole = self.pieces().is_none().then(|| self.extent().within(size)).transpose()?;
        Ok(pieces.chain(whole))
    }

    /// Gives the error of a selection that no batch could satisfy.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if let Kind::Refused(error) = &self.0 { Err(error.clone()) } else { Ok(()) }
    }

    /// The shortest range that has all of its bytes.
    #[inline]
    pub(crate) fn extent(&self) -> Span {
        match &self.0 {
            Kind::Range(span) => *span,
            Kind::Pieces(pieces) => Span::new(pieces.extent.clone()),
            Kind::Refused(_) => Span::new(0..0),
        }
    }

    /// `None` if it is one range.
    #[inline]
    pub(crate) fn pieces(&self) -> Option<&Arc<Pieces>> {
        if let Kind::Pieces(pieces) = &self.0 { Some(pieces) } else { None }
    }

    /// The selection that gives only `part` of this one's result.
    pub(crate) fn part(&self, part: Range<u64>) -> Self {
        match &self.0 {
            Kind::Range(span) => Span::new(span.start + part.start..span.start + part.end).into(),
            Kind::Pieces(pieces) => Self(Kind::Pieces(Arc::new(pieces.part(part)))),
            Kind::Refused(_) => self.clone(),
        }
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Range(span) => span.fmt(f),
            Kind::Pieces(pieces) => {
                write!(f, "{} bytes in pieces of {:?}", pieces.len, pieces.extent)
            }
            Kind::Refused(error) => error.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn bytes_of(selection: &Selection) -> Vec<u64> {
        selection.ranges_in(1000).unwrap().flatten().collect()
    }

    proptest! {
        #[test]
        fn any_part_of_a_selection_gives_the_bytes_that_were_listed(
            list in vec((0..40_u64, 0..9_u64), 0..12),
            [start, length, stride, count] in [0..9_u64, 0..9, 0..9, 0..9],
            cuts: [u64; 2],
        ) {
            let list = Vec::from_iter(list.into_iter().map(|(start, len)| start..start + len));
            let rows = Vec::from_iter((0..count).map(|row| start + row * stride..start + row * stride + length));
            let strided = Selection::strided(start, length, stride, count);
            for (selection, ranges) in [(Selection::ranges(list.clone()), list), (strided, rows)] {
                let all = Vec::from_iter(ranges.into_iter().flatten());
                prop_assert_eq!(&bytes_of(&selection), &all);
                let [a, b] = cuts.map(|cut| cut % (all.len() as u64 + 1));
                let part = selection.part(a.min(b)..a.max(b));
                prop_assert_eq!(bytes_of(&part), &all[a.min(b) as usize..a.max(b) as usize]);
                let extent = Vec::from_iter(part.extent().within(1000).unwrap().map(|it| it as u8));
                if let Some(pieces) = part.pieces() {
                    let mut gathered = vec![0; pieces.len as usize];
                    pieces.gather(&extent, 0, &mut gathered);
                    prop_assert!(gathered.into_iter().map(u64::from).eq(bytes_of(&part)));
                }
            }
        }
    }

    #[test]
    fn a_part_reaches_only_as_far_as_its_own_pieces() {
        let listed = Selection::ranges((0..100).rev().map(|row| row * 10..row * 10 + 2));
        assert_eq!(listed.part(4..8).extent(), Span::new(960..972));
        assert_eq!(Selection::strided(0, 2, 10, 100).part(4..8).extent(), Span::new(20..32));
    }

    #[test]
    fn a_selection_that_no_batch_could_satisfy_says_why() {
        let kind = |selection: Selection| selection.check().unwrap_err().kind();
        assert_eq!(
            kind(Selection::strided(u64::MAX, 2, u64::MAX, u64::MAX)),
            ErrorKind::OutOfRange
        );
        assert_eq!(kind(Selection::strided(0, 1 << 30, 0, 1 << 40)), ErrorKind::Limit);
        assert_eq!(
            kind(Selection::ranges([Range { start: 2, end: 1 }, 0..1])),
            ErrorKind::OutOfRange
        );
        assert_eq!(kind(Selection::ranges(std::iter::repeat(0..1))), ErrorKind::Limit);
        assert_eq!(kind(Selection::ranges((0..).map(|_| 0..0).filter(|_| true))), ErrorKind::Limit);
        let past_the_end = Selection::ranges([0..1, 9..9]).len_in(8);
        assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::OutOfRange);
    }
}
