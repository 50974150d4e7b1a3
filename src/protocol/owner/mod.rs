//! The owner's side: answers triggers, and keeps each batch pinned while it is read.

mod client;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::client::{Client, Entry, State};
use super::chore::Hashed;
use super::outbox::Enclosure;
use super::wire::{Answer, Ask, Body, Denial, Header, PinId, Reply, RequestId, Token, Trigger};
use super::{Chore, Context};
use crate::key::{Key, Rank};
use crate::limits::{MAX_FETCHES, MAX_PEERS};
use crate::memory::{Deferred, Exposed};
use crate::nic::{Refusal, Sharing};
use crate::stats::Stats;
use crate::store::{Generation, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Service {
    Open,
    /// This rank will publish no more, so waiting for a version is refused.
    Closing,
    /// The job is over. Only those who hold a pin are served.
    Draining,
}

pub(crate) struct Owner {
    pub store: Store,
    clients: FxHashMap<Token, Client>,
    /// Who waits for a version of each key. Some may have stopped since.
    waiters: FxHashMap<Key, Vec<(Token, RequestId)>>,
    last_pin: u64,
    /// The requester that last began to read.
    last_reader: Option<Token>,
    service: Service,
}

impl Owner {
    pub fn new(store: Store) -> Self {
        let (clients, waiters) = Default::default();
        Self { store, clients, waiters, last_pin: 0, last_reader: None, service: Service::Open }
    }

    /// Notes a packet that had our secret, and says whether its asks may be handled.
    pub fn admit(
        &mut self,
        cx: &mut Context,
        rail: usize,
        token: Token,
        (rank, process): (Rank, u32),
        name: &[u8],
    ) -> bool {
        if self.clients.len() >= MAX_PEERS as usize && !self.clients.contains_key(&token) {
            return false;
        }
        let client = self.clients.entry(token).or_insert_with(|| Client::new(rank, process));
        client
            .heard(cx.now, rail, || cx.outbox.open(&cx.rails, rail, name, Header::Answer { token }))
    }

    /// Answers a requester that [`admit`](Self::admit) let in, on the rail that it used.
    pub fn answer(&self, cx: &mut Context, token: Token, answer: &Answer<'_>) {
        cx.outbox.send(self.clients[&token].link(), answer);
    }

    pub fn on_ask(&mut self, cx: &mut Context, token: Token, ask: Ask) {
        let client = self.clients.get_mut(&token).expect("admitted");
        match ask {
            Ask::Trigger(trigger) => self.on_trigger(cx, token, trigger),
            Ask::Renew { id, pin, stamp } => {
                let answer = match client.renew(cx.now, id, pin) {
                    true => Answer::Renewed { id, pin, stamp },
                    false => Answer::Lapsed { id, pin },
                };
                self.answer(cx, token, &answer);
            }
            Ask::Release { id, pin } => client.release(id, pin),
            Ask::Ping(stamp) => self.answer(cx, token, &Answer::Pong(stamp)),
            Ask::Bye { is_reading } => client.leave(cx, is_reading),
            Ask::Status(_) => {}
        }
    }

    fn on_trigger(&mut self, cx: &mut Context, token: Token, trigger: Trigger) {
        let client = self.clients.get_mut(&token).expect("admitted");
        let id = trigger.id;
        if let Some(entry) = client.entries.get_mut(&id) {
            // A repeat renews, and gets the same answer with the newer stamp.
            entry.trigger.stamp = entry.trigger.stamp.max(trigger.stamp);
            entry.renewed_at = cx.now.awake;
            return client.acknowledge(cx, id);
        }
        let denial = if client.entries.len() >= MAX_FETCHES || client.holds_too_much(cx) {
            Denial::Overloaded
        } else if self.service == Service::Draining && trigger.generation.is_none() {
            Denial::Closing
        } else {
            return self.look_up(cx, token, trigger);
        };
        self.answer(cx, token, &Answer::Denied { id, denial });
    }

    fn look_up(&mut self, cx: &mut Context, token: Token, trigger: Trigger) {
        let client = self.clients.get_mut(&token).expect("admitted");
        let current = self.store.get(&trigger.key);
        let found = match (trigger.generation, trigger.min_version) {
            (Some(wanted), _) => current
                .into_iter()
                .chain(client.pinned())
                .find(|found| found.meta().generation == wanted && found.key == trigger.key)
                .ok_or(Denial::Changed),
            (None, None) => current.ok_or(Denial::NotFound),
            (None, Some(least)) => match current.filter(|found| found.meta().version >= least) {
                None if self.service == Service::Open => {
                    self.waiters.entry(trigger.key.clone()).or_default().push((token, trigger.id));
                    return client.keep(cx, trigger, State::Waiting);
                }
                found => found.ok_or(Denial::Closing),
            },
        };
        let found = found.and_then(|generation| {
            let size = generation.meta().size;
            let range = trigger.range.within(size).map_err(|_| Denial::OutOfRange { size })?;
            Ok((generation.clone(), range.start as usize..range.end as usize))
        });
        let id = trigger.id;
        let (generation, range) = match found {
            Ok(found) => found,
            Err(denial) => return self.answer(cx, token, &Answer::Denied { id, denial }),
        };
        match trigger.checksum.then(|| generation.known_checksum(&range)) {
            Some(None) => {
                client.keep(cx, trigger, State::Hashing(generation.clone(), range.clone()));
                cx.chores.push(Chore::Hash { token, id, generation, range });
            }
            checksum => self.offer(cx, token, trigger, generation, range, checksum.flatten()),
        }
    }

    pub fn on_hashed(&mut self, cx: &mut Context, hashed: Hashed) {
        let Hashed { token, id, generation, checksum } = hashed;
        // The request may have lapsed meanwhile, and come again for a newer generation.
        let is_same = |state: &State| matches!(state, State::Hashing(now, _) if Arc::ptr_eq(now, &generation));
        if let Some(Entry { trigger, state: State::Hashing(_, range), .. }) =
            self.clients.get_mut(&token).and_then(|client| client.take_if(id, is_same))
        {
            self.offer(cx, token, trigger, generation, range, Some(checksum));
        }
    }

    /// Replies with the bytes, with the pages, or with a pin to read under.
    fn offer(
        &mut self,
        cx: &mut Context,
        token: Token,
        trigger: Trigger,
        generation: Arc<Generation>,
        range: Range<usize>,
        checksum: Option<u64>,
    ) {
        let client = self.clients.get_mut(&token).expect("admitted");
        cx.ledger.of(client.rank).served_bytes += range.len() as u64;
        let traits = &cx.rails[client.rail()].traits;
        let batch = &generation.batch;
        let whole = || Some((Body::Shared, Enclosure::Pages(batch.clone())));
        let carried = match traits.sharing {
            _ if trigger.hold => None,
            _ if range.len() <= traits.inline => {
                // A stuck reader keeps what is lent, and no lease takes it back.
                let lends = range.len() > traits.lends_past && batch.is_light();
                let tail = lends.then(|| Enclosure::Tail(batch.slice(range.clone())));
                Some((Body::Inline(&batch[range]), tail.unwrap_or(Enclosure::None)))
            }
            Sharing::All => whole(),
            Sharing::Files if !trigger.copy && batch.with_file(|_| ()).is_some() => whole(),
            Sharing::Files | Sharing::None => None,
        };
        if let Some((body, enclosure)) = carried {
            let Trigger { id, stamp, .. } = trigger;
            let reply = Reply { id, stamp, meta: batch.meta(), checksum, body };
            cx.outbox.enclose(client.link(), &Answer::Reply(reply), enclosure);
        } else {
            self.last_pin += 1;
            self.last_reader = Some(token);
            client.keep(
                cx,
                trigger,
                State::Pinned { pin: PinId(self.last_pin), generation, checksum },
            );
        }
    }

    /// Publishes a generation, and returns the one that it replaces.
    pub fn publish(&mut self, cx: &mut Context, generation: Generation) -> Option<Arc<Generation>> {
        let waiters = self.waiters.remove(&generation.key);
        let older = self.store.insert(generation);
        self.reconsider(cx, waiters.unwrap_or_default());
        older
    }

    fn reconsider(&mut self, cx: &mut Context, waiters: Vec<(Token, RequestId)>) {
        for (token, id) in waiters {
            let client = self.clients.get_mut(&token);
            let is_waiting = |state: &State| matches!(state, State::Waiting);
            if let Some(entry) = client.and_then(|client| client.take_if(id, is_waiting)) {
                self.look_up(cx, token, entry.trigger);
                // Our publishing is no sign that the requester is alive.
                if let Some(kept) =
                    self.clients.get_mut(&token).and_then(|c| c.entries.get_mut(&id))
                {
                    kept.renewed_at = entry.renewed_at;
                }
            }
        }
    }

    /// A send to a requester was refused.
    pub fn on_refusal(&mut self, cx: &mut Context, token: Token, rail: usize, refusal: &Refusal) {
        if let Some(client) = self.clients.get_mut(&token) {
            match refusal {
                Refusal::Unconnected => client.disconnected(cx.now, rail),
                Refusal::Gone => client.leave(cx, false),
                Refusal::Failed(cause) => client.unreachable(cause),
                Refusal::Busy => {}
            }
        }
    }

    pub fn tick(&mut self, cx: &mut Context) {
        // A new process on a dead reader's port takes our probes, so no refusal shows the death.
        let is_replaced = |old: &Client| self.clients.values().any(|new| new.replaces(cx, old));
        let replaced = self.clients.iter().filter(|(_, old)| old.is_held_for() && is_replaced(old));
        for token in replaced.map(|(&token, _)| token).collect::<Vec<_>>() {
            self.clients.get_mut(&token).expect("just seen").leave(cx, false);
        }
        self.clients.retain(|_, client| client.tick(cx));
        self.waiters.retain(|_, waiters| {
            let entry = |(token, id): &(Token, RequestId)| self.clients.get(token)?.entries.get(id);
            waiters.retain(|waiter| entry(waiter).is_some());
            !waiters.is_empty()
        });
    }

    /// Fails every wait for a version, now and from now on.
    pub fn stop_waits(&mut self, cx: &mut Context) {
        self.service = self.service.max(Service::Closing);
        let waiters = self.waiters.drain().flat_map(|(_, waiters)| waiters).collect();
        self.reconsider(cx, waiters);
    }

    /// Takes no new readers, and says whether the last one has finished.
    pub fn drain(&mut self) -> bool {
        self.service = Service::Draining;
        self.clients.values().all(|client| client.entries.is_empty())
    }

    /// Tells every requester that this rank is going.
    pub fn say_goodbye(&self, cx: &mut Context) {
        self.clients.keys().for_each(|&token| self.answer(cx, token, &Answer::Bye));
    }

    /// The memory that peers can still read after the NICs have closed.
    pub fn readable_after_close(&self, cx: &Context) -> Vec<Arc<Deferred<Exposed>>> {
        self.clients.values().flat_map(|client| client.readable_after_close(cx)).collect()
    }

    /// A guess that costs little enough to make at every poll.
    pub fn is_being_read(&self) -> bool {
        let reader = self.last_reader.and_then(|token| self.clients.get(&token));
        reader.is_some_and(|reader| !reader.entries.is_empty())
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        self.clients.values().map(|client| client.rank)
    }

    pub fn report(&self, stats: &mut Stats) {
        (stats.batches, stats.stored_bytes) = self.store.usage();
        self.clients.values().for_each(|client| stats.add(client.rank, client.usage()));
    }
}

#[cfg(feature = "testing")]
impl Owner {
    pub fn census(&self) -> [(&'static str, usize); 3] {
        [
            ("clients", self.clients.len()),
            ("entries", self.clients.values().map(|client| client.entries.len()).sum()),
            ("waiters", self.waiters.values().map(Vec::len).sum()),
        ]
    }

    pub fn drop_pins(&mut self) {
        self.clients.values_mut().for_each(|client| client.entries.clear());
    }
}
