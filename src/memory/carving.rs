//! Batches too short for a huge page of their own, cut one after another from shared ones.
//!
//! libfabric's shm has the kernel pin a batch's pages for each read. With small pages, that takes
//! longer than the copy.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use super::mapping::{HUGE_PAGE, Mapping};
use crate::error::Result;
use crate::lock;

/// The address space that is taken at a time. Its huge pages appear as they are first written.
const BLOCK: usize = 16 * HUGE_PAGE;
/// Unmapping a piece breaks up its neighbours' huge page, so this much of the latest to be dropped
/// stays mapped.
const SLACK: usize = 4 * HUGE_PAGE;

static STOCK: Mutex<Weak<Mutex<Stock>>> = Mutex::new(Weak::new());

/// The memory that no batch has. It lives only while a piece does.
#[derive(Default)]
struct Stock {
    uncut: Option<Mapping>,
    dropped: VecDeque<Mapping>,
}

/// Zeroed pages that no earlier piece had.
pub(super) struct Piece {
    pub mapping: Mapping,
    stock: Arc<Mutex<Stock>>,
}

impl Piece {
    /// `len` is less than a huge page.
    pub fn cut(len: usize) -> Result<Self> {
        let mut current = lock(&STOCK);
        let stock = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&stock);
        let uncut = lock(&stock).uncut.take().filter(|uncut| uncut.len() >= len);
        let mut mapping = uncut.map_or_else(|| Mapping::anonymous(BLOCK), Ok)?;
        let rest = mapping.split_off(len.next_multiple_of(rustix::param::page_size()));
        lock(&stock).uncut = Some(rest);
        Ok(Self { mapping, stock })
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let dropped = &mut lock(&self.stock).dropped;
        dropped.push_back(self.mapping.split_off(0));
        while dropped.iter().map(Mapping::len).sum::<usize>() > SLACK {
            dropped.pop_front();
        }
    }
}
