//! The requester's side: takes each fetch from its trigger to its result.
//!
//! A fetch has one [`Attempt`] at a time. If the attempt loses its pin or a rail, the fetch starts
//! over with a new one, and the old one lives on until its reads have ended.
//!
//! This file starts and ends attempts; `answers` handles what owners say, `reads` moves the
//! bytes, and `timers` resends and gives up.

mod answers;
mod attempt;
mod delivery;
mod job;
mod peer;
mod reads;
mod timers;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::attempt::{Attempt, Stage};
use self::delivery::Delivering;
pub(crate) use self::delivery::{Arrived, Delivered};
use self::job::Job;
use self::peer::Peer;
pub(crate) use self::peer::{Route, Way};
use super::Context;
use super::wire::{Ask, RequestId, Token};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Resolver;
use crate::key::Rank;
use crate::limits::{MAX_FETCHES, MAX_PEERS};
use crate::memory::{Landed, Views, headroom};
use crate::nic::Refusal;
use crate::request::Options;
use crate::stats::{Counters, Stats};
use crate::{log_later, table};

/// Attempts that are triggered or reading, per owner. Further fetches queue.
const MAX_ACTIVE: usize = 256;
const MAX_RESTARTS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FetchId(pub u64);

#[derive(Default)]
pub(crate) struct Requester {
    /// Every rank whose address is known. It costs no more than this until it is contacted.
    routes: FxHashMap<Rank, (Route, Token)>,
    peers: FxHashMap<Token, Peer>,
    jobs: FxHashMap<FetchId, Job>,
    attempts: FxHashMap<RequestId, Attempt>,
    reads: FxHashMap<u64, reads::Read>,
    /// Failed fetches whose error waits for the caller's buffer to come back from its chore.
    failing: FxHashMap<RequestId, (Resolver, Error)>,
    delivering: FxHashMap<FetchId, Delivering>,
    /// The peers that may have room for a read, or for a queued fetch.
    ready: VecDeque<Token>,
    deadlines: BTreeSet<(Duration, FetchId)>,
    /// The shortest lease that an owner has given us.
    pub shortest_term: Option<Duration>,
    pub has_new_term: bool,
    views: Views,
    last_id: u64,
    is_closing: bool,
}

impl Requester {
    /// Records where `rank` is, and says whether that is news. `token` must be random.
    pub fn connect(
        &mut self,
        cx: &mut Context,
        rank: Rank,
        route: Route,
        token: Token,
    ) -> Result<bool> {
        match self.routes.get(&rank) {
            Some((known, _)) if *known == route => return Ok(false),
            None if self.routes.len() >= MAX_PEERS as usize => {
                let message = format!("this rank already knows {MAX_PEERS} peers, the limit");
                return Err(Error::new(ErrorKind::Limit, message));
            }
            _ => self.disconnect(cx, rank, "a new process has taken its place"),
        }
        self.routes.insert(rank, (route, token));
        Ok(true)
    }

    /// Fails the fetches from `rank`. Its peer stays until their reads have ended, to release them.
    pub fn disconnect(&mut self, cx: &mut Context, rank: Rank, why: &'static str) {
        if let Some((_, token)) = self.routes.remove(&rank)
            && let Some(peer) = self.peers.get(&token)
        {
            self.fail_all(cx, token, &peer.lost(cx, why));
        }
    }

    pub fn knows(&self, rank: Rank) -> bool {
        self.routes.contains_key(&rank)
    }

    pub fn can_reach(&self, rank: Rank) -> bool {
        let is_gone = |token| self.peers.get(token).is_some_and(|peer| peer.gone.is_some());
        self.routes.get(&rank).is_some_and(|(_, token)| !is_gone(token))
    }

    /// See [`Context::place`].
    pub(super) fn place(&self, cx: &Context, rank: Rank) -> String {
        let peer = self.routes.get(&rank).and_then(|(_, token)| self.peers.get(token));
        peer.map_or(String::new(), |peer| cx.place(peer.control().id))
    }

