//! Memory keys that are hard to guess and never repeat.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Random bytes that make one NIC's keys its own.
pub(crate) type Seed = [u8; 16];

/// A counter under a secret permutation. Drawing 32-bit keys at random would soon repeat one.
pub(super) struct Keys {
    seed: Seed,
    half_bits: u32,
    used: u64,
}

impl Keys {
    /// `size` is the length of a key in bytes.
    pub fn new(seed: Seed, size: usize) -> Self {
        Self { seed, half_bits: 4 * size.clamp(1, 8) as u32, used: 0 }
    }

    /// A Feistel network, which is a permutation whatever the hash.
    fn permute(&self, count: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let (mut left, mut right) = (count >> self.half_bits, count & mask);
        for round in 0..4u8 {
            let mut hasher = DefaultHasher::new();
            (self.seed, round, right).hash(&mut hasher);
            (left, right) = (right, left ^ (hasher.finish() & mask));
        }
        left << self.half_bits | right
    }
}

impl Iterator for Keys {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let last = u64::MAX >> (64 - 2 * self.half_bits);
        while self.used < last {
            self.used += 1;
            // libfabric gives both of these a meaning.
            match self.permute(self.used) {
                0 | u64::MAX => {}
                key => return Some(key),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn short_keys_fit_and_run_out_before_one_repeats() {
        let keys: Vec<u64> = Keys::new([1; 16], 2).collect();
        assert!(keys.len() >= 65534 && keys.iter().all(|key| (1..1 << 16).contains(key)));
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
    }

    #[test]
    fn long_keys_depend_on_the_seed_and_use_every_bit() {
        let keys = |seed| Keys::new([seed; 16], 8).take(64).collect::<HashSet<_>>();
        assert!(keys(1).is_disjoint(&keys(2)));
        assert_eq!(keys(1).into_iter().fold(0, |all, key| all | key), u64::MAX);
    }
}
