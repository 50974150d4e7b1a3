//! The bytes of a benchmark's batches. Under two seeds, no word is the same at the same offset.

use std::hint::black_box;

const STEP: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Content {
    seed: u64,
}

impl Content {
    /// Contents that differ from those of any other number, and from any slice of them.
    pub fn numbered(number: u64) -> Self {
        Self { seed: number.wrapping_mul((1 << 40) + 1) }
    }

    /// The contents from `offset`, a multiple of 8, onwards.
    pub fn starting_at(self, offset: usize) -> Self {
        assert!(offset.is_multiple_of(8));
        Self { seed: self.seed.wrapping_add(offset as u64 / 8) }
    }

    /// Gives each word in turn. Adding, where multiplying would do, lets the loops vectorize.
    fn words(self) -> impl FnMut() -> u64 {
        let mut word = self.seed.wrapping_mul(STEP);
        move || {
            word = word.wrapping_add(STEP);
            word
        }
    }

    pub fn fill(self, bytes: &mut [u8]) {
        let mut next = self.words();
        let (words, tail) = bytes.as_chunks_mut();
        words.iter_mut().for_each(|word| *word = next().to_le_bytes());
        tail.copy_from_slice(&next().to_le_bytes()[..tail.len()]);
    }

    pub fn verify(self, bytes: &[u8], len: usize) -> Result<(), String> {
        let mut next = self.words();
        let (words, tail) = bytes.as_chunks();
        let wrong =
            words.iter().fold(0, |wrong, word| wrong | (u64::from_le_bytes(*word) ^ next()));
        if bytes.len() != len || wrong != 0 || !next().to_le_bytes().starts_with(tail) {
            return Err(format!("a batch of {len} bytes arrived with wrong bytes"));
        }
        Ok(())
    }
}

/// The least work that touches every byte.
pub fn read_every_byte(bytes: &[u8]) {
    let (words, tail) = bytes.as_chunks();
    let sum = tail.iter().map(|&byte| u64::from(byte)).sum();
    black_box(words.iter().fold(sum, |sum: u64, word| sum.wrapping_add(u64::from_le_bytes(*word))));
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_changed_byte_another_length_or_other_contents_fail_to_verify() {
        let content = super::Content::numbered(1);
        for len in [1, 8, 77] {
            let mut bytes = vec![0; len];
            content.fill(&mut bytes);
            assert!(content.verify(&bytes, len).is_ok());
            assert!(content.verify(&bytes[..len - 1], len).is_err());
            assert!(content.starting_at(64).verify(&bytes, len).is_err());
            assert!(super::Content::numbered(2).verify(&bytes, len).is_err());
            for at in 0..len {
                bytes[at] ^= 1;
                assert!(content.verify(&bytes, len).is_err());
                bytes[at] ^= 1;
            }
        }
    }
}
