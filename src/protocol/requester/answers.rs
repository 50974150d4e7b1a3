//! What a requester does with each answer.

use std::ops::Range;
use std::time::Duration;

use super::attempt::{Lease, Stage, Transfer};
use super::delivery::Path;
use super::{Arrived, FetchId, Requester};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::CancelOnDrop;
use crate::limits::{MAX_BATCH_LEN, MAX_CHUNK_LEN};
use crate::log_later;
use crate::memory::{Batch, Deferred, Landed, Landing, Meta, Remote, headroom};
use crate::nic::{Arrival, Sharing};
use crate::protocol::chore::{Order, Work, prepare};
use crate::protocol::wire::{
    Answer, Ask, Body, Denial, Earlier, PinId, Reply, RequestId, Stamp, Token,
};
use crate::protocol::{Chore, Context};
use crate::request::Options;

fn nonsense(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the owner's reply has {what}"))
}

fn denied(denial: Denial, options: &Options) -> Error {
    let (kind, message) = match denial {
        Denial::NotFound => (ErrorKind::NotFound, "no batch is published under this key"),
        Denial::Changed if options.generation.is_none() => (
            ErrorKind::Changed,
            "this rank was paused or cut off for longer than the owner's lease, and the version \
             that it waited for may have come and gone meanwhile",
        ),
        Denial::Changed => (ErrorKind::Changed, "the batch was replaced or removed"),
        Denial::Closing => (ErrorKind::Closing, "the owner is shutting down"),
        Denial::OutOfMemory => (ErrorKind::OutOfMemory, "the owner has run out of memory"),
        Denial::Overloaded => (
            ErrorKind::Limit,
            "the owner holds too much for this rank's earlier reads, or has too many of its requests",
        ),
        Denial::OutOfRange { size } => {
            return options.range.within(size).err().unwrap_or_else(|| nonsense("a false denial"));
        }
    };
    Error::new(kind, message)
}

