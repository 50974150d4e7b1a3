//! A list of an owner's short batches, kept in its arena, so that ranks on its host need not ask.

mod owner;
mod reader;
mod table;

// `table` takes this from here, so that its model can put loom's in its place.
use std::sync;

use twox_hash::XxHash3_64;

pub(crate) use self::owner::{Index, Listed, Listing, Role};
pub(crate) use self::reader::Reader;
use crate::key::Key;

/// Set in the tag of a version that is kept besides the newest.
const EARLIER: u64 = 1 << 62;
const OCCUPIED: u64 = 1 << 63;

/// The tag of a key's newest version.
#[inline]
fn newest_tag(key: &Key) -> u64 {
    let hash = match key {
        Key::Int(key) => XxHash3_64::oneshot(&key.to_le_bytes()),
        Key::Name(name) => XxHash3_64::oneshot(name),
    };
    hash & !EARLIER | OCCUPIED
}

fn earlier_tag(newest_tag: u64, version: u64) -> u64 {
    let both = [newest_tag, version].map(u64::to_le_bytes);
    XxHash3_64::oneshot(both.as_flattened()) | EARLIER | OCCUPIED
}

#[cfg(test)]
mod tests;
