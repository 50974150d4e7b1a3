//! Packets waiting to leave: one queue for each peer and rail, so a stuck peer delays no other.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::wire::{Header, MAX_MESSAGE, Message, Token};
use super::{Backoff, Now, Rail};
use crate::memory::Batch;
use crate::nic::{Handle, PACKET_OVERHEAD, Packet, Refusal};
use crate::table;

/// Past this many bytes in one queue, messages are dropped as if the network had lost them.
const MAX_QUEUED: usize = 32 << 20;
const MAX_SPARES: usize = 32;
/// How long a message that nobody waits for may wait to share a packet with the next.
const LINGER: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    linger_until: Duration,
    /// It is among the pending links or the stuck ones.
    is_pending: bool,
    is_closing: bool,
}

#[derive(Default)]
pub(crate) struct Outbox {
    links: FxHashMap<LinkId, Link>,
    /// The links that each rail knows by each handle.
    by_handle: FxHashMap<(usize, Handle), Vec<LinkId>>,
    last_id: u64,
    /// The links that have packets or are closing, and are not `stuck`.
    pending: Vec<LinkId>,
    /// The links that were refused, by when to try them again. A flush looks at none before that.
    stuck: BTreeSet<(Duration, LinkId)>,
    /// Those of them that met a full queue, which a completion may empty, by when they first did.
    crowded_out: BTreeSet<(Duration, LinkId)>,
    spares: Vec<Vec<u8>>,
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
        self.retry(id);
        let link = Self::make_pending(&mut self.links, &mut self.pending, id);
        (link.is_closing, link.refused, link.linger_until) = (true, None, Duration::ZERO);
    }

    /// Has the next flush try a link, if it is stuck.
    fn retry(&mut self, id: LinkId) {
        if let Some(Backoff { since, retry_at }) = self.links[&id].refused
            && self.stuck.remove(&(retry_at, id))
        {
            self.crowded_out.remove(&(since, id));
            self.pending.push(id);
        }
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

    pub(super) fn send<'m>(&mut self, id: LinkId, message: &impl Message<'m>) {
        self.enclose(id, message, Enclosure::None);
    }

    pub(super) fn enclose<'m>(
        &mut self,
        id: LinkId,
        message: &impl Message<'m>,
        enclosure: Enclosure,
    ) {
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
        let copied =
            if matches!(enclosure, Enclosure::Tail(_)) { 0 } else { message.inline().len() };
        // With no memory too, the message is as good as lost.
        if link.queue.back().is_some_and(fits) {
            let last = link.queue.back_mut().expect("just seen");
            let Ok(()) = last.bytes.try_reserve(MAX_MESSAGE + copied) else { return };
        } else {
            let mut bytes = self.spares.pop().unwrap_or_default();
            bytes.clear();
            let Ok(()) = bytes.try_reserve(PACKET_OVERHEAD + copied) else { return };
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
    pub(super) fn send_soon<'m>(&mut self, id: LinkId, message: &impl Message<'m>, now: Now) {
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

    pub fn destination(&self, id: LinkId) -> &Destination {
        &self.links[&id].to
    }

    /// The bytes of the packets that wait on a link.
    pub fn queued_bytes(&self, id: LinkId) -> usize {
        self.links[&id].queued_bytes
    }

    /// Everyone whom `rail` knows as `handle`.
    pub fn parties(&self, rail: usize, handle: Handle) -> Vec<Party> {
        let ids = self.by_handle.get(&(rail, handle)).into_iter().flatten();
        ids.map(|id| self.links[id].to.party).collect()
    }

    /// A requester that has stopped must not keep a batch past its lease. If it goes on and finds
    /// no pages with a reply, it asks again.
    pub(super) fn drop_attachments(&mut self, id: LinkId) {
        let link = self.links.get_mut(&id).expect("a link is not used after it is closed");
        link.queue.iter_mut().for_each(|packet| packet.shared = None);
    }

    /// Frees what a burst has left behind.
    pub fn shrink(&mut self) {
        self.links.values_mut().for_each(|link| table::shrink_queue(&mut link.queue));
        table::shrink(&mut self.links);
        table::shrink(&mut self.by_handle);
    }

    /// A NIC may have room again. Those who have waited longest for it go first, since our asks
    /// and our answers to one peer share its queue, and either could keep it full.
    pub fn make_room(&mut self) {
        let others = std::mem::take(&mut self.pending);
        std::mem::take(&mut self.crowded_out).into_iter().for_each(|(_, id)| self.retry(id));
        self.pending.extend(others);
    }

    pub fn is_crowded(&self) -> bool {
        !self.crowded_out.is_empty()
    }

    /// Whether [`flush`](Self::flush) surely has nothing to do.
    #[inline]
    pub fn is_idle(&self, now: Now) -> bool {
        self.pending.is_empty() && self.stuck.first().is_none_or(|(at, _)| *at > now.awake)
    }

    /// Offers `send` each packet that is due. A queue refused for `patience` is dropped.
    pub fn flush(
        &mut self,
        now: Now,
        patience: Duration,
        mut send: impl FnMut(&mut Destination, &mut Packet) -> Result<(), Refusal>,
    ) {
        while let Some(&(_, id)) = self.stuck.first().filter(|(at, _)| *at <= now.awake) {
            self.retry(id);
        }
        self.pending.retain(|id| {
            let link = self.links.get_mut(id).expect("pending links exist");
            if link.linger_until > now.awake && link.refused.is_none() {
                return true;
            }
            let mut is_crowded_out = false;
            while let Some(packet) = link.queue.front_mut() {
                let (len, was_inserted) = (packet.len(), link.to.handle.is_some());
                let sent = send(&mut link.to, packet);
                if let (false, Some(handle)) = (was_inserted, link.to.handle) {
                    self.by_handle.entry((link.to.rail, handle)).or_default().push(*id);
                }
                if let Err(refusal) = sent {
                    is_crowded_out = refusal == Refusal::Busy;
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
                if let Some(endpoint) = link.to.handle.map(|handle| (link.to.rail, handle)) {
                    self.closed.push(endpoint);
                    let ids = self.by_handle.get_mut(&endpoint).expect("it was listed");
                    ids.retain(|other| other != id);
                    if ids.is_empty() {
                        self.by_handle.remove(&endpoint);
                    }
                }
                self.links.remove(id);
                return false;
            }
            if link.refused.is_some_and(|backoff| now.awake - backoff.since > patience) {
                (link.queue, link.queued_bytes, link.refused) = (VecDeque::new(), 0, None);
            }
            if let Some(Backoff { since, retry_at }) = link.refused {
                self.stuck.insert((retry_at, *id));
                self.crowded_out.extend(is_crowded_out.then_some((since, *id)));
            }
            link.is_pending = link.refused.is_some();
            false
        });
    }

    /// Whether a packet is waiting on a link that is not stuck.
    pub fn is_flowing(&self) -> bool {
        self.pending.iter().any(|&id| !self.is_stuck(id))
    }

    /// When, in awake time, [`flush`](Self::flush) next has something to offer.
    pub fn due_at(&self) -> Option<Duration> {
        let pending = self.pending.iter().map(|id| self.links[id].linger_until);
        pending.chain(self.stuck.first().map(|&(at, _)| at)).min()
    }
}

#[cfg(feature = "testing")]
impl Outbox {
    pub fn census(&self) -> [(&'static str, usize); 1] {
        [("links", self.links.len() + self.by_handle.len())]
    }
}
