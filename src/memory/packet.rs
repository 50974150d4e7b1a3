//! Buffers that packets are received into, and that a result may keep instead of a copy.

use std::ops::Range;
use std::ptr::NonNull;

use super::batch::Storage;
use super::mapping::no_memory;
use super::{ALIGN, Batch};
use crate::error::Result;

pub(crate) struct PacketBuffer {
    /// The last packet.
    packet: Batch,
    capacity: usize,
    aligned_at: usize,
}

impl PacketBuffer {
    /// The byte at `aligned_at` has the alignment of a result. Pages appear only when used.
    pub fn new(capacity: usize, aligned_at: usize) -> Result<Self> {
        let mut heap = Vec::<u8>::new();
        heap.try_reserve_exact(capacity + ALIGN).map_err(|error| no_memory(capacity, error))?;
        let padding = heap.as_ptr().wrapping_add(aligned_at).align_offset(ALIGN);
        let start = NonNull::from(&mut heap.spare_capacity_mut()[padding..]).cast();
        // SAFETY: the batch is empty.
        let packet = unsafe { Batch::new(start, 0, Storage::Heap(heap)) };
        Ok(Self { packet, capacity, aligned_at })
    }

    /// Memory for the next packet. It is new if a result still has the last one's.
    pub fn vacate(&mut self) -> Result<NonNull<[u8]>> {
        if !self.packet.may_overwrite() {
            *self = Self::new(self.capacity, self.aligned_at)?;
        }
        Ok(NonNull::slice_from_raw_parts(self.packet.start(), self.capacity))
    }

    /// # Safety
    /// The first `len` bytes from [`vacate`](Self::vacate) have been written, and nothing writes
    /// there again before its next call.
    pub unsafe fn received(&mut self, len: usize) -> &Batch {
        assert!(len <= self.capacity);
        // SAFETY: passed on from the caller.
        unsafe { self.packet.set_len(len) };
        &self.packet
    }
}

/// The same for a stream, whose packets come in parts, or several at once.
pub(crate) struct StreamBuffer {
    /// Its packet is all of its capacity.
    buffer: PacketBuffer,
    unread: Range<usize>,
}

impl StreamBuffer {
    /// `None` if there is no memory.
    pub fn new(capacity: usize, aligned_at: usize) -> Option<Self> {
        let mut buffer = PacketBuffer::new(capacity, aligned_at).ok()?;
        // SAFETY: the memory is new and that long. Later writes come after `may_overwrite`.
        unsafe {
            buffer.packet.start().write_bytes(0, capacity);
            buffer.received(capacity);
        }
        Some(Self { buffer, unread: 0..0 })
    }

    /// A batch that has [`unread`](Self::unread) within it.
    pub fn whole(&self) -> &Batch {
        &self.buffer.packet
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer.packet[self.unread.clone()]
    }

    pub fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    /// Moves the unread bytes to the start, of new memory if a result has the old, and gives the
    /// room after them. `None` if there is no memory.
    #[inline]
    pub fn room(&mut self) -> Option<&mut [u8]> {
        let (len, capacity) = (self.unread.len(), self.buffer.capacity);
        let old = match self.buffer.packet.may_overwrite() {
            true => None,
            false => Some(std::mem::replace(self, Self::new(capacity, self.buffer.aligned_at)?)),
        };
        let start = self.buffer.packet.start().as_ptr();
        // SAFETY: the bytes are initialised, no other handle to them exists, and `self` is borrowed.
        let all = unsafe { std::slice::from_raw_parts_mut(start, capacity) };
        match (old, std::mem::replace(&mut self.unread, 0..len)) {
            (Some(old), _) => all[..len].copy_from_slice(old.unread()),
            (None, unread) if unread.start > 0 => all.copy_within(unread, 0),
            (None, _) => {}
        }
        Some(&mut all[len..])
    }

    /// The first `len` bytes of the room have been filled.
    pub fn advance(&mut self, len: usize) {
        self.unread.end += len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receive(buffer: &mut PacketBuffer, byte: u8) -> Batch {
        // SAFETY: the memory is ours to write, and has 100 bytes.
        unsafe {
            buffer.vacate().unwrap().cast::<u8>().write_bytes(byte, 100);
            buffer.received(100).slice(57..)
        }
    }

    #[test]
    fn memory_is_used_again_only_if_no_result_has_it() {
        let mut buffer = PacketBuffer::new(100, 57).unwrap();
        let dropped = receive(&mut buffer, 1).as_ptr();
        let [kept, next] = [2, 3].map(|byte| receive(&mut buffer, byte));
        assert_eq!(kept.as_ptr(), dropped);
        assert!(kept.is_aligned() && next.is_aligned());
        assert_eq!((&kept[..], &next[..]), (&[2; 43][..], &[3; 43][..]));
    }
}
