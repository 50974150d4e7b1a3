//! The seam: all that the library needs of a GPU's driver. Each vendor implements it once.
//!
//! No call changes the thread's current context, or waits for the whole device.

use std::ops::Range;

use crate::error::Result;

/// The GPU that has some of the caller's memory, and the caller's stream for that memory.
pub(super) trait Gpu: Send + Sync {
    /// Marks the end of the work that is on the caller's stream now.
    fn mark(&self) -> Result<Box<dyn Mark>>;

    /// A new queue, whose copies wait for none of the caller's streams.
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// A point in the caller's stream.
pub(super) trait Mark: Send {
    fn has_passed(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}

pub(super) trait Queue: Send + Sync {
    /// Lets the GPU reach `pages` directly, unless it already can. They stay pinned.
    ///
    /// # Safety
    /// They must be whole pages that are never freed.
    unsafe fn pin(&self, pages: &mut [u8]) -> Result<()>;

    /// Copies between `host` and the `device` ranges, one after another. When it returns, with an
    /// error too, the GPU touches neither any more.
    ///
    /// # Safety
    /// The ranges must be this GPU's memory, which the caller may read or write as `direction`
    /// needs, and together no longer than `host`.
    unsafe fn copy(
        &self,
        direction: Direction,
        host: &mut [u8],
        device: &mut dyn Iterator<Item = Range<u64>>,
    ) -> Result<()>;
}
