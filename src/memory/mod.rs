//! Every byte that the library owns or lends to a NIC, behind types that are safe to use.
#![allow(unsafe_code)]

mod allocations;
mod arena;
mod batch;
mod batch_mut;
mod capacity;
mod claims;
mod deferred;
mod destination;
mod exposed;
pub(crate) mod headroom;
mod huge_pages;
mod landing;
mod mapping;
mod packet;
mod pieces;
mod pool;
mod quota;
mod region;
mod selection;
mod shared;
mod view;
mod writer;

pub(crate) use batch::WeakBatch;
pub use batch::{Batch, Meta};
pub use batch_mut::BatchMut;
pub(crate) use deferred::{Deferred, Leftover, deferring, log, wake};
pub(crate) use destination::Buffers;
pub use destination::Destination;
pub(crate) use exposed::Exposed;
pub(crate) use huge_pages::HugePageAllocator;
pub(crate) use landing::{Chunk, Landed, Landing, Unscattered};
pub(crate) use packet::{PacketBuffer, StreamBuffer};
pub(crate) use pieces::{Pieces, Stride};
pub(crate) use pool::Pool;
pub(crate) use region::{Cost, Region, Regions, Registrar, Registrars, Remote};
pub use selection::{Selection, Span};
pub(crate) use view::{Attachment, Views};
pub use writer::BatchWriter;

/// Results and allocations start at a multiple of this.
pub(crate) const ALIGN: usize = 64;
