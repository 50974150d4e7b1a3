//! GPU memory, as the source of a batch and the destination of a fetch.
//!
//! [`DeviceMemory`] describes the memory. [`snapshot`] copies it into a batch to publish, and
//! [`fetch_into_device`] fills it. Both are built on the [`Transport`](crate::Transport) trait
//! alone, so every backend has them, and both pass the bytes through pinned host memory.
//!
//! [`snapshot`]: ../trait.Transport.html#method.snapshot
//! [`fetch_into_device`]: ../trait.Transport.html#method.fetch_into_device
#![allow(unsafe_code)]

mod gpu;

mod cuda;

mod ring;
mod threads;
mod uncached;

mod memory;
mod pieces;

mod fetch;
mod snapshot;

pub use cuda::{CudaSurvey, survey_cuda};
pub use memory::DeviceMemory;

#[cfg(doctest)]
#[doc = include_str!("../../docs/gpu.md")]
struct Manual;
