//! Tables that grow with the work outstanding, and must give the memory back.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::error::{Error, ErrorKind, Result};

/// A table with room for this many entries is too small to be worth shrinking.
const SMALL: usize = 1024;

pub(crate) fn is_sparse(len: usize, capacity: usize) -> bool {
    capacity > SMALL && len < capacity / 8
}

/// Frees most of a table that is nearly empty, which also makes it quick to scan again.
pub(crate) fn shrink<K: Eq + Hash, V>(table: &mut FxHashMap<K, V>) {
    if is_sparse(table.len(), table.capacity()) {
        table.shrink_to(2 * table.len());
    }
}

pub(crate) fn shrink_queue<T>(queue: &mut VecDeque<T>) {
    if is_sparse(queue.len(), queue.capacity()) {
        queue.shrink_to(2 * queue.len());
    }
}

/// Makes room for one more entry. A large table doubles, which may take more memory than is left.
#[inline]
pub(crate) fn reserve<K: Eq + Hash, V>(table: &mut FxHashMap<K, V>) -> Result<()> {
    table.try_reserve(1).map_err(|error| {
        let message = format!("cannot grow a table past {} entries: {error}", table.len());
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

/// Leaves the `most` items whose `key` is least, in order, without sorting the rest.
pub(crate) fn keep_first<T, K: Ord>(items: &mut Vec<T>, most: usize, key: impl Fn(&T) -> K) {
    if items.len() > most {
        items.select_nth_unstable_by_key(most, &key);
        items.truncate(most);
    }
    items.sort_unstable_by_key(key);
}
