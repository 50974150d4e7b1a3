//! Packets waiting to leave: one queue for each peer and rail, so a stuck peer delays no other.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::wire::{Header, MAX_MESSAGE, Message, Token};
use super::{Backoff, Now, Rail};
use crate::memory::Batch;
use crate::nic::{Handle, PACKET_OVERHEAD, Packet, Refusal};

/// Past this many bytes in one queue, messages are dropped as if the network had lost them.
const MAX_QUEUED: usize = 32 << 20;
const MAX_SPARES: usize = 32;
/// How long a message that nobody waits for may wait to share a packet with the next.
const LINGER: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LinkId(u64);

/// Who is at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Party {
    Owner(Token),
    Requester(Token),
}

/// What goes with a message, uncopied. A packet has at most one of each.
pub(super) enum Enclosure {
    None,
    /// A whole batch, to attach.
    Pages(Batch),
    /// The message's own inline bytes.
    Tail(Batch),
}

/// Where a link goes.
pub(crate) struct Destination {
    pub party: Party,
    pub rail: usize,
    pub name: Vec<u8>,
    /// Set by the engine when it first sends.
    pub handle: Option<Handle>,
}

struct Link {
    to: Destination,
    header: Vec<u8>,
    max_packet: usize,
    queue: VecDeque<Packet>,
    queued_bytes: usize,
    /// Set while the NIC refuses the first packet.
    refused: Option<Backoff>,
    /// The refusal was for a full queue, which a completion may empty.
    is_crowded_out: bool,
    linger_until: Duration,
    is_pending: bool,
    is_closing: bool,
}

impl Link {
    fn due_at(&self) -> Duration {
        self.refused.map_or(self.linger_until, |backoff| backoff.retry_at)
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    links: FxHashMap<LinkId, Link>,
    last_id: u64,
    /// The links that have packets, or are closing.
    pending: Vec<LinkId>,
    spares: Vec<Vec<u8>>,
    /// Some link has been crowded out since the last `make_room`.
    is_crowded: bool,
    /// What closed links had inserted, for the engine to remove from their rails.
    pub closed: Vec<(usize, Handle)>,
}

impl Outbox {
    pub(super) fn open(
        &mut self,
        rails: &[Rail],
        rail: usize,
        name: &[u8],
        header: Header<'_>,
    ) -> LinkId {
        let party = match header {
            Header::Ask { token, .. } => Party::Owner(token),
            Header::Answer { token } => Party::Requester(token),
        };
        let link = Link {
            to: Destination { party, rail, name: name.to_vec(), handle: None },
            header: header.encode(),
            max_packet: rails[rail].traits.inline + PACKET_OVERHEAD,
            queue: VecDeque::new(),
            queued_bytes: 0,
            refused: None,
            is_crowded_out: false,
            linger_until: Duration::ZERO,
            is_pending: false,
            is_closing: false,
        };
        self.last_id += 1;
        self.links.insert(LinkId(self.last_id), link);
        LinkId(self.last_id)
    }

    /// The link goes after one more try at sending what it has.
    pub(super) fn close(&mut self, id: LinkId) {
        let link = Self::make_pending(&mut self.links, &mut self.pending, id);
        (link.is_closing, link.refused, link.linger_until) = (true, None, Duration::ZERO);
    }

