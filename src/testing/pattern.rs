//! Test content in which every byte depends on a seed and on its offset.
//!
//! Bytes that are misplaced, stale, or from another batch do not verify.
//!
//! ```
//! use batch_transport::testing::pattern;
//!
//! let batch = pattern::bytes(1000, 7);
//! assert!(pattern::verify(&batch[13..], 7, 13).is_ok());
//! assert!(pattern::verify(&batch[13..], 7, 0).is_err());
//! ```

use std::fmt;

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The first byte that is not the pattern's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// Its offset in the batch.
    pub offset: u64,
    /// What the pattern has there.
    pub expected: u8,
    /// What the bytes have.
    pub found: u8,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byte {} is {:#04x}, not {:#04x}", self.offset, self.found, self.expected)
    }
}

impl std::error::Error for Mismatch {}

/// `len` bytes of the pattern, from its start.
pub fn bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed, 0);
    bytes
}

/// Writes the part of the pattern that starts at `offset`.
pub fn fill(bytes: &mut [u8], seed: u64, offset: u64) {
    let salt = twox_hash::XxHash3_64::oneshot(&seed.to_le_bytes());
    let mut counter = (offset / 8).wrapping_mul(STEP).wrapping_add(salt);
    let mut next = || {
        counter = counter.wrapping_add(STEP);
        (counter ^ (counter >> 29)).to_le_bytes()
    };
    let skipped = (offset % 8) as usize;
    let (head, rest) = bytes.split_at_mut(bytes.len().min(8 - skipped));
    head.copy_from_slice(&next()[skipped..][..head.len()]);
    let (words, tail) = rest.as_chunks_mut();
    words.iter_mut().for_each(|word| *word = next());
    tail.copy_from_slice(&next()[..tail.len()]);
}

/// Checks that `bytes` are the part of the pattern that starts at `offset`.
pub fn verify(bytes: &[u8], seed: u64, mut offset: u64) -> Result<(), Mismatch> {
    let mut block = [0; 8 << 10];
    for found in bytes.chunks(block.len()) {
        let expected = &mut block[..found.len()];
        fill(expected, seed, offset);
        if found != expected {
            let at = found.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
            // Memory that a faulty backend still writes to may match on the second look.
            let at = at.min(found.len() - 1);
            let offset = offset + at as u64;
            return Err(Mismatch { offset, expected: expected[at], found: found[at] });
        }
        offset += found.len() as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_verifies_at_its_own_offset_and_seed_only() {
        let whole = bytes(20_000, 3);
        for start in 0..20 {
            for end in (start..40).chain([whole.len()]) {
                assert_eq!(verify(&whole[start..end], 3, start as u64), Ok(()));
            }
        }
        assert!(verify(&whole, 4, 0).is_err());
        assert!(verify(&whole, 3, 1 << 32).is_err());
    }

    #[test]
    fn a_mismatch_names_the_first_wrong_byte() {
        let mut whole = bytes(20_000, 3);
        whole[19_999] ^= 1;
        assert_eq!(verify(&whole[5..], 3, 5).unwrap_err().offset, 19_999);
    }
}
