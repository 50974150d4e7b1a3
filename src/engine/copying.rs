//! Bulk copies: the bytes that a NIC moves in software, outside the engine's lock.

use super::Engine;
use crate::nic::{BulkCopy, Nic};

pub(crate) struct Copying {
    rail: usize,
    pub copy: Box<dyn BulkCopy>,
    /// Another thread would find work too.
    pub has_more: bool,
}

impl<N: Nic + ?Sized> Engine<N> {
    /// Rails take turns.
    pub fn next_copy(&mut self) -> Option<Copying> {
        let (count, last) = (self.nics.len(), self.copied_rail);
        let mut rails = (last + 1..count).chain(0..=last);
        let (rail, copy) = rails.find_map(|rail| Some((rail, self.nics[rail].next_copy()?)))?;
        self.copied_rail = rail;
        Some(Copying { rail, copy, has_more: self.nics.iter().any(|nic| nic.has_copies()) })
    }

    pub fn finish_copy(&mut self, Copying { rail, copy, .. }: Copying) {
        self.nics[rail].finish_copy(copy, &mut |event| self.state.on_event(rail, event));
    }
}