    #[inline]
    fn make_pending<'a>(
        links: &'a mut FxHashMap<LinkId, Link>,
        pending: &mut Vec<LinkId>,
        id: LinkId,
    ) -> &'a mut Link {
        let link = links.get_mut(&id).expect("a link is not used after it is closed");
        if !std::mem::replace(&mut link.is_pending, true) {
            pending.push(id);
        }
        link
    }

    pub(super) fn send(&mut self, id: LinkId, message: &impl Message) {
        self.enclose(id, message, Enclosure::None);
    }

    pub(super) fn enclose(&mut self, id: LinkId, message: &impl Message, enclosure: Enclosure) {
        let link = Self::make_pending(&mut self.links, &mut self.pending, id);
        link.linger_until = Duration::ZERO;
        if link.queued_bytes >= MAX_QUEUED {
            return;
        }
        let fits = |last: &Packet| match enclosure {
            _ if last.tail.is_some() => false,
            // A reader can keep the bytes only where they come first.
            Enclosure::Tail(_) => false,
            Enclosure::Pages(_) if last.shared.is_some() => false,
            _ => last.bytes.len() + message.inline().len() + MAX_MESSAGE <= link.max_packet,
        };
        if !link.queue.back().is_some_and(fits) {
            let mut bytes = self.spares.pop().unwrap_or_default();
            bytes.clear();
            bytes.extend_from_slice(&link.header);
            link.queued_bytes += bytes.len();
            link.queue.push_back(Packet { bytes, ..Packet::default() });
        }
        let packet = link.queue.back_mut().expect("just made sure");
        let before = packet.len();
        match enclosure {
            Enclosure::None => {}
            Enclosure::Pages(batch) => packet.shared = Some(batch),
            Enclosure::Tail(bytes) => packet.tail = Some(bytes),
        }
        match packet.tail {
            Some(_) => message.encode_head(&mut packet.bytes),
            None => message.encode(&mut packet.bytes),
        }
        link.queued_bytes += packet.len() - before;
    }

    /// Sends a message a moment later, which keeps its system call out of the caller's wait.
    pub(super) fn send_soon(&mut self, id: LinkId, message: &impl Message, now: Now) {
        let link = &self.links[&id];
        let until = if link.queue.is_empty() { now.awake + LINGER } else { link.linger_until };
        self.send(id, message);
        Self::make_pending(&mut self.links, &mut self.pending, id).linger_until = until;
    }

    /// Whether earlier packets are still stuck, so that sending them again would be pointless.
    pub(super) fn is_stuck(&self, id: LinkId) -> bool {
        self.links[&id].refused.is_some()
    }

    pub(super) fn handle(&self, id: LinkId) -> Option<Handle> {
        self.links[&id].to.handle
    }

    /// Everyone whom `rail` knows as `handle`.
    pub fn parties(&self, rail: usize, handle: Handle) -> Vec<Party> {
        let all = self.links.values().map(|link| &link.to);
        all.filter(|to| (to.rail, to.handle) == (rail, Some(handle))).map(|to| to.party).collect()
    }

    /// A NIC may have room again. Those who have waited longest for it go first, since our asks
    /// and our answers to one peer share its queue, and either could keep it full.
    pub fn make_room(&mut self) {
        self.is_crowded = false;
        for id in &self.pending {
            let link = self.links.get_mut(id).expect("pending links exist");
            if let Some(backoff) = link.refused.as_mut().filter(|_| link.is_crowded_out) {
                backoff.retry_at = Duration::ZERO;
            }
        }
        self.pending.sort_by_key(|id| self.links[id].refused.map_or(Duration::MAX, |it| it.since));
    }

    pub fn is_crowded(&self) -> bool {
        self.is_crowded
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Offers `send` each packet that is due. A queue refused for `patience` is dropped.
    pub fn flush(
        &mut self,
        now: Now,
        patience: Duration,
        mut send: impl FnMut(&mut Destination, &mut Packet) -> Result<(), Refusal>,
    ) {
        self.pending.retain(|id| {
            let link = self.links.get_mut(id).expect("pending links exist");
            if link.due_at() > now.awake {
                return true;
            }
            while let Some(packet) = link.queue.front_mut() {
                let len = packet.len();
                if let Err(refusal) = send(&mut link.to, packet) {
                    link.is_crowded_out = refusal == Refusal::Busy;
                    self.is_crowded |= link.is_crowded_out;
                    link.refused = Some(Backoff::after(link.refused, now));
                    break;
                }
                (link.queued_bytes, link.refused) = (link.queued_bytes - len, None);
                if self.spares.len() < MAX_SPARES {
                    self.spares.push(std::mem::take(&mut packet.bytes));
                }
                link.queue.pop_front();
            }
            if link.is_closing {
                self.closed.extend(link.to.handle.map(|handle| (link.to.rail, handle)));
                self.links.remove(id);
                return false;
            }
            if link.refused.is_some_and(|backoff| now.awake - backoff.since > patience) {
                (link.queue, link.queued_bytes, link.refused) = (VecDeque::new(), 0, None);
            }
            link.is_pending = !link.queue.is_empty();
            link.is_pending
        });
    }

    /// Whether a packet is waiting on a link that is not stuck.
    pub fn is_flowing(&self) -> bool {
        self.pending.iter().any(|&id| !self.is_stuck(id))
    }

    /// When, in awake time, [`flush`](Self::flush) next has something to offer.
    pub fn due_at(&self) -> Option<Duration> {
        self.pending.iter().map(|id| self.links[id].due_at()).min()
    }
}

#[cfg(feature = "testing")]
impl Outbox {
    pub fn census(&self) -> [(&'static str, usize); 1] {
        [("links", self.links.len())]
    }
}
