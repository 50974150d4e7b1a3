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

const CARVED: Range<usize> = 64 << 10..HUGE_PAGE;
/// Each piece may cost the process one of its 65,530 mappings.
const MAX_PIECES: usize = 8192;
/// The address space that is taken at a time. Its huge pages appear as they are first written.
const BLOCK: usize = 16 * HUGE_PAGE;
/// Freeing a piece breaks up its neighbours' huge page, so this much of the latest to be dropped
/// stays mapped.
const SLACK: usize = 4 * HUGE_PAGE;

/// The memory that no batch has. It lives only while a piece does.
#[derive(Default)]
struct Stock {
    uncut: Option<Mapping>,
    dropped: VecDeque<Mapping>,
}

#[derive(Default)]
pub(crate) struct Carver(Mutex<Weak<Mutex<Stock>>>);

impl Carver {
    /// Zeroed pages that no earlier batch had.
    pub fn allocate(&self, len: usize) -> Result<BatchMut> {
        let mut current = lock(&self.0);
        if !CARVED.contains(&len) || current.strong_count() >= MAX_PIECES {
            drop(current);
            return BatchMut::zeroed(len);
        }
        let stock = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&stock);
        let uncut = lock(&stock).uncut.take();
        let mut mapping = match uncut {
            Some(uncut) if uncut.len() >= len => uncut,
            too_short => {
                free(too_short);
                Mapping::anonymous(BLOCK)?
            }
        };
        lock(&stock).uncut = Some(mapping.split_off(whole_pages(len)));
        Ok(BatchMut::carved(Piece { mapping, stock, origin: Origin::here() }, len))
    }

    /// Frees all that no batch has.
    pub fn clear(&self) {
        let stock = lock(&self.0).upgrade();
        let Stock { uncut, dropped } =
            stock.map(|stock| std::mem::take(&mut *lock(&stock))).unwrap_or_default();
        free(uncut.into_iter().chain(dropped));
    }
}

fn free(parts: impl IntoIterator<Item = Mapping>) {
    parts.into_iter().for_each(|part| part.split_huge_pages());
}

pub(super) struct Piece {
    pub mapping: Mapping,
    stock: Arc<Mutex<Stock>>,
    origin: Origin,
}

impl Drop for Piece {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if !self.origin.is_here() {
            return;
        }
        let mut stock = lock(&self.stock);
        stock.dropped.push_front(self.mapping.split_off(0));
        let mut total = 0;
        let is_kept = |part: &&Mapping| {
            total += part.len();
            total <= SLACK
        };
        let kept = stock.dropped.iter().take_while(is_kept).count();
        let oldest = stock.dropped.split_off(kept);
        drop(stock);
        free(oldest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_start_zeroed_and_outlast_their_neighbours() {
        let (carver, mut kept) = (Carver::default(), Vec::new());
        // Several blocks' worth, of lengths that do not divide one.
        for number in 1..=120_u8 {
            let len = CARVED.start + usize::from(number) * 16_001;
            let mut batch = carver.allocate(len).unwrap();
            assert!(*batch == vec![0; len]);
            batch.fill(number);
            kept.extend((number % 2 == 0).then(|| (number, batch.freeze())));
        }
        carver.clear();
        assert_eq!(lock(&carver.0).strong_count(), kept.len());
        assert!(kept.iter().all(|(number, batch)| **batch == vec![*number; batch.len()]));
    }

    #[test]
    fn batches_past_the_most_pieces_are_ordinary_ones() {
        let carver = Carver::default();
        let _all: Vec<_> =
            (0..=MAX_PIECES).map(|_| carver.allocate(CARVED.start).unwrap()).collect();
        assert_eq!(lock(&carver.0).strong_count(), MAX_PIECES);
    }
}
