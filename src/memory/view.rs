//! A reader's mappings of the sealed files that owners send.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustc_hash::FxHashMap;

use super::batch::Storage;
use super::mapping::{FileMode, HUGE_PAGE, Mapping};
use super::quota::Quota;
use super::shared::SEALS;
use super::{Batch, WeakBatch};

/// A whole batch that came with a packet.
pub(crate) enum Attachment {
    /// From this process.
    Batch(Batch),
    /// From another process. It has not been checked.
    File(OwnedFd),
}

/// Maps `range` of a sealed file that is at least that long. Writing to it would copy the page.
pub(super) fn map(file: BorrowedFd<'_>, range: Range<usize>, quota: Quota) -> io::Result<Batch> {
    // The kernel maps a huge page only where its place in the file and its address line up.
    let unit = if range.len() >= HUGE_PAGE { HUGE_PAGE } else { rustix::param::page_size() };
    let skipped = range.start % unit;
    let mapping = Mapping::file(file, range.start - skipped..range.end, FileMode::Read)?;
    // SAFETY: the range is within the mapping. The seals stop the file from shrinking and from
    // gaining writers, and its one writable mapping belongs to a `Batch` in a member of the job.
    Ok(unsafe {
        Batch::new(mapping.start().add(skipped), range.len(), Storage::View(mapping, quota))
    })
}

/// Makes results of attachments. Each has a mapping of its own, so that it can be made writable
/// with no copy. Once the process has too many, the results of one generation share one.
#[derive(Default)]
pub(crate) struct Views {
    /// By owner and generation.
    whole: FxHashMap<(u64, u64), WeakBatch>,
}

impl Views {
    /// `range` of the generation called `id`, which has `size` bytes.
    pub fn get(
        &mut self,
        attachment: Attachment,
        id: (u64, u64),
        size: usize,
        range: Range<usize>,
    ) -> io::Result<Batch> {
        let wrong_length = || io::Error::other("the pages have the wrong length");
        let whole = match attachment {
            Attachment::Batch(whole) => whole.shown(),
            Attachment::File(file) => {
                if !rustix::fs::fcntl_get_seals(&file)?.contains(SEALS) {
                    return Err(io::Error::other("the file is not sealed"));
                }
                if rustix::fs::fstat(&file)?.st_size as usize != super::mapping::room_for(size) {
                    return Err(wrong_length());
                }
                if let Ok(quota) = Quota::take(range.len()) {
                    return map(file.as_fd(), range, quota);
                }
                self.whole(file.as_fd(), id, size)?
            }
        };
        (whole.len() == size).then(|| whole.slice(range)).ok_or_else(wrong_length)
    }

    fn whole(&mut self, file: BorrowedFd<'_>, id: (u64, u64), size: usize) -> io::Result<Batch> {
        if let Some(whole) = self.whole.get(&id).and_then(WeakBatch::upgrade) {
            return Ok(whole);
        }
        // Published again and then lapsed, a bare mapping would be discarded while this table can
        // still revive it. A guarded one never is.
        let whole = map(file, 0..size, Quota::take_reserve(size)?)?.with_guard(());
        self.whole.insert(id, whole.downgrade());
        Ok(whole)
    }

    /// Forgets the mappings that no result has any more.
    pub fn sweep(&mut self) {
        self.whole.retain(|_, whole| whole.is_alive());
        crate::table::shrink(&mut self.whole);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_not_sealed_or_has_another_length_is_not_mapped() {
        let flags = rustix::fs::MemfdFlags::CLOEXEC | rustix::fs::MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create("test", flags).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        let get = |size| {
            Views::default().get(Attachment::File(file.try_clone().unwrap()), (0, 0), size, 0..size)
        };
        assert!(get(4096).unwrap_err().to_string().contains("not sealed"));
        rustix::fs::fcntl_add_seals(&file, SEALS).unwrap();
        assert!(get(8192).unwrap_err().to_string().contains("wrong length"));
        assert_eq!(*get(4096).unwrap(), [0; 4096]);
    }

    #[test]
    fn a_mapping_that_later_results_may_share_is_never_discarded() {
        let mut batch = crate::memory::BatchMut::allocate(2 << 20, true).unwrap();
        batch.fill(7);
        let (batch, mut views) = (batch.freeze(), Views::default());
        let mut get =
            || batch.with_file(|file| views.whole(file, (0, 0), batch.len())).unwrap().unwrap();
        let republished = get();
        // SAFETY: it is the only handle, and is not read again.
        unsafe { republished.discard() };
        assert!(*get() == *batch);
    }
}
