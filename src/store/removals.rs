//! Which versions have lately been unpublished.
//!
//! An owner forgets the waits of a reader that is paused for longer than the lease. When that
//! reader asks again, this record shows whether its version came and went meanwhile.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::key::Key;

/// At least this many of the latest keys are remembered, and at most twice as many.
pub(super) const REMEMBERED: usize = 7 << 11;

/// By the hash of a key: the highest version that it lost, and the count at its latest loss.
type Losses = FxHashMap<u64, (u64, u64)>;

#[derive(Default)]
pub(crate) struct Removals {
    count: u64,
    recent: Losses,
    older: Losses,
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
        let loss = self.recent.entry(FxBuildHasher.hash_one(key)).or_default();
        *loss = (loss.0.max(version), self.count);
    }

    /// More keys have gone than can be remembered.
    pub(super) fn add_too_many(&mut self) {
        let count = self.count + 1;
        *self = Self { count, recent_since: count, forgotten: count, ..Self::default() };
    }

    /// False only if `key` has surely lost no version from `least` up since the count was `since`.
    pub fn may_include(&self, since: u64, key: &Key, least: u64) -> bool {
        let hash = FxBuildHasher.hash_one(key);
        let mut losses = [&self.recent, &self.older].into_iter().filter_map(|it| it.get(&hash));
        since < self.forgotten || losses.any(|&(version, at)| version >= least && at > since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
