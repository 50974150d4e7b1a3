//! Which rank owns a key.

use std::collections::HashMap;

use twox_hash::XxHash3_64;

use crate::error::{Error, Result};
use crate::key::{Key, Rank};
use crate::request::Request;
use crate::transport::Transport;

/// Finds a key's owner: from a table, else from a hash. Every rank builds the same one.
///
/// The hash is the same on every platform and in every release. It is XXH3-64 with seed 0, of an
/// integer's 8 little-endian bytes or of a name's bytes, modulo the number of ranks.
///
/// ```
/// use batch_transport::{Placement, Rank};
///
/// let mut placement = Placement::new(4)?;
/// placement.assign("weights", 2);
/// assert_eq!(placement.owner("weights"), Rank(2));
/// assert!(placement.owner(17) < Rank(4));
/// # Ok::<(), batch_transport::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    ranks: u32,
    table: HashMap<Key, Rank>,
}

impl Placement {
    /// Hashes every key over `ranks` ranks, of which there must be at least one.
    pub fn new(ranks: u32) -> Result<Self> {
        if ranks == 0 {
            return Err(Error::invalid("a placement needs at least one rank"));
        }
        Ok(Self { ranks, table: HashMap::new() })
    }

    /// Enters `owner` in the table for `key`, and returns the entry that it replaces.
    pub fn assign(&mut self, key: impl Into<Key>, owner: impl Into<Rank>) -> Option<Rank> {
        self.table.insert(key.into(), owner.into())
    }

    /// Empties the table, so that every key is hashed again.
    pub fn clear(&mut self) {
        self.table.clear();
    }

    /// The rank that publishes `key`.
    pub fn owner(&self, key: impl Into<Key>) -> Rank {
        let key = key.into();
        self.table.get(&key).copied().unwrap_or_else(|| {
            let hash = match &key {
                Key::Int(key) => XxHash3_64::oneshot(&key.to_le_bytes()),
                Key::Name(name) => XxHash3_64::oneshot(name),
            };
            Rank((hash % u64::from(self.ranks)) as u32)
        })
    }

    /// A request for `key` from its owner, to [fetch](Transport::fetch), stream or prefetch.
    pub fn request(&self, key: impl Into<Key>) -> Request {
        let key = key.into();
        Request::new(self.owner(&key), key)
    }
}

impl<K: Into<Key>, R: Into<Rank>> Extend<(K, R)> for Placement {
    fn extend<T: IntoIterator<Item = (K, R)>>(&mut self, entries: T) {
        self.table.extend(entries.into_iter().map(|(key, owner)| (key.into(), owner.into())));
    }
}

impl dyn Transport {
    /// A [`Placement`] over the ranks of this job, with an empty table.
    pub fn placement(&self) -> Result<Placement> {
        Placement::new(self.info().ranks.ok_or_else(|| {
            Error::invalid("this rank is in no job; give the number of ranks to Placement::new")
        })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_never_changes() {
        // From the reference implementation, `xxhsum -H3`.
        let hashes: [(Key, u64); 4] = [
            (0.into(), 0xc77b_3abb_6f87_acd9),
            (0x0102_0304_0506_0708.into(), 0x908f_af19_5058_ca9e),
            ("".into(), 0x2d06_8005_38d3_94c2),
            ("weights".into(), 0x06cc_9457_3ff5_3c71),
        ];
        for (key, hash) in hashes {
            for ranks in [1, 7, 1000, u32::MAX] {
                let owner = Placement::new(ranks).unwrap().owner(&key);
                assert_eq!(u64::from(owner.0), hash % u64::from(ranks), "{key}");
            }
        }
    }

    #[test]
    fn the_table_comes_before_the_hash_until_it_is_cleared() {
        let mut placement = Placement::new(1000).unwrap();
        let hashed = placement.owner(7);
        placement.extend([(7, hashed.0 + 1)]);
        assert_eq!(placement.request(7).owner, Rank(hashed.0 + 1));
        placement.clear();
        assert_eq!(placement.owner(7), hashed);
    }

    #[test]
    fn no_ranks_is_an_error() {
        assert_eq!(Placement::new(0).unwrap_err().kind(), crate::ErrorKind::InvalidInput);
    }
}
