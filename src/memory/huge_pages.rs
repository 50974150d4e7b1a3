//! Batches too short for a huge page of their own, cut one after another from shared ones.
//!
//! libfabric's shm has the kernel pin a batch's pages for each read. With small pages, that takes
//! longer than the copy.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::BatchMut;
use super::mapping::{HUGE_PAGE, Mapping, whole_pages};
use crate::error::Result;
use crate::fork::Origin;
use crate::lock;

const LENGTHS: Range<usize> = 64 << 10..HUGE_PAGE;
/// Each part may cost the process one of its 65,530 mappings.
const MAX_PARTS: usize = 8192;
/// The address space that is taken at a time. Its huge pages appear as they are first written.
const BLOCK: usize = 16 * HUGE_PAGE;
/// Freeing a part breaks up its neighbours' huge page, so this much of the latest to be dropped
/// stays mapped.
const SLACK: usize = 4 * HUGE_PAGE;

/// The memory that no batch has. It lives only while a part does.
#[derive(Default)]
struct Unused {
    uncut: Option<Mapping>,
    dropped: VecDeque<Mapping>,
}

#[derive(Default)]
pub(crate) struct HugePageAllocator(Mutex<Weak<Mutex<Unused>>>);

impl HugePageAllocator {
    /// Zeroed pages that no earlier batch had.
    pub fn allocate(&self, len: usize) -> Result<BatchMut> {
        let mut current = lock(&self.0);
        if !LENGTHS.contains(&len) || current.strong_count() >= MAX_PARTS {
            drop(current);
            return BatchMut::zeroed(len);
        }
        let unused = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&unused);
        let uncut = lock(&unused).uncut.take();
        let mut mapping = match uncut {
            Some(uncut) if uncut.len() >= len => uncut,
            too_short => {
                free(too_short);
                Mapping::anonymous(BLOCK)?
            }
        };
        lock(&unused).uncut = Some(mapping.split_off(whole_pages(len)));
        Ok(BatchMut::in_huge_page(HugePagePart { mapping, unused, origin: Origin::here() }, len))
    }

    /// Frees all that no batch has.
    pub fn clear(&self) {
        let unused = lock(&self.0).upgrade();
        let Unused { uncut, dropped } =
            unused.map(|unused| std::mem::take(&mut *lock(&unused))).unwrap_or_default();
        free(uncut.into_iter().chain(dropped));
    }
}

fn free(parts: impl IntoIterator<Item = Mapping>) {
    parts.into_iter().for_each(|part| part.split_huge_pages());
}

pub(super) struct HugePagePart {
    pub mapping: Mapping,
    unused: Arc<Mutex<Unused>>,
    origin: Origin,
}

impl Drop for HugePagePart {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if !self.origin.is_here() {
            return;
        }
        let mut unused = lock(&self.unused);
        unused.dropped.push_front(self.mapping.split_off(0));
        let mut total = 0;
        let is_kept = |part: &&Mapping| {
            total += part.len();
            total <= SLACK
        };
        let kept = unused.dropped.iter().take_while(is_kept).count();
        let oldest = unused.dropped.split_off(kept);
        drop(unused);
        free(oldest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_start_zeroed_and_outlast_their_neighbours() {
        let (huge_pages, mut kept) = (HugePageAllocator::default(), Vec::new());
        // Several blocks' worth, of lengths that do not divide one.
        for number in 1..=120_u8 {
            let len = LENGTHS.start + usize::from(number) * 16_001;
            let mut batch = huge_pages.allocate(len).unwrap();
            assert!(*batch == vec![0; len]);
            batch.fill(number);
            kept.extend((number % 2 == 0).then(|| (number, batch.freeze())));
        }
        huge_pages.clear();
        assert_eq!(lock(&huge_pages.0).strong_count(), kept.len());
        assert!(kept.iter().all(|(number, batch)| **batch == vec![*number; batch.len()]));
    }

    #[test]
    fn batches_past_the_most_parts_are_ordinary_ones() {
        let huge_pages = HugePageAllocator::default();
        let _all: Vec<_> =
            (0..=MAX_PARTS).map(|_| huge_pages.allocate(LENGTHS.start).unwrap()).collect();
        assert_eq!(lock(&huge_pages.0).strong_count(), MAX_PARTS);
    }
}
