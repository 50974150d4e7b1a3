//! What to fetch, and how.

use std::ops::{Bound, RangeBounds};
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
use crate::key::{Key, Rank};
use crate::memory::{Deferred, Target};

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
    pub fn within(self, size: u64) -> Result<std::ops::Range<u64>> {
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

/// The options of a [`Request`], as a backend reads them. Each is set by the method of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// See [`Request::range`].
    pub range: Span,
    /// See [`Request::min_version`].
    pub min_version: Option<u64>,
    /// See [`Request::generation`].
    pub generation: Option<u64>,
    /// See [`Request::checksum`].
    pub checksum: bool,
    /// See [`Request::hold`].
    pub hold: bool,
    /// See [`Request::max_len`].
    pub max_len: Option<u64>,
    /// See [`Request::deadline`].
    pub deadline: Option<Duration>,
}

/// A fetch to be made: an owner, a key, and options.
///
/// ```
/// use batch_transport::Request;
///
/// let header = Request::new(3, "weights").min_version(7).range(..4096).checksum();
/// ```
pub struct Request {
    /// The rank that has the batch.
    pub owner: Rank,
    /// The batch's key.
    pub key: Key,
    /// Everything else.
    pub options: Options,
    pub(crate) target: Option<Deferred<Target>>,
}

impl Request {
    /// Asks for the whole of the batch that `owner` has under `key` now.
    pub fn new(owner: impl Into<Rank>, key: impl Into<Key>) -> Self {
        Self { owner: owner.into(), key: key.into(), options: Options::default(), target: None }
    }

    /// Fetches only these bytes. A range past the end is [`ErrorKind::OutOfRange`].
    #[must_use]
    pub fn range(mut self, range: impl RangeBounds<u64>) -> Self {
        self.options.range = Span::new(range);
        self
    }

    /// Fetches no bytes, only the [`Meta`](crate::Meta), which has the size.
    #[must_use]
    pub fn meta_only(self) -> Self {
        self.range(0..0)
    }

    /// Waits until the key exists at `version` or later; 0 waits until it exists. The wait lasts
    /// as long as the owner is alive and not shutting down.
    #[must_use]
    pub fn min_version(mut self, version: u64) -> Self {
        self.options.min_version = Some(version);
        self
    }

    /// Accepts only this [`Meta::generation`](crate::Meta::generation). If it is neither
    /// published nor [held](Self::hold) by this rank, the fetch gives [`ErrorKind::Changed`].
    /// It takes the place of [`min_version`](Self::min_version).
    #[must_use]
    pub fn generation(mut self, generation: u64) -> Self {
        self.options.generation = Some(generation);
        self
    }

    /// Has both sides hash the bytes. A mismatch is [`ErrorKind::Checksum`].
    #[must_use]
    pub fn checksum(mut self) -> Self {
        self.options.checksum = true;
        self
    }

    /// Fetches no bytes, but keeps the generation readable by [`generation`](Self::generation),
    /// even if it is replaced or removed, until the result is dropped.
    #[must_use]
    pub fn hold(mut self) -> Self {
        self.options.hold = true;
        self.meta_only()
    }

    /// Gives [`ErrorKind::TooLarge`], before allocating, rather than fetch more than `len` bytes.
    #[must_use]
    pub fn max_len(mut self, len: u64) -> Self {
        self.options.max_len = Some(len);
        self
    }

    /// Gives [`ErrorKind::Timeout`] unless the fetch ends within `total`, progress or not.
    #[must_use]
    pub fn deadline(mut self, total: Duration) -> Self {
        self.options.deadline = Some(total);
        self
    }
}

impl Clone for Request {
    fn clone(&self) -> Self {
        // Only a request on its way from `fetch_into` to a backend has a target.
        Self { options: self.options, ..Self::new(self.owner, &self.key) }
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Request").field(&self.owner).field(&self.key).field(&self.options).finish()
    }
}