/// The range that a reply offers, if it is what was asked for. Nothing is allocated before this.
fn check(reply: &Reply<'_>, options: &Options) -> Result<Range<usize>> {
    let Meta { size, version, generation } = reply.meta;
    if size > MAX_BATCH_LEN {
        return Err(nonsense(format_args!("a size of {size} bytes, past the limit of 4 TiB")));
    }
    let is_wanted = match options.generation {
        Some(wanted) => generation == wanted,
        None => version >= options.min_version.unwrap_or(0),
    };
    if !is_wanted || options.checksum != reply.checksum.is_some() {
        return Err(nonsense("another version or checksum than was asked for"));
    }
    let range = options.range.within(size)?;
    let len = range.end - range.start;
    if let Some(most) = options.max_len.filter(|&most| len > most) {
        let message = format!("{len} bytes do not fit in the {most} that the request allows");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(range.start as usize..range.end as usize)
}

pub(super) fn path_of(cx: &Context, rail: usize) -> Path {
    if cx.rails[rail].traits.sharing == Sharing::None { Path::Fabric } else { Path::Copied }
}

impl Requester {
    /// `packet` is where the answer came from. The reply that names its attachment takes that.
    pub fn on_answer(
        &mut self,
        cx: &mut Context,
        token: Token,
        rail: usize,
        answer: Answer<'_>,
        packet: &mut Arrival<'_>,
    ) {
        let Some(peer) = self.peers.get_mut(&token).filter(|peer| peer.gone.is_none()) else {
            return;
        };
        // A stamp from the future would stretch a lease.
        let is_sane = answer.stamp().is_none_or(|stamp| stamp <= cx.now.real);
        let Some(link) = peer.link_on(rail).filter(|_| is_sane) else { return };
        if peer.heard(cx, link, &answer) {
            self.make_ready(token);
        }
        match answer {
            Answer::Reply(reply) => self.on_reply(cx, token, rail, reply, packet),
            Answer::Denied { id, denial } => {
                if let Some(fetch) = self.awaiting_reply(token, id) {
                    self.peer(token).progressed(cx);
                    self.settle(cx, fetch, id);
                    self.fail(cx, fetch, denied(denial, &self.jobs[&fetch].options));
                }
            }
            Answer::Waiting { id, stamp, lease, removals, wait } => {
                if let Some(fetch) = self.awaiting_reply(token, id) {
                    let job = self.jobs.get_mut(&fetch).expect("an attempt's job exists");
                    job.waited(removals, wait, stamp, cx.now.real);
                    let stage = Stage::Waiting { term: lease, wait, deadline: job.deadline };
                    self.learn_term(lease);
                    self.on_waiting(cx, token, id, stage);
                }
            }
            Answer::Renewed { id, pin, stamp } => self.on_renewed(cx, token, id, pin, stamp),
            Answer::Lapsed { id, pin } => self.on_lapsed(cx, token, id, pin),
            Answer::Probe => {
                cx.outbox.send(self.peers[&token].links[link].id, &Ask::Ping(cx.now.real))
            }
            Answer::Bye => self.lose(cx, token, "it has closed its transport"),
            Answer::Pong(_) | Answer::Status(_) => {}
        }
    }

    fn awaiting_reply(&self, token: Token, id: RequestId) -> Option<FetchId> {
        self.attempts.get(&id).filter(|it| it.token == token && it.pin().is_none())?.fetch
    }

    /// Ends an attempt for which the owner keeps nothing, so that there is nothing to release.
    fn settle(&mut self, cx: &mut Context, fetch: FetchId, id: RequestId) {
        self.retire(cx, id);
        self.jobs.get_mut(&fetch).expect("an attempt's job exists").attempt = None;
    }

    fn learn_term(&mut self, term: Duration) {
        if self.shortest_term.is_none_or(|shortest| term < shortest) {
            (self.shortest_term, self.has_new_term) = (Some(term), true);
        }
    }

    fn on_waiting(&mut self, cx: &mut Context, token: Token, id: RequestId, stage: Stage) {
        let attempt = self.attempts.get_mut(&id).expect("just seen");
        if matches!(attempt.stage, Stage::Triggered) {
            self.peers.get_mut(&token).expect("just seen").progressed(cx);
        }
        attempt.stage = stage;
        (attempt.progress_at, attempt.unanswered) = (cx.now.awake, 0);
        self.deactivate(id);
    }

    fn on_reply(
        &mut self,
        cx: &mut Context,
        token: Token,
        rail: usize,
        reply: Reply<'_>,
        packet: &mut Arrival<'_>,
    ) {
        let id = reply.id;
        let shared = packet.shared.take_if(|_| reply.body == Body::Shared);
        let Some(fetch) = self.awaiting_reply(token, id) else {
            if let Some(pin) = reply.pin {
                self.release_if_unused(cx, token, id, pin);
            }
            return;
        };
        let peer = self.peer(token);
        peer.progressed(cx);
        let is_own = peer.rank == cx.rank;
        let options = self.jobs[&fetch].options;
        let checked = check(&reply, &options);
        let Reply { meta, checksum, stamp, pin, .. } = reply;
        let arrived = match (reply.body, checked) {
            (Body::Read { lease: term, chunk, remotes }, Ok(range)) => {
                let lease = pin.filter(|_| term >= Duration::from_millis(1));
                let lease = lease.map(|pin| Lease { pin, term, confirmed: stamp });
                let stage = match lease {
                    None => Err(nonsense("no lease")),
                    Some(lease) if options.hold => Ok(Stage::Holding(lease)),
                    Some(lease) => self.plan(cx, token, range, chunk, remotes).map(|transfer| {
                        Stage::Reading(lease, Box::new(Transfer { meta, checksum, ..transfer }))
                    }),
                };
                return match stage {
                    Ok(stage) => self.on_pinned(cx, fetch, id, stage, meta),
                    Err(error) => self.fail(cx, fetch, error),
                };
            }
            (_, Err(error)) => Err(error),
            _ if options.hold => Err(nonsense("no pin")),
            (Body::Inline(bytes), Ok(range)) if bytes.len() == range.len() => {
                let lent = packet.lent.filter(|_| bytes.len() > cx.rails[rail].traits.lends_past);
                match lent.and_then(|lent| lent.slice_of(bytes)).filter(Batch::is_aligned) {
                    // The NIC allocates another buffer in its place.
                    Some(kept) => headroom::take(bytes.len()).map(|()| kept),
                    None => Batch::copy_from(bytes),
                }
                .map(|batch| (batch, path_of(cx, rail)))
            }
            (Body::Shared, Ok(range)) => {
                let generation = (token.0, meta.generation);
                match shared.map(|it| self.views.get(it, generation, meta.size as usize, range)) {
                    Some(Ok(view)) => Ok((view, Path::Shared)),
                    Some(Err(cause)) => return self.ask_for_copy(cx, fetch, id, meta, &cause),
                    None => {
                        let cause = "its descriptor did not arrive; check `ulimit -n`";
                        return self.ask_for_copy(cx, fetch, id, meta, &cause);
                    }
                }
            }
            (Body::Inline(_), Ok(_)) => Err(nonsense("the wrong number of bytes")),
        };
        if pin.is_some() {
            // The owner may be keeping other replies back until it has this.
            let (peer, release) = (&self.peers[&token], Ask::Release { id, pin });
            match peer.unfinished {
                1 => cx.outbox.send_soon(peer.control().id, &release, cx.now),
                _ => peer.send(cx, &release),
            }
        }
        match arrived {
            Ok((batch, path)) => {
                let realign = !(batch.is_aligned() || is_own && batch.len() as u64 == meta.size);
                self.retire(cx, id);
                let bytes = Landed::Batch(batch);
                self.deliver(
                    cx,
                    fetch,
                    Arrived { bytes, target: None, meta, path, checksum, realign },
                );
            }
            Err(error) => self.fail(cx, fetch, error),
        }
    }

    /// Asks again under the same id, for which the owner still has the same generation.
    fn ask_for_copy(
        &mut self,
        cx: &mut Context,
        fetch: FetchId,
        id: RequestId,
        meta: Meta,
        cause: &dyn std::fmt::Display,
    ) {
        let job = self.jobs.get_mut(&fetch).expect("an attempt's job exists");
        job.earlier = Some(Earlier::Offered { generation: meta.generation });
        if !std::mem::replace(&mut job.must_copy, true) {
            let rank = self.peers[&job.token].rank;
            log_later!(
                Info,
                "a batch of rank {rank} is copied, since it cannot be mapped: {cause}"
            );
            cx.ledger.of(rank).retries += 1;
            self.ask(cx, id);
        }
    }

    fn plan(
        &self,
        cx: &Context,
        token: Token,
        range: Range<usize>,
        chunk: u64,
        mut remotes: Vec<Remote>,
    ) -> Result<Transfer> {
        let links = &self.peers[&token].links;
        if chunk == 0 {
            return Err(nonsense("a chunk length of zero"));
        }
        if links.iter().any(|link| link.place >= remotes.len()) {
            return Err(nonsense("too few memory keys"));
        }
        if range.is_empty() {
            return Err(nonsense("a pin on no bytes"));
        }
        for remote in &mut remotes {
            let fits = remote.address.checked_add(range.end as u64).is_some();
            fits.then(|| remote.address += range.start as u64)
                .ok_or_else(|| nonsense("an address that overflows"))?;
        }
        let limits = links.iter().map(|link| cx.rails[link.rail].traits.max_read);
        let chunk = limits.fold(chunk.min(MAX_CHUNK_LEN), u64::min) as usize;
        Ok(Transfer { remotes, chunk, len: range.len(), ..Transfer::default() })
    }

    fn on_pinned(
        &mut self,
        cx: &mut Context,
        fetch: FetchId,
        id: RequestId,
        stage: Stage,
        meta: Meta,
    ) {
        let attempt = self.attempts.get_mut(&id).expect("it awaited this reply");
        (attempt.stage, attempt.progress_at, attempt.unanswered) = (stage, cx.now.awake, 0);
        let (term, len) = (attempt.term(), attempt.transfer().map(|transfer| transfer.len));
        self.learn_term(term.expect("it has a lease"));
        let job = self.jobs.get_mut(&fetch).expect("an attempt's job exists");
        job.earlier = Some(Earlier::Offered { generation: meta.generation });
        let Some(len) = len else {
            // A hold is delivered now, and lasts until the result is dropped.
            let held = Batch::default().with_guard(CancelOnDrop(cx.driver.clone(), fetch.0));
            if let Some(deadline) = job.deadline.take() {
                self.deadlines.remove(&(deadline, fetch));
            }
            if let Some(resolver) = job.resolver.take() {
                cx.ledger.of(resolver.owner()).fetches += 1;
                resolver.set(Ok(held.with_meta(meta)));
            }
            return self.deactivate(id);
        };
        let target = job.resolver.as_ref().and_then(|resolver| resolver.take_target());
        if target.is_none()
            && let Some(warm) = Landing::reuse(&cx.pool, len)
        {
            return self.on_prepared(cx, id, Ok(warm));
        }
        let target = target.map(Deferred::new);
        if !cx.pool.registrars().register_landings() {
            return self.on_prepared(cx, id, prepare(&cx.pool, target, len));
        }
        let (order, target) = Order::new(target);
        let attempt = self.attempts.get_mut(&id).expect("just seen");
        if let Stage::Reading(_, transfer) = &mut attempt.stage {
            transfer.preparing = Some(order);
        }
        let work = Work::Prepare { id, pool: cx.pool.clone(), target };
        cx.chores.push(Chore { peer: self.peers[&attempt.token].rank, len, work });
    }

    fn on_renewed(
        &mut self,
        cx: &mut Context,
        token: Token,
        id: RequestId,
        pin: PinId,
        stamp: Stamp,
    ) {
        if let Some(attempt) = self.attempts.get_mut(&id).filter(|attempt| attempt.token == token)
            && let Stage::Holding(lease) | Stage::Reading(lease, _) = &mut attempt.stage
            && lease.pin == pin
        {
            lease.confirmed = lease.confirmed.max(stamp);
            if stamp >= attempt.asked_at.real {
                attempt.unanswered = 0;
            }
            self.advance(cx, id);
        }
    }

    fn on_lapsed(&mut self, cx: &mut Context, token: Token, id: RequestId, pin: PinId) {
        let attempt =
            self.attempts.get(&id).filter(|it| it.token == token && it.pin() == Some(pin));
        match attempt.map(|attempt| (attempt.fetch, &attempt.stage)) {
            Some((Some(fetch), Stage::Holding(_))) => self.cancel(cx, fetch),
            Some((Some(fetch), _)) => self.restart(cx, fetch, "its pin lapsed"),
            Some((None, _)) => {}
            None => match self.awaiting_reply(token, id) {
                // The reply with this pin may be on its way, and must not be used once released.
                Some(fetch) => self.restart(cx, fetch, "its pin lapsed before the reply arrived"),
                None => self.release_if_unused(cx, token, id, pin),
            },
        }
    }

    /// Releases a pin from a repeated or late reply. No attempt can take it up afterwards.
    fn release_if_unused(&self, cx: &mut Context, token: Token, id: RequestId, pin: PinId) {
        if self.attempts.get(&id).is_none_or(|attempt| attempt.pin() != Some(pin)) {
            self.peers[&token].send(cx, &Ask::Release { id, pin: Some(pin) });
        }
    }
}
