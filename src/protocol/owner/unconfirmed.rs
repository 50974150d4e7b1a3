//! Replies that carried bytes or pages under a pin, and that the requester has yet to release.
//!
//! Pages that have been sent cannot be taken back: the kernel keeps the whole batch until the
//! requester reads the reply or exits. So an owner sends only a little ahead of the releases.

use rustc_hash::FxHashMap;

use crate::memory::WeakBatch;
use crate::store::Generation;

/// Past either of these, a reply waits for the earlier ones. The outbox has room for more.
const MOST_BYTES: u64 = 24 << 20;
const MOST_REPLIES: usize = 4096;

/// What one reply carried.
#[derive(Clone, Copy)]
pub(super) enum Load {
    Bytes(u64),
    /// Those of the generation with this number. They count once, however many replies have them.
    Pages(u64),
}

struct Pages {
    memory: WeakBatch,
    size: u64,
    replies: usize,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    pages: FxHashMap<u64, Pages>,
    bytes: u64,
    replies: usize,
}

impl Unconfirmed {
    /// Counts a reply from `generation`, and says so, if there is room. One always fits.
    pub fn add(&mut self, load: Load, generation: &Generation) -> bool {
        let size = generation.meta().size;
        let more = match load {
            Load::Bytes(len) => len,
            Load::Pages(number) if self.pages.contains_key(&number) => 0,
            Load::Pages(_) => size,
        };
        let is_too_much = self.bytes > 0 && more > 0 && self.bytes + more > MOST_BYTES;
        if is_too_much || self.replies == MOST_REPLIES {
            return false;
        }
        (self.bytes, self.replies) = (self.bytes + more, self.replies + 1);
        if let Load::Pages(number) = load {
            let new = || Pages { memory: generation.batch.downgrade(), size, replies: 0 };
            self.pages.entry(number).or_insert_with(new).replies += 1;
        }
        true
    }

    pub fn remove(&mut self, load: Load) {
        self.replies -= 1;
        match load {
            Load::Bytes(len) => self.bytes -= len,
            Load::Pages(number) => {
                let pages = self.pages.get_mut(&number).expect("it was added");
                pages.replies -= 1;
                if pages.replies == 0 {
                    self.bytes -= pages.size;
                    self.pages.remove(&number);
                }
            }
        }
    }

    /// The pages that only these replies keep.
    pub fn held_bytes(&self) -> u64 {
        self.pages.values().filter(|pages| !pages.memory.is_alive()).map(|pages| pages.size).sum()
    }
}
