//! Packets waiting to leave: one queue for each peer and rail, so a stuck peer delays no other.
//!
//! Within a queue, control messages go ahead of those that carry bytes, so that a slow link still
//! renews its leases.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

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

/// A later queue may have the id of one that has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueId(usize);

/// Who is at the other end of a queue.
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

/// Where a queue goes.
pub(crate) struct Recipient {
    pub party: Party,
    pub rail: usize,
    pub name: Vec<u8>,
    /// Set by the engine when it first sends.
    pub handle: Option<Handle>,
}

struct Queue {
    to: Recipient,
    header: Vec<u8>,
    max_packet: usize,
    /// The packets whose messages may overtake, and the others.
    lines: [VecDeque<Packet>; 2],
    /// How many of the others have left, or been dropped.
    passed: u64,
    queued_bytes: usize,
    /// Set while the NIC refuses the first packet.
    refused: Option<Backoff>,
    linger_until: Duration,
    /// It is among the pending queues or the stuck ones.
    is_pending: bool,
    is_closing: bool,
}

impl Queue {
    fn discard(&mut self) {
        self.passed += self.lines[1].len() as u64;
        (self.lines, self.queued_bytes) = Default::default();
    }
}

/// The place of a message that carries bytes.
#[derive(Clone, Copy)]
pub(super) struct Ticket(QueueId, u64);

#[derive(Default)]
pub(crate) struct Outbox {
    queues: Slab<Queue>,
    /// The queues that each rail knows by each handle.
    by_handle: FxHashMap<(usize, Handle), Vec<QueueId>>,
    /// The queues that have packets or are closing, and are not `stuck`.
    pending: Vec<QueueId>,
    /// The queues that were refused, by when to try them again. A flush looks at none before that.
    stuck: BTreeSet<(Duration, QueueId)>,
    /// Those of them that met a full NIC, which a completion may empty, by when they first did.
    crowded_out: BTreeSet<(Duration, QueueId)>,
    spares: Vec<Vec<u8>>,
    /// What closed queues had inserted, for the engine to remove from their rails.
    pub closed: Vec<(usize, Handle)>,
}

impl Outbox {
    pub(super) fn open(
        &mut self,
        rails: &[Rail],
        rail: usize,
        name: &[u8],
        header: Header<'_>,
    ) -> QueueId {
        let party = match header {
            Header::Ask { token, .. } => Party::Owner(token),
            Header::Answer { token } => Party::Requester(token),
        };
        let queue = Queue {
            to: Recipient { party, rail, name: name.to_vec(), handle: None },
            header: header.encode(),
            max_packet: rails[rail].traits.inline + PACKET_OVERHEAD,
            lines: Default::default(),
            passed: 0,
            queued_bytes: 0,
            refused: None,
            linger_until: Duration::ZERO,
            is_pending: false,
            is_closing: false,
        };
        QueueId(self.queues.insert(queue))
    }

    /// The queue goes after one more try at sending what it has.
    pub(super) fn close(&mut self, id: QueueId) {
        self.retry(id);
        let queue = Self::make_pending(&mut self.queues, &mut self.pending, id);
        (queue.is_closing, queue.refused, queue.linger_until) = (true, None, Duration::ZERO);
    }

    /// Has the next flush try a queue, if it is stuck.
    fn retry(&mut self, id: QueueId) {
        if let Some(Backoff { since, retry_at }) = self.queues[id.0].refused
            && self.stuck.remove(&(retry_at, id))
        {
            self.crowded_out.remove(&(since, id));
            self.pending.push(id);
        }
    }

