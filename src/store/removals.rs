//! Which versions have lately been unpublished.
//!
//! An owner forgets the waits of a reader that is paused for longer than the lease. When that
//! reader asks again, this record shows whether its version came and went meanwhile. It also tells
//! a request for an exact version that comes too late from one that comes too early.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::key::Key;

/// At least this many of the latest keys are remembered, and at most twice as many.
pub(super) const REMEMBERED: usize = 7 << 11;

/// How many of a key's earlier, higher losses are told apart.
const MOST_HIGHER: usize = 8;

/// A version that a key has lost, and the count of removals then.
#[derive(Clone, Copy, Default)]
struct Loss {
    version: u64,
    at: u64,
}

/// A loss hides every earlier one whose version was no higher.
#[derive(Default)]
struct Losses {
    latest: Loss,
    /// Oldest, and so highest, first. Empty unless the key's versions have gone down.
    higher: Vec<Loss>,
}

impl Losses {
    fn add(&mut self, loss: Loss) {
        let earlier = std::mem::replace(&mut self.latest, loss);
        self.higher.retain(|it| it.version > loss.version);
        if earlier.version > loss.version {
            self.higher.push(earlier);
        }
        if self.higher.len() > MOST_HIGHER {
            self.higher[0].at = self.higher.remove(1).at;
        }
    }
}

/// By the hash of a key.
type ByKey = FxHashMap<u64, Losses>;

#[derive(Default)]
pub(crate) struct Removals {
    count: u64,
    recent: ByKey,
    older: ByKey,
    /// The count when `recent` was begun.
    recent_since: u64,
    /// Removals up to this count have been forgotten.
    forgotten: u64,
}

impl Removals {
    /// How many there have been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// `key` no longer has `version` or a later one.
    pub(super) fn add(&mut self, key: &Key, version: u64) {
        if self.recent.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
            self.forgotten = std::mem::replace(&mut self.recent_since, self.count);
        }
        self.count += 1;
        let losses = self.recent.entry(FxBuildHasher.hash_one(key)).or_default();
        losses.add(Loss { version, at: self.count });
    }

    /// More keys have gone than can be remembered.
    pub(super) fn add_too_many(&mut self) {
        let count = self.count + 1;
        *self = Self { count, recent_since: count, forgotten: count, ..Self::default() };
    }

    /// Latest first.
    fn losses(&self, key: &Key) -> impl Iterator<Item = &Losses> {
        let hash = FxBuildHasher.hash_one(key);
        [&self.recent, &self.older].into_iter().filter_map(move |losses| losses.get(&hash))
    }

    /// The version that `key` last lost, if that is remembered.
    pub(super) fn last_version(&self, key: &Key) -> Option<u64> {
        self.losses(key).next().map(|losses| losses.latest.version)
    }

    /// False only if `key` has surely lost no version from `least` up since the count was `since`.
    pub fn may_include(&self, since: u64, key: &Key, least: u64) -> bool {
        let mut all = self.losses(key).flat_map(|it| it.higher.iter().chain([&it.latest]));
        since < self.forgotten || all.any(|loss| loss.version >= least && loss.at > since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_loss_neither_revives_nor_hides_a_higher_one() {
        let (mut removals, key) = (Removals::default(), Key::from("weights"));
        [5, 3, 0].into_iter().for_each(|version| removals.add(&key, version));
        assert!(removals.may_include(0, &key, 4) && !removals.may_include(1, &key, 4));
        assert!(removals.may_include(1, &key, 3) && !removals.may_include(2, &key, 1));
        assert_eq!(removals.last_version(&key), Some(0));
    }

    #[test]
    fn only_a_later_loss_of_a_high_enough_version_counts_until_it_is_forgotten() {
        let (mut removals, key) = (Removals::default(), Key::from("weights"));
        removals.add(&key, 5);
        assert!(removals.may_include(0, &key, 5));
        assert!(!removals.may_include(0, &key, 6) && !removals.may_include(1, &key, 5));

        (0..REMEMBERED as u64).for_each(|other| removals.add(&other.into(), 9));
        assert!(removals.may_include(0, &key, 5) && !removals.may_include(0, &key, 6));
        (0..2 * REMEMBERED as u64).for_each(|other| removals.add(&other.into(), 9));
        assert!(removals.may_include(0, &key, 6));
        assert!(!removals.may_include(removals.count() - 100, &key, 0));
    }
}
