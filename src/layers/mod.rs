//! Ways to fetch that are built on the trait alone, so that every backend has them.

mod pump;
mod source;

mod placement;
mod prefetch;
mod ranges;
mod stream;
#[cfg(feature = "tensors")]
pub mod tensors;

pub use placement::Placement;
pub use prefetch::Prefetch;
pub use ranges::FetchRanges;
pub use stream::Stream;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
