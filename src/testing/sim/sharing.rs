//! A rail that attaches batches to packets as the same-host NIC does, and loses some of them.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::world::{one_in, world};
use crate::error::Result;
use crate::memory::{Attachment, Chunk, Registrar, Remote};
use crate::nic::{Event, Handle, Nic, Packet, Refusal, Sharing, Sleep, Traits};

pub(super) struct SharingNic<N> {
    inner: N,
    traits: Traits,
}

impl<N: Nic> SharingNic<N> {
    pub fn new(inner: N) -> Self {
        Self {
            traits: Traits {
                sharing: Sharing::Files,
                lends_past: usize::MAX,
                ..inner.traits().clone()
            },
            inner,
        }
    }
}

impl<N: Nic> Nic for SharingNic<N> {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn name(&self) -> &[u8] {
        self.inner.name()
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.inner.registrar()
    }

    fn insert(&mut self, name: &[u8]) -> Result<Handle> {
        self.inner.insert(name)
    }

    fn remove(&mut self, peer: Handle) {
        self.inner.remove(peer);
    }

    fn send(&mut self, peer: Handle, packet: &mut Packet) -> Result<(), Refusal> {
        if let Some(batch) = packet.shared.clone().filter(|_| !one_in(3)) {
            world().network.borrow_mut().attachments.insert(packet.bytes.clone(), batch);
        }
        self.inner.send(peer, packet)
    }

    fn read(&mut self, peer: Handle, from: Remote, to: Chunk, token: u64) -> Result<(), Refusal> {
        self.inner.read(peer, from, to, token)
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        self.inner.poll(&mut |mut event| {
            if let Event::Packet(packet) = &mut event {
                let attached = world().network.borrow_mut().attachments.remove(packet.bytes);
                packet.shared = attached.map(Attachment::Batch);
            }
            sink(event);
        })
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Sleep {
        self.inner.arm(descriptors)
    }

    fn unsent_bytes(&self, peer: Handle) -> usize {
        self.inner.unsent_bytes(peer)
    }

    fn is_sending(&self) -> bool {
        self.inner.is_sending()
    }
}
