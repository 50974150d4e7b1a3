//! A copy between the ring and other host memory, which leaves nothing in the CPU's caches.
//!
//! The GPU reads a slot more slowly while its bytes are in a cache. `memcpy` avoids the caches only
//! for copies far longer than a block.

/// Like `copy_from_slice`.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::*;

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);
    const PREFETCH_DISTANCE: usize = 2048;

    assert_eq!(to.len(), from.len());
    // SAFETY: any bytes are a valid line.
    let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
    let (from_head, from) = from.split_at(head.len());
    let (from_lines, from_tail) = from.split_at(size_of_val(lines));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: each load and store is within its line, a prefetch may name any address, and the
    // fence orders the stores before anything else can look at them.
    unsafe {
        for (line, from) in lines.iter_mut().zip(from_lines.chunks_exact(size_of::<Line>())) {
            _mm_prefetch(from.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast(), _MM_HINT_T1);
            for (index, part) in line.0.iter_mut().enumerate() {
                _mm_stream_si128(part, _mm_loadu_si128(from.as_ptr().cast::<__m128i>().add(index)));
            }
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_copies_exactly_its_bytes_at_every_alignment() {
        let from = Vec::from_iter(1..=255);
        for (start, len) in (0..64).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let (mut found, mut expected) = ([0; 300], [0; 300]);
            super::copy(&mut found[start..][..len], &from[start % 7..][..len]);
            expected[start..][..len].copy_from_slice(&from[start % 7..][..len]);
            assert_eq!(found, expected);
        }
    }
}
