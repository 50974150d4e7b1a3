//! What an owner keeps for one requester: its pins, its waits, and what outlived its lease.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::key::Rank;
use crate::log_later;
use crate::memory::{Deferred, Exposed};
use crate::nic::AfterLapse;
use crate::protocol::outbox::LinkId;
use crate::protocol::wire::{Answer, Body, PinId, Reply, RequestId, Trigger};
use crate::protocol::{Chore, Context, Now};
use crate::stats::Counters;
use crate::store::Generation;

pub(super) enum State {
    /// For a version.
    Waiting,
    Hashing(Arc<Generation>, Range<usize>),
    Pinned {
        pin: PinId,
        generation: Arc<Generation>,
        checksum: Option<u64>,
    },
}

/// A request that was not settled by one answer. It lapses unless it is renewed.
pub(super) struct Entry {
    pub trigger: Trigger,
    pub state: State,
    pub renewed_at: Duration,
}

impl Entry {
    fn pin(&self) -> Option<PinId> {
        match self.state {
            State::Pinned { pin, .. } => Some(pin),
            _ => None,
        }
    }

    fn pinned(&self) -> Option<&Arc<Generation>> {
        match &self.state {
            State::Pinned { generation, .. } => Some(generation),
            _ => None,
        }
    }

    /// The memory that the requester was told how to read.
    fn exposed(&self) -> Option<&Arc<Deferred<Exposed>>> {
        self.pinned().filter(|_| !self.trigger.hold)?.exposed.as_ref()
    }
}

/// A pin that has lapsed, whose memory a NIC may still be sending from.
struct Lapsed {
    id: RequestId,
    pin: PinId,
    memory: Arc<Deferred<Exposed>>,
    at: Duration,
}

struct Link {
    id: LinkId,
    rail: usize,
    /// When the rail last had no connection to the requester.
    unconnected_at: Option<Duration>,
}

pub(super) struct Client {
    pub rank: Rank,
    process: u32,
    pub entries: FxHashMap<RequestId, Entry>,
    lapsed: Vec<Lapsed>,
    /// The one that it last used comes first.
    links: Vec<Link>,
    heard_at: Duration,
    probed_at: Duration,
    has_left: bool,
    has_failed: bool,
}

impl Client {
    pub fn new(rank: Rank, process: u32) -> Self {
        let (entries, lapsed, links, heard_at, probed_at, has_left, has_failed) =
            Default::default();
        Self { rank, process, entries, lapsed, links, heard_at, probed_at, has_left, has_failed }
    }

    /// Notes a packet on `rail`, and says whether the requester is still served.
    pub fn heard(&mut self, now: Now, rail: usize, open: impl FnOnce() -> LinkId) -> bool {
        self.heard_at = now.awake;
        let at = self.links.iter().position(|link| link.rail == rail).unwrap_or_else(|| {
            self.links.push(Link { id: open(), rail, unconnected_at: None });
            self.links.len() - 1
        });
        self.links.swap(0, at);
        !self.has_left
    }

    pub fn link(&self) -> LinkId {
        self.links[0].id
    }

    pub fn rail(&self) -> usize {
        self.links[0].rail
    }

    fn after_lapse(&self, cx: &Context) -> AfterLapse {
        cx.rails[self.rail()].traits.after_lapse
    }

    pub fn pinned(&self) -> impl Iterator<Item = &Arc<Generation>> {
        self.entries.values().filter_map(Entry::pinned)
    }

    /// Records a request, and tells the requester where it stands.
    pub fn keep(&mut self, cx: &mut Context, trigger: Trigger, state: State) {
        let id = trigger.id;
        self.entries.insert(id, Entry { trigger, state, renewed_at: cx.now.awake });
        self.acknowledge(cx, id);
    }

    pub fn acknowledge(&self, cx: &mut Context, id: RequestId) {
        let entry = &self.entries[&id];
        let (stamp, lease) = (entry.trigger.stamp, cx.config.lease);
        let State::Pinned { pin, ref generation, checksum } = entry.state else {
            return cx.outbox.send(self.link(), &Answer::Waiting { id, stamp, lease });
        };
        let rail = &cx.rails[self.rail()];
        let chunk = cx.config.chunk.unwrap_or(rail.traits.chunk);
        let remotes = rail.group.clone().map_while(|rail| entry.exposed()?.remote(rail)).collect();
        let body = Body::Pinned { pin, lease, chunk, remotes };
        let reply = Reply { id, stamp, meta: generation.meta(), checksum, body };
        cx.outbox.send(self.link(), &Answer::Reply(reply));
    }

    pub fn take_if(&mut self, id: RequestId, test: impl Fn(&State) -> bool) -> Option<Entry> {
        test(&self.entries.get(&id)?.state).then(|| self.entries.remove(&id))?
    }

    /// Extends a pin that still holds, and says whether it does. It never creates one.
    pub fn renew(&mut self, now: Now, id: RequestId, pin: PinId) -> bool {
        let entry = self.entries.get_mut(&id).filter(|entry| entry.pin() == Some(pin));
        entry.map(|entry| entry.renewed_at = now.awake).is_some()
    }

    pub fn release(&mut self, id: RequestId, pin: Option<PinId>) {
        if self.entries.get(&id).is_some_and(|entry| pin.is_none() || entry.pin() == pin) {
            self.entries.remove(&id);
        }
        self.lapsed.retain(|lapsed| Some(lapsed.pin) != pin);
    }