    #[inline]
    fn make_pending<'a>(
        queues: &'a mut Slab<Queue>,
        pending: &mut Vec<QueueId>,
        id: QueueId,
    ) -> &'a mut Queue {
        let queue = &mut queues[id.0];
        if !std::mem::replace(&mut queue.is_pending, true) {
            pending.push(id);
        }
        queue
    }

    pub(super) fn send<'m>(&mut self, id: QueueId, message: &impl Message<'m>) {
        self.enclose(id, message, Enclosure::None);
    }

    pub(super) fn enclose<'m>(
        &mut self,
        id: QueueId,
        message: &impl Message<'m>,
        enclosure: Enclosure,
    ) {
        let queue = Self::make_pending(&mut self.queues, &mut self.pending, id);
        queue.linger_until = Duration::ZERO;
        if queue.queued_bytes >= MAX_QUEUED {
            return;
        }
        let fits = |last: &Packet| match enclosure {
            _ if last.tail.is_some() => false,
            // A reader can keep the bytes only where they come first.
            Enclosure::Tail(_) => false,
            Enclosure::Pages(_) if last.shared.is_some() => false,
            _ => last.bytes.len() + message.inline().len() + MAX_MESSAGE <= queue.max_packet,
        };
        let copied =
            if matches!(enclosure, Enclosure::Tail(_)) { 0 } else { message.inline().len() };
        // With no memory too, the message is as good as lost.
        let line = &mut queue.lines[usize::from(!message.may_overtake())];
        if line.back().is_some_and(fits) {
            let last = line.back_mut().expect("just seen");
            let Ok(()) = last.bytes.try_reserve(MAX_MESSAGE + copied) else { return };
        } else {
            let mut bytes = self.spares.pop().unwrap_or_default();
            bytes.clear();
            let Ok(()) = bytes.try_reserve(PACKET_OVERHEAD + copied) else { return };
            bytes.extend_from_slice(&queue.header);
            queue.queued_bytes += bytes.len();
            line.push_back(Packet { bytes, ..Packet::default() });
        }
        let packet = line.back_mut().expect("just made sure");
        let before = packet.len();
        match enclosure {
            Enclosure::None => {}
            Enclosure::Pages(batch) => packet.shared = Some(Box::new(batch)),
            Enclosure::Tail(bytes) => packet.tail = Some(Box::new(bytes)),
        }
        message.encode_head(&mut packet.bytes);
        if copied > 0 {
            packet.bytes.extend_from_slice(message.inline());
        }
        queue.queued_bytes += packet.len() - before;
    }

    /// Sends a message a moment later, which keeps its system call out of the caller's wait.
    pub(super) fn send_soon<'m>(&mut self, id: QueueId, message: &impl Message<'m>, now: Now) {
        let queue = &self.queues[id.0];
        let until = if queue.queued_bytes == 0 { now.awake + LINGER } else { queue.linger_until };
        self.send(id, message);
        Self::make_pending(&mut self.queues, &mut self.pending, id).linger_until = until;
    }

    /// That of the queue's latest message with bytes.
    pub(super) fn ticket(&self, id: QueueId) -> Ticket {
        let queue = &self.queues[id.0];
        Ticket(id, queue.passed + queue.lines[1].len() as u64)
    }

    /// Whether that message has yet to leave. Its queue must be open.
    pub(super) fn holds(&self, Ticket(id, place): Ticket) -> bool {
        self.queues[id.0].passed < place
    }

    /// Drops what waits, since nobody is there to take it.
    pub(super) fn discard(&mut self, id: QueueId) {
        self.retry(id);
        let queue = &mut self.queues[id.0];
        queue.discard();
        queue.refused = None;
    }

    /// Whether earlier packets are still stuck, so that sending them again would be pointless.
    pub(super) fn is_stuck(&self, id: QueueId) -> bool {
        self.queues[id.0].refused.is_some()
    }

    pub(super) fn handle(&self, id: QueueId) -> Option<Handle> {
        self.queues[id.0].to.handle
    }

    pub fn recipient(&self, id: QueueId) -> &Recipient {
        &self.queues[id.0].to
    }

    /// The bytes of the packets that wait on a queue.
    pub fn queued_bytes(&self, id: QueueId) -> usize {
        self.queues[id.0].queued_bytes
    }

    /// Everyone whom `rail` knows as `handle`.
    pub fn parties(&self, rail: usize, handle: Handle) -> Vec<Party> {
        let ids = self.by_handle.get(&(rail, handle)).into_iter().flatten();
        ids.map(|id| self.queues[id.0].to.party).collect()
    }

    /// A requester that has stopped must not keep a batch past its lease. If it goes on and finds
    /// no pages with a reply, it asks again.
    pub(super) fn drop_attachments(&mut self, id: QueueId) {
        let queue = &mut self.queues[id.0];
        queue.lines.iter_mut().flatten().for_each(|packet| packet.shared = None);
    }

    /// Frees what a burst has left behind.
    pub fn shrink(&mut self) {
        self.queues
            .iter_mut()
            .flat_map(|(_, queue)| &mut queue.lines)
            .for_each(table::shrink_queue);
        if table::is_sparse(self.queues.len(), self.queues.capacity()) {
            self.queues.shrink_to_fit();
        }
        table::shrink(&mut self.by_handle);
    }

    /// A NIC may have room again. Those who have waited longest for it go first, since our asks
    /// and our answers to one peer share its room, and either could keep it full.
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
        mut send: impl FnMut(&mut Recipient, &mut Packet) -> Result<(), Refusal>,
    ) {
        while let Some(&(_, id)) = self.stuck.first().filter(|(at, _)| *at <= now.awake) {
            self.retry(id);
        }
        self.pending.retain(|id| {
            let queue = &mut self.queues[id.0];
            if queue.linger_until > now.awake && queue.refused.is_none() {
                return true;
            }
            let mut is_crowded_out = false;
            loop {
                let line = usize::from(queue.lines[0].is_empty());
                let Some(packet) = queue.lines[line].front_mut() else { break };
                let (len, was_inserted) = (packet.len(), queue.to.handle.is_some());
                let sent = send(&mut queue.to, packet);
                if let (false, Some(handle)) = (was_inserted, queue.to.handle) {
                    self.by_handle.entry((queue.to.rail, handle)).or_default().push(*id);
                }
                if let Err(refusal) = sent {
                    is_crowded_out = refusal == Refusal::Busy;
                    queue.refused = Some(Backoff::after(queue.refused, now));
                    break;
                }
                (queue.queued_bytes, queue.refused) = (queue.queued_bytes - len, None);
                queue.passed += line as u64;
                if let Some(sent) = queue.lines[line].pop_front()
                    && self.spares.len() < MAX_SPARES
                {
                    self.spares.push(sent.bytes);
                }
            }
            if queue.is_closing {
                if let Some(endpoint) = queue.to.handle.map(|handle| (queue.to.rail, handle)) {
                    self.closed.push(endpoint);
                    let ids = self.by_handle.get_mut(&endpoint).expect("it was listed");
                    ids.retain(|other| other != id);
                    if ids.is_empty() {
                        self.by_handle.remove(&endpoint);
                    }
                }
                self.queues.remove(id.0);
                return false;
            }
            if queue.refused.is_some_and(|backoff| now.awake - backoff.since > patience) {
                queue.discard();
                queue.refused = None;
            }
            if let Some(Backoff { since, retry_at }) = queue.refused {
                self.stuck.insert((retry_at, *id));
                self.crowded_out.extend(is_crowded_out.then_some((since, *id)));
            }
            queue.is_pending = queue.refused.is_some();
            false
        });
    }

    /// Whether a packet is waiting on a queue that is not stuck.
    pub fn is_flowing(&self) -> bool {
        self.pending.iter().any(|&id| !self.is_stuck(id))
    }

    /// When, in awake time, [`flush`](Self::flush) next has something to offer.
    pub fn due_at(&self) -> Option<Duration> {
        let pending = self.pending.iter().map(|id| self.queues[id.0].linger_until);
        pending.chain(self.stuck.first().map(|&(at, _)| at)).min()
    }
}

#[cfg(feature = "testing")]
impl Outbox {
    pub fn census(&self) -> [(&'static str, usize); 1] {
        [("queues", self.queues.len() + self.by_handle.len())]
    }
}
