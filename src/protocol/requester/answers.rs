//! What a requester does with each answer.

use std::ops::Range;
use std::time::Duration;

use super::attempt::{Lease, Stage, Transfer};
use super::{FetchId, Requester};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::CancelOnDrop;
use crate::limits::{MAX_BATCH_LEN, MAX_CHUNK_LEN};
use crate::memory::{Batch, Deferred, Landed, Landing, Meta, Remote};
use crate::nic::{Arrival, Sharing};
use crate::protocol::chore::{Delivery, Path};
use crate::protocol::wire::{Answer, Ask, Body, Denial, PinId, Reply, RequestId, Stamp, Token};
use crate::protocol::{Chore, Context};
use crate::request::Options;

fn nonsense(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the owner's reply has {what}"))
}

fn denied(denial: Denial, options: &Options) -> Error {
    let (kind, message) = match denial {
        Denial::NotFound => (ErrorKind::NotFound, "no batch is published under this key"),
        Denial::Changed => (ErrorKind::Changed, "the batch was replaced or removed"),
        Denial::Closing => (ErrorKind::Closing, "the owner is shutting down"),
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
            Answer::Waiting { id, lease, .. } => self.on_waiting(cx, token, id, lease),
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

    fn on_waiting(&mut self, cx: &mut Context, token: Token, id: RequestId, term: Duration) {
        if self.awaiting_reply(token, id).is_none() {
            return;
        }
        self.learn_term(term);
        let attempt = self.attempts.get_mut(&id).expect("just seen");
        if matches!(attempt.stage, Stage::Triggered) {
            self.peers.get_mut(&token).expect("just seen").progressed(cx);
        }
        attempt.stage = Stage::Waiting { term };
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
            if let Body::Pinned { pin, .. } = reply.body {
                self.release_if_unused(cx, token, id, pin);
            }
            return;
        };
        let peer = self.peer(token);
        peer.progressed(cx);
        let is_own = peer.rank == cx.rank;
        let options = self.jobs[&fetch].options;
        let checked = check(&reply, &options);
        let Reply { meta, checksum, stamp, .. } = reply;
        let arrived = match (reply.body, checked) {
            (Body::Pinned { pin, lease: term, chunk, remotes }, Ok(range)) => {
                let lease = Lease { pin, term, confirmed: stamp };
                let stage = match options.hold {
                    _ if term < Duration::from_millis(1) => Err(nonsense("no lease")),
                    true => Ok(Stage::Holding(lease)),
                    false => self.plan(cx, token, range, chunk, remotes).map(|transfer| {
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
                let kept = lent.and_then(|lent| lent.slice_of(bytes)).filter(Batch::is_aligned);
                kept.map_or_else(|| Batch::copy_from(bytes), Ok).map(|it| (it, path_of(cx, rail)))
            }
            (Body::Shared, Ok(range)) => match shared.and_then(|attachment| {
                let id = (token.0, meta.generation);
                self.views.get(attachment, id, meta.size as usize, range).ok()
            }) {
                Some(view) => Ok((view, Path::Shared)),
                None => {
                    self.jobs.get_mut(&fetch).expect("just seen").must_copy = true;
                    return self.restart(cx, fetch, "its pages could not be shared");
                }
            },
            (Body::Inline(_), Ok(_)) => Err(nonsense("the wrong number of bytes")),
        };
        match arrived {
            Ok((batch, path)) => {
                let realign = !(batch.is_aligned() || is_own && batch.len() as u64 == meta.size);
                self.retire(cx, id);
                if let Some(resolver) = self.take_job(fetch).and_then(|job| job.resolver) {
                    let bytes = Landed::Batch(batch);
                    Delivery { resolver, bytes, meta, path, checksum, realign }.start(cx);
                }
            }
            Err(error) => self.fail(cx, fetch, error),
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
        let chore =
            Chore::Prepare { id, pool: cx.pool.clone(), len, target: target.map(Deferred::new) };
        if cx.pool.registrars().register_landings() {
            cx.chores.push(chore);
        } else if let crate::protocol::Done::Prepared { landing, .. } = chore.run() {
            self.on_prepared(cx, id, landing);
        }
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