    /// The requester has closed, so nothing that it still reads will be delivered.
    pub fn leave(&mut self, cx: &Context, is_reading: bool) {
        self.has_left = true;
        self.lapse(cx, |_| true);
        self.lapsed.retain(|_| is_reading);
    }

    fn lapse(&mut self, cx: &Context, is_over: impl Fn(&Entry) -> bool) {
        let must_hold = self.after_lapse(cx) != AfterLapse::Free;
        for (id, entry) in self.entries.extract_if(|_, entry| is_over(entry)) {
            log_later!(Info, "rank {} stopped renewing key {}", self.rank, entry.trigger.key);
            if must_hold && let (Some(pin), Some(memory)) = (entry.pin(), entry.exposed()) {
                self.lapsed.push(Lapsed { id, pin, memory: memory.clone(), at: cx.now.awake });
                self.probed_at = Duration::ZERO;
            }
        }
    }

    pub fn disconnected(&mut self, now: Now, rail: usize) {
        for link in self.links.iter_mut().filter(|link| link.rail == rail) {
            link.unconnected_at = Some(now.awake);
        }
    }

    /// An answer could not be sent, which the requester sees only as silence.
    pub fn unreachable(&mut self, cause: &str) {
        if !self.has_left && !std::mem::replace(&mut self.has_failed, true) {
            log_later!(Warn, "cannot answer rank {}: {cause}", self.rank);
        }
    }

    pub fn is_held_for(&self) -> bool {
        !self.lapsed.is_empty()
    }

    /// Whether this is a later process at an endpoint name that `old` had. A dead process's last
    /// packets may arrive after its successor's, so it must have been heard since the lapse too.
    pub fn replaces(&self, cx: &Context, old: &Self) -> bool {
        let place = |link: &Link| Some((link.rail, cx.outbox.handle(link.id)?));
        let was_olds = |ours| old.links.iter().any(|theirs| place(theirs) == Some(ours));
        self.process != old.process
            && self.heard_at > old.heard_at
            && old.lapsed.iter().all(|lapsed| self.heard_at > lapsed.at)
            && self.links.iter().filter_map(place).any(was_olds)
    }

    /// The memory that only lapsed pins keep. A batch that is still published costs nothing more.
    fn held_bytes(&self) -> u64 {
        let held = self.lapsed.iter().map(|lapsed| &lapsed.memory);
        sum_distinct(held.filter(|memory| memory.is_unused()), |memory| memory.len() as u64)
    }

    pub fn holds_too_much(&self, cx: &Context) -> bool {
        self.is_held_for() && self.held_bytes() > cx.config.max_held
    }

    /// Lapses what was not renewed, and says whether there is any reason to keep the requester.
    pub fn tick(&mut self, cx: &mut Context) -> bool {
        self.lapse(cx, |entry| cx.since(entry.renewed_at) > cx.config.lease);
        if self.after_lapse(cx) == AfterLapse::HoldWhileConnected {
            // A reader posts nothing once its lease is out, so a new connection brings no reads.
            let all_closed = self.links.iter().map(|link| link.unconnected_at).min().flatten();
            self.lapsed.retain(|lapsed| all_closed.is_none_or(|closed| closed <= lapsed.at));
        }
        let unused = self.lapsed.iter().filter(|lapsed| lapsed.memory.can_discard());
        cx.chores.extend(unused.map(|lapsed| Chore::Discard(lapsed.memory.clone())));

        let silence = cx.since(self.heard_at);
        let is_lost = self.has_left || silence > cx.config.timeout * 2;
        if is_lost && self.entries.is_empty() && self.lapsed.is_empty() {
            self.links.iter().for_each(|link| cx.outbox.close(link.id));
            return false;
        }
        let wants_word = silence > cx.config.timeout || !self.lapsed.is_empty();
        if wants_word && cx.since(self.probed_at) > cx.probe_interval().max(silence / 16) {
            self.probed_at = cx.now.awake;
            self.probe(cx);
        }
        true
    }

    fn probe(&self, cx: &mut Context) {
        for link in &self.links {
            if !cx.outbox.is_stuck(link.id) {
                cx.outbox.send(link.id, &Answer::Probe);
                for &Lapsed { id, pin, .. } in &self.lapsed {
                    cx.outbox.send(link.id, &Answer::Lapsed { id, pin });
                }
            }
        }
    }

    pub fn readable_after_close(&self, cx: &Context) -> Vec<Arc<Deferred<Exposed>>> {
        if self.after_lapse(cx) != AfterLapse::Hold {
            return Vec::new();
        }
        let lapsed = self.lapsed.iter().map(|lapsed| &lapsed.memory);
        self.entries.values().filter_map(Entry::exposed).chain(lapsed).cloned().collect()
    }

    pub fn usage(&self) -> Counters {
        Counters {
            pins: self.pinned().count() as u64,
            pinned_bytes: sum_distinct(self.pinned(), |generation| generation.meta().size),
            held_bytes: self.held_bytes(),
            ..Counters::default()
        }
    }
}

/// Counts each batch once, however many of its ranges are being read.
fn sum_distinct<'a, T: 'a>(all: impl Iterator<Item = &'a Arc<T>>, size: fn(&T) -> u64) -> u64 {
    let mut seen = FxHashSet::default();
    all.filter(|it| seen.insert(Arc::as_ptr(it))).map(|it| size(it)).sum()
}
