//! The batches that this rank has published.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use crate::error::{Error, ErrorKind, Result};
use crate::key::Key;
use crate::limits::MAX_BATCH_LEN;
use crate::memory::{Batch, Deferred, Exposed, Meta, Registrars};

/// The checksum of the wire protocol.
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// One publish of one key. The store and every pin hold a reference to it.
pub(crate) struct Generation {
    pub key: Key,
    pub batch: Batch,
    /// `None` if the batch fits in a reply on every rail.
    pub exposed: Option<Arc<Deferred<Exposed>>>,
    whole_checksum: OnceLock<u64>,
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
        Ok(Generation { key, batch, exposed, whole_checksum: OnceLock::new() })
    }
}

impl Generation {
    pub fn meta(&self) -> Meta {
        self.batch.meta()
    }

    /// The checksum of `range`, if it takes no hashing.
    pub fn known_checksum(&self, range: &Range<usize>) -> Option<u64> {
        match range.len() {
            0 => Some(checksum(&[])),
            len if len == self.batch.len() => self.whole_checksum.get().copied(),
            _ => None,
        }
    }

    pub fn checksum(&self, range: Range<usize>) -> u64 {
        match range.len() == self.batch.len() {
            true => *self.whole_checksum.get_or_init(|| checksum(&self.batch)),
            false => checksum(&self.batch[range]),
        }
    }
}

pub(crate) type Published = FxHashMap<Key, Arc<Generation>>;

pub(crate) struct Store {
    published: Published,
    bytes: u64,
    last_generation: u64,
}

impl Store {
    /// Generations count up from `random`, so a restarted rank does not repeat their numbers.
    pub fn new(random: u64) -> Self {
        Self { published: Published::default(), bytes: 0, last_generation: random >> 1 }
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Generation>> {
        self.published.get(key)
    }

    /// Numbers and publishes `generation`, and returns the one that it replaces.
    pub fn insert(&mut self, mut generation: Generation) -> Option<Arc<Generation>> {
        self.last_generation += 1;
        let meta = Meta { generation: self.last_generation, ..generation.meta() };
        generation.batch = generation.batch.with_meta(meta);
        let older = self.published.insert(generation.key.clone(), Arc::new(generation));
        self.bytes = self.bytes + meta.size - older.as_ref().map_or(0, |older| older.meta().size);
        older
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Generation>> {
        self.published.remove(key).inspect(|removed| self.bytes -= removed.meta().size)
    }

    pub fn clear(&mut self) -> Published {
        self.bytes = 0;
        std::mem::take(&mut self.published)
    }

    /// The number of batches, and their size.
    pub fn usage(&self) -> (u64, u64) {
        (self.published.len() as u64, self.bytes)
    }
}