    pub fn rank_of(&self, token: Token) -> Option<Rank> {
        let rank = self.peers.get(&token).filter(|peer| peer.gone.is_none())?.rank;
        self.routes.get(&rank).is_some_and(|(_, current)| *current == token).then_some(rank)
    }

    #[inline]
    fn contact(&mut self, cx: &mut Context, rank: Rank) -> Option<(Token, &mut Peer)> {
        let (route, token) = self.routes.get(&rank)?;
        Some((
            *token,
            self.peers.entry(*token).or_insert_with(|| Peer::new(cx, rank, *token, route)),
        ))
    }

    /// Sends an ask that belongs to no fetch. `is_repeat` says that the last went unanswered.
    pub(super) fn tell(&mut self, cx: &mut Context, rank: Rank, ask: &Ask, is_repeat: bool) {
        if let Some((_, peer)) = self.contact(cx, rank) {
            if is_repeat {
                peer.unanswered(cx, cx.probe_interval());
            }
            peer.send(cx, ask);
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn submit(&mut self, cx: &mut Context, resolver: Resolver, options: Options) -> FetchId {
        let fetch = FetchId(self.next_id());
        let token = match self.admit(cx, &resolver) {
            Ok(token) => token,
            Err(error) => {
                reject(cx, &resolver, error);
                return fetch;
            }
        };
        let deadline = options.deadline.and_then(|total| cx.now.real.checked_add(total));
        self.deadlines.extend(deadline.map(|deadline| (deadline, fetch)));
        let job = Job {
            token,
            resolver: Some(resolver),
            options,
            attempt: None,
            queued_at: cx.now.awake,
            deadline,
            restarts: 0,
            must_copy: false,
            earlier: None,
            earlier_since: Duration::ZERO,
        };
        self.jobs.insert(fetch, job);
        let peer = self.peers.get_mut(&token).expect("just contacted");
        if peer.fetches.len() > 2 * peer.unfinished {
            peer.fetches.retain(|fetch| peer.unfinished > 0 && self.jobs.contains_key(fetch));
        }
        peer.fetches.push(fetch);
        peer.unfinished += 1;
        match peer.queue.is_empty() && peer.active < MAX_ACTIVE {
            true => self.start(cx, fetch),
            false => peer.queue.push_back(fetch),
        }
        fetch
    }

    fn admit(&mut self, cx: &mut Context, resolver: &Resolver) -> Result<Token> {
        resolver.key().check()?;
        if self.is_closing {
            return Err(closing());
        }
        if self.jobs.len() + self.delivering.len() >= MAX_FETCHES {
            let message = format!("{MAX_FETCHES} fetches are unfinished, which is the limit");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        headroom::take(0)?;
        table::reserve(&mut self.jobs)?;
        let Some((token, peer)) = self.contact(cx, resolver.owner()) else {
            let message = "no such rank is known; check its number, or connect to its address";
            return Err(Error::new(ErrorKind::UnknownRank, message));
        };
        if let Some(why) = peer.gone {
            return Err(peer.lost(cx, why));
        }
        if peer.stuck_bytes > cx.config.max_held {
            let message = format!(
                "{} bytes are held for reads from it that have not ended, which is past max_held",
                peer.stuck_bytes
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        Ok(token)
    }

    fn peer(&mut self, token: Token) -> &mut Peer {
        self.peers.get_mut(&token).expect("a peer outlives its fetches and attempts")
    }

    fn start_queued(&mut self, cx: &mut Context, token: Token) {
        while self.peer(token).active < MAX_ACTIVE
            && let Some(fetch) = self.peer(token).queue.pop_front()
        {
            self.start(cx, fetch);
        }
    }

    /// Triggers a new attempt, unless the fetch has ended while it queued.
    fn start(&mut self, cx: &mut Context, fetch: FetchId) {
        if let Err(error) = table::reserve(&mut self.attempts) {
            return self.fail(cx, fetch, error);
        }
        let id = RequestId(self.next_id());
        let Some(job) = self.jobs.get_mut(&fetch) else { return };
        job.attempt = Some(id);
        let peer = self.peers.get_mut(&job.token).expect("a peer outlives its fetches");
        (peer.active, peer.attempts) = (peer.active + 1, peer.attempts + 1);
        if let Some(trigger) = &job.trigger(id, cx.now.real) {
            peer.send(cx, trigger);
        }
        let attempt = Attempt {
            token: job.token,
            fetch: Some(fetch),
            stage: Stage::Triggered,
            is_active: true,
            is_stuck: false,
            progress_at: job.queued_at,
            asked_at: cx.now,
            unanswered: 1,
        };
        self.attempts.insert(id, attempt);
    }

    /// Sends an attempt's trigger again or, once it has a pin, a renewal.
    fn ask(&mut self, cx: &mut Context, id: RequestId) {
        let attempt = self.attempts.get_mut(&id).expect("the caller has seen it");
        (attempt.asked_at, attempt.unanswered) = (cx.now, attempt.unanswered.saturating_add(1));
        let stamp = cx.now.real;
        let renewal = attempt.pin().map(|pin| Ask::Renew { id, pin, stamp });
        if let Some(ask) = renewal.or_else(|| self.jobs.get(&attempt.fetch?)?.trigger(id, stamp)) {
            self.peers[&attempt.token].send(cx, &ask);
        }
    }

    fn make_ready(&mut self, token: Token) {
        if !std::mem::replace(&mut self.peer(token).is_ready, true) {
            self.ready.push_back(token);
        }
    }

    /// Gives an attempt's place to a queued fetch.
    fn deactivate(&mut self, id: RequestId) {
        let attempt = self.attempts.get_mut(&id).expect("the caller has seen it");
        if std::mem::take(&mut attempt.is_active) {
            let token = attempt.token;
            self.vacate(token);
        }
    }

    fn vacate(&mut self, token: Token) {
        let peer = self.peer(token);
        peer.active -= 1;
        if !peer.queue.is_empty() {
            self.make_ready(token);
        }
    }

    /// Removes an attempt that has no read in flight, and releases its pin if it has one.
    fn retire(&mut self, cx: &mut Context, id: RequestId) -> Option<Landed> {
        let attempt = self.attempts.remove(&id).expect("the caller has seen it");
        if attempt.is_active {
            self.vacate(attempt.token);
        }
        let peer = self.peer(attempt.token);
        peer.attempts -= 1;
        peer.stuck_bytes -= if attempt.is_stuck { attempt.buffer_len() } else { 0 };
        if attempt.pin().is_some() && peer.gone.is_none() {
            let release = Ask::Release { id, pin: attempt.pin() };
            cx.outbox.send_soon(peer.control().id, &release, cx.now);
        }
        match attempt.stage {
            Stage::Reading(_, transfer) => match transfer.landing {
                Some(landing) => landing.finish(),
                None => transfer.preparing?.recall()?.map(Landed::Caller),
            },
            _ => None,
        }
    }

    /// Posts nothing more for a job's attempt. The caller's buffer comes back if it is free.
    fn abandon(&mut self, cx: &mut Context, job: &mut Job) {
        let Some(id) = job.attempt.take() else { return };
        self.deactivate(id);
        let attempt = self.attempts.get_mut(&id).expect("a job's attempt exists");
        attempt.fetch = None;
        if attempt.pin().is_none() {
            self.peers[&job.token].send(cx, &Ask::Release { id, pin: None });
        }
        if attempt.in_flight() == 0
            && let Some(Landed::Caller(target)) = self.retire(cx, id)
            && let Some(resolver) = &job.resolver
        {
            resolver.return_target(target.into_inner());
        }
    }

    #[inline]
    fn take_job(&mut self, fetch: FetchId) -> Option<Job> {
        let job = self.jobs.remove(&fetch)?;
        self.peer(job.token).unfinished -= 1;
        if let Some(deadline) = job.deadline {
            self.deadlines.remove(&(deadline, fetch));
        }
        Some(job)
    }

    /// The caller has dropped the fetch, or the result of a hold.
    pub fn cancel(&mut self, cx: &mut Context, fetch: FetchId) {
        if let Some(mut job) = self.take_job(fetch) {
            self.abandon(cx, &mut job);
        }
        self.take_delivering(fetch);
    }

    fn fail(&mut self, cx: &mut Context, fetch: FetchId, error: Error) {
        let Some(mut job) = self.take_job(fetch) else { return };
        let preparing = job.attempt.filter(|id| {
            self.attempts[id].transfer().is_some_and(|transfer| transfer.landing.is_none())
        });
        self.abandon(cx, &mut job);
        match (job.resolver, preparing) {
            (Some(resolver), Some(id)) if !resolver.can_restart() && !self.is_closing => {
                self.failing.insert(id, (resolver, error));
            }
            (Some(resolver), _) => reject(cx, &resolver, error),
            (None, _) => {}
        }
    }

    /// Fails every fetch that still needs its owner.
    fn fail_all(&mut self, cx: &mut Context, token: Token, error: &Error) {
        for fetch in std::mem::take(&mut self.peer(token).fetches) {
            self.fail(cx, fetch, error.clone());
        }
    }

    /// Discards what an attempt has read, and triggers again under a new id.
    fn restart(&mut self, cx: &mut Context, fetch: FetchId, why: &'static str) {
        let Some(job) = self.jobs.get(&fetch) else { return };
        // No other buffer can take the place of the caller's, so its fetch waits for it.
        if job.resolver.as_ref().is_some_and(|resolver| !resolver.can_restart())
            && let Some(attempt) = job.attempt.and_then(|id| self.attempts.get_mut(&id))
            && let Stage::Reading(_, transfer) = &mut attempt.stage
            && transfer.is_busy()
        {
            transfer.void = Some(why);
            return;
        }
        let mut job = self.jobs.remove(&fetch).expect("just seen");
        self.abandon(cx, &mut job);
        (job.restarts, job.queued_at) = (job.restarts + 1, cx.now.awake);
        let (token, restarts) = (job.token, job.restarts);
        self.jobs.insert(fetch, job);
        if restarts > MAX_RESTARTS {
            let message = format!("gave up after {restarts} attempts, the last because {why}");
            return self.fail(cx, fetch, Error::new(ErrorKind::Timeout, message));
        }
        let peer = self.peer(token);
        log_later!(Info, "a fetch from rank {} starts over: {why}", peer.rank);
        cx.ledger.of(peer.rank).retries += 1;
        peer.queue.push_front(fetch);
        self.make_ready(token);
    }

    /// Nothing more will come from a peer.
    fn lose(&mut self, cx: &mut Context, token: Token, why: &'static str) {
        let peer = self.peer(token);
        peer.gone.get_or_insert(why);
        let error = peer.lost(cx, why);
        self.fail_all(cx, token, &error);
    }

    /// A rail refused to send to an owner, or lost its connection.
    pub fn on_refusal(&mut self, cx: &mut Context, token: Token, rail: usize, refusal: &Refusal) {
        let Some(peer) = self.peers.get_mut(&token) else { return };
        let Some(link) = peer.link_on(rail) else { return };
        let cause = match refusal {
            Refusal::Busy => return,
            Refusal::Gone => return self.lose(cx, token, "it has exited"),
            Refusal::Unconnected => "there is no connection to it",
            Refusal::Limit(cause) if peer.links.len() == 1 => {
                return self.fail_all(cx, token, &Error::new(ErrorKind::Limit, cause));
            }
            Refusal::Limit(cause) | Refusal::Failed(cause) => cause,
        };
        self.note_trouble(cx, token, link, cause, *refusal != Refusal::Unconnected);
    }

    /// A connection to an owner has ended, or lost a packet. Its last answers may still come, and
    /// confirm no pin: even on a link that was not yet up, they may be from a process that has
    /// since been replaced.
    pub fn on_broken(&mut self, cx: &Context, token: Token, rail: usize, cause: &str) {
        if let Some(link) = self.peers.get(&token).and_then(|peer| peer.link_on(rail)) {
            self.note_trouble(cx, token, link, cause, true);
            let peer = self.peer(token);
            (peer.suspect_at, peer.is_trouble_ours) = (cx.now.real, false);
        }
    }

    /// A `cause` that is not `is_specific` does not take the place of an earlier one.
    fn note_trouble(
        &mut self,
        cx: &Context,
        token: Token,
        link: usize,
        cause: &str,
        is_specific: bool,
    ) {
        let peer = self.peer(token);
        if peer.links[link].is_up {
            peer.broke(cx, link, cause);
            self.make_ready(token);
        } else if peer.trouble.is_none() || is_specific {
            peer.trouble = Some(cause.into());
        } else {
            return;
        }
        self.peer(token).is_trouble_ours = is_specific;
    }

    /// Our own NIC on `rail` has failed, so no owner can be heard on it again.
    pub fn lose_rail(&mut self, cx: &mut Context, rail: usize) {
        let refusal = Refusal::Failed(cx.rails[rail].failure.clone().unwrap_or_default());
        for token in self.peers.keys().copied().collect::<Vec<_>>() {
            self.on_refusal(cx, token, rail, &refusal);
        }
    }

    /// Fails every fetch, now and from now on.
    pub fn close(&mut self, cx: &mut Context) {
        self.is_closing = true;
        for token in Vec::from_iter(self.peers.keys().copied()) {
            self.fail_all(cx, token, &closing());
        }
        for fetch in Vec::from_iter(self.delivering.keys().copied()) {
            self.fail_delivery(cx, fetch, closing());
        }
        self.failing.drain().for_each(|(_, (resolver, error))| reject(cx, &resolver, error));
    }

    /// Fails every fetch without trusting any other state, after a panic.
    pub fn abort(&mut self, error: &Error) {
        let resolvers = self.jobs.values_mut().filter_map(|job| job.resolver.take());
        let resolvers = resolvers.chain(self.failing.drain().map(|(_, (resolver, _))| resolver));
        let resolvers = resolvers.chain(self.delivering.drain().map(|(_, it)| it.into_resolver()));
        resolvers.for_each(|resolver| resolver.set(Err(error.clone())));
    }

    /// Tells every owner that this rank is going.
    pub fn say_goodbye(&self, cx: &mut Context) {
        self.peers.values().for_each(|peer| peer.say_goodbye(cx));
    }

    pub fn report(&self, stats: &mut Stats) {
        let fetching = self.jobs.values().filter(|job| job.resolver.is_some()).count();
        stats.in_flight = (fetching + self.delivering.len()) as u64;
        for attempt in self.attempts.values().filter(|attempt| attempt.fetch.is_none()) {
            let rank = self.peers[&attempt.token].rank;
            stats.add(rank, Counters { held_bytes: attempt.buffer_len(), ..Counters::default() });
        }
    }
}

#[cfg(feature = "testing")]
impl Requester {
    pub fn census(&self) -> [(&'static str, usize); 9] {
        let sum = |count: fn(&Peer) -> usize| self.peers.values().map(count).sum();
        [
            ("peers", self.peers.len()),
            ("fetches", self.jobs.len() + sum(|peer| peer.unfinished)),
            ("ending fetches", self.deadlines.len() + self.failing.len() + self.delivering.len()),
            ("attempts", self.attempts.len() + sum(|peer| peer.attempts + peer.active)),
            (
                "reads",
                self.reads.len() + sum(|peer| peer.links.iter().map(|it| it.reads as usize).sum()),
            ),
            ("ready peers", self.ready.len()),
            ("queued fetches", sum(|peer| peer.queue.len())),
            ("turns", sum(|peer| peer.turns.len())),
            ("stuck bytes", sum(|peer| peer.stuck_bytes as usize)),
        ]
    }
}

fn closing() -> Error {
    Error::new(ErrorKind::Closing, "this rank's transport has been shut down")
}

fn reject(cx: &mut Context, resolver: &Resolver, error: Error) {
    cx.ledger.of(resolver.owner()).errors += 1;
    resolver.set(Err(error));
}
