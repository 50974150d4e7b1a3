//! The batches that this rank has published.

mod removals;

use std::hash::Hasher;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use twox_hash::XxHash3_64;

use self::removals::{REMEMBERED, Removals};
use crate::error::{Error, ErrorKind, Result};
use crate::key::Key;
use crate::limits::MAX_BATCH_LEN;
use crate::memory::{Batch, Deferred, Exposed, Meta, Registrars, headroom};
use crate::{lock, table};

/// How many bytes slow work handles before it asks whether it is still wanted.
pub(crate) const BLOCK: usize = 4 << 20;

/// The checksum of the wire protocol, or `None` if it stopped being wanted on the way.
pub(crate) fn checksum(bytes: &[u8], is_wanted: impl Fn() -> bool) -> Option<u64> {
    if bytes.len() <= BLOCK {
        return Some(XxHash3_64::oneshot(bytes));
    }
    let mut hasher = XxHash3_64::new();
    bytes.chunks(BLOCK).try_for_each(|block| is_wanted().then(|| hasher.write(block)))?;
    Some(hasher.finish())
}

/// One publish of one key. The store and every pin hold a reference to it.
pub(crate) struct Generation {
    pub key: Key,
    pub batch: Batch,
    /// `None` if the batch fits in a reply on every rail.
    pub exposed: Option<Arc<Deferred<Exposed>>>,
    whole_checksum: OnceLock<u64>,
    /// Held while that is computed, so that many readers cost one hash.
    hashing_whole: Mutex<()>,
}

/// Makes generations, which is slow, without the engine's lock.
pub(crate) struct Publisher {
    pub registrars: Registrars,
    /// The longest batch that no rail needs registered.
    pub inline: usize,
}

impl Publisher {
    pub fn prepare(&self, key: Key, version: u64, batch: Batch) -> Result<Generation> {
        key.check()?;
        headroom::take(0).map_err(|error| error.with_key(key.clone()))?;
        let size = batch.len() as u64;
        if size > MAX_BATCH_LEN {
            let message = format!("the batch has {size} bytes, and the limit is 4 TiB");
            return Err(Error::new(ErrorKind::Limit, message).with_key(key));
        }
        let exposed = (batch.len() > self.inline)
            .then(|| Exposed::new(batch.clone(), &self.registrars))
            .transpose()
            .map_err(|error| error.with_key(key.clone()))?
            .map(|exposed| Arc::new(Deferred::new(exposed)));
        let batch = batch.with_meta(Meta { size, version, generation: 0 });
        let (whole_checksum, hashing_whole) = Default::default();
        Ok(Generation { key, batch, exposed, whole_checksum, hashing_whole })
    }
}

impl Generation {
    pub fn meta(&self) -> Meta {
        self.batch.meta()
    }

    /// The checksum of `range`, if it takes no hashing.
    pub fn known_checksum(&self, range: &Range<usize>) -> Option<u64> {
        match range.len() {
            0 => checksum(&[], || true),
            len if len == self.batch.len() => self.whole_checksum.get().copied(),
            _ => None,
        }
    }

    /// See [`checksum`].
    pub fn checksum(&self, range: Range<usize>, is_wanted: impl Fn() -> bool) -> Option<u64> {
        if range.len() < self.batch.len() {
            return checksum(&self.batch[range], is_wanted);
        }
        let _only_thread = lock(&self.hashing_whole);
        let sum = self.known_checksum(&range).or_else(|| checksum(&self.batch, is_wanted))?;
        Some(*self.whole_checksum.get_or_init(|| sum))
    }
}

pub(crate) type Published = FxHashMap<Key, Arc<Generation>>;

pub(crate) struct Store {
    published: Published,
    bytes: u64,
    last_generation: u64,
    pub removals: Removals,
}

impl Store {
    /// Generations count up from `random`, so a restarted rank does not repeat their numbers.
    pub fn new(random: u64) -> Self {
        let (published, removals) = Default::default();
        Self { published, bytes: 0, last_generation: random >> 1, removals }
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Generation>> {
        self.published.get(key)
    }

    /// Numbers and publishes `generation`, and returns the one that it replaces.
    pub fn insert(&mut self, mut generation: Generation) -> Result<Option<Arc<Generation>>> {
        table::reserve(&mut self.published).map_err(|it| it.with_key(generation.key.clone()))?;
        self.last_generation += 1;
        let meta = Meta { generation: self.last_generation, ..generation.meta() };
        generation.batch = generation.batch.with_meta(meta);
        let older = self.published.insert(generation.key.clone(), Arc::new(generation));
        self.bytes = self.bytes + meta.size - older.as_ref().map_or(0, |older| older.meta().size);
        if let Some(higher) = older.as_ref().filter(|older| older.meta().version > meta.version) {
            self.removals.add(&higher.key, higher.meta().version);
        }
        Ok(older)
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Generation>> {
        let removed = self.published.remove(key)?;
        self.bytes -= removed.meta().size;
        self.removals.add(key, removed.meta().version);
        Some(removed)
    }

    pub fn clear(&mut self) -> Published {
        self.bytes = 0;
        match self.published.len() > REMEMBERED {
            true => self.removals.add_too_many(),
            false => self
                .published
                .iter()
                .for_each(|(key, it)| self.removals.add(key, it.meta().version)),
        }
        std::mem::take(&mut self.published)
    }

    pub fn shrink(&mut self) {
        table::shrink(&mut self.published);
    }

    /// The number of batches, and their size.
    pub fn usage(&self) -> (u64, u64) {
        (self.published.len() as u64, self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_checksum_is_that_of_one_call_and_stops_when_it_is_not_wanted() {
        let bytes = crate::testing::pattern::bytes(2 * BLOCK + 77, 1);
        assert_eq!(checksum(&bytes, || true), Some(XxHash3_64::oneshot(&bytes)));
        let blocks = std::cell::Cell::new(0);
        assert_eq!(checksum(&bytes, || blocks.replace(blocks.get() + 1) == 0), None);
    }
}
