//! A box of a named tensor, and the geometry of boxes.

use std::fmt::{self, Display};
use std::ops::Range;

use safetensors::Dtype;

use crate::error::{Error, ErrorKind, Result};

/// The most dimensions of a tensor, which is also NumPy's limit.
pub const MAX_DIMENSIONS: usize = 64;

/// A box of a tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    /// The index of its first element.
    pub offset: Vec<usize>,
    /// Its length in each dimension.
    pub shape: Vec<usize>,
}

impl Region {
    fn range(&self, axis: usize) -> Range<usize> {
        self.offset[axis]..self.offset[axis] + self.shape[axis]
    }

    fn with_range(&self, axis: usize, range: Range<usize>) -> Self {
        let mut region = self.clone();
        (region.offset[axis], region.shape[axis]) = (range.start, range.len());
        region
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements that both have, if there are any.
    pub(super) fn intersection(&self, other: &Self) -> Option<Self> {
        let axis = |axis| {
            let (ours, theirs) = (self.range(axis), other.range(axis));
            let (start, end) = (ours.start.max(theirs.start), ours.end.min(theirs.end));
            (start < end).then(|| (start, end - start))
        };
        let (offset, shape) = (0..self.shape.len()).map(axis).collect::<Option<_>>()?;
        Some(Self { offset, shape })
    }

    /// Disjoint boxes that have all its elements but those of `inner`, which lies within it.
    pub(super) fn without(mut self, inner: &Self) -> Vec<Self> {
        let mut rest = Vec::new();
        for axis in 0..self.shape.len() {
            let (outer, inner) = (self.range(axis), inner.range(axis));
            let sides = [outer.start..inner.start, inner.end..outer.end].into_iter();
            rest.extend(sides.filter(|it| !it.is_empty()).map(|it| self.with_range(axis, it)));
            self = self.with_range(axis, inner);
        }
        rest
    }
}

/// As a slice is written in NumPy.
impl Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |(start, len): (&usize, &usize)| format!("{start}:{}", start + len);
        write!(f, "[{}]", Vec::from_iter(self.offset.iter().zip(&self.shape).map(axis)).join(", "))
    }
}

/// A named tensor, and the box of it that an owner has or a reader wants. The box's bytes are in
/// C order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Any text but `__metadata__`.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    /// The box.
    pub region: Region,
}

impl Tensor {
    /// All of a tensor.
    pub fn whole(name: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Self {
        let shape = shape.into();
        let region = Region { offset: vec![0; shape.len()], shape: shape.clone() };
        Self { name: name.into(), dtype, shape, region }
    }

    /// Only the box of this `shape` that starts at `offset`.
    #[must_use]
    pub fn shard(self, offset: impl Into<Vec<usize>>, shape: impl Into<Vec<usize>>) -> Self {
        Self { region: Region { offset: offset.into(), shape: shape.into() }, ..self }
    }

    /// The number of bytes in the box, or an error if it is no box of the tensor.
    pub fn byte_len(&self) -> Result<usize> {
        self.check_box()?;
        if !self.dtype.bitsize().is_multiple_of(8) {
            let cause = format!("has dtype {}, whose elements are not whole bytes", self.dtype);
            return Err(self.error(ErrorKind::InvalidInput, cause));
        }
        Ok(self.region.shape.iter().product::<usize>() * self.element_len())
    }

    pub(super) fn element_len(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    /// After this, no sum or product of its numbers overflows.
    pub(super) fn check_box(&self) -> Result<()> {
        let (whole, Region { offset, shape }) = (&self.shape, &self.region);
        let dimensions = whole.len().max(offset.len()).max(shape.len());
        if dimensions > MAX_DIMENSIONS {
            let cause = format!("has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}");
            return Err(self.error(ErrorKind::Limit, cause));
        }
        let mut lens = whole.iter().map(|&len| len.max(1));
        if lens.try_fold(self.dtype.bitsize(), usize::checked_mul).is_none() {
            return Err(self.error(ErrorKind::Limit, format!("has too large a shape, {whole:?}")));
        }
        let fits = |at: usize| offset[at].checked_add(shape[at]).is_some_and(|it| it <= whole[at]);
        if offset.len() != whole.len() || shape.len() != whole.len() || !(0..dimensions).all(fits) {
            let cause = format!("of shape {whole:?} has no box of shape {shape:?} at {offset:?}");
            return Err(self.error(ErrorKind::InvalidInput, cause));
        }
        Ok(())
    }

    pub(super) fn error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        named(&self.name, kind, cause)
    }
}

/// An error about a tensor, where `cause` completes a sentence that starts with its name.
pub(super) fn named(name: &str, kind: ErrorKind, cause: impl Display) -> Error {
    Error::new(kind, format!("tensor {name:?} {cause}"))
}
