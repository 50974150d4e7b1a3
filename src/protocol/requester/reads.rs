//! Posting reads within each link's window, and delivering once they have landed under the pin.

use std::ops::Range;
use std::time::Duration;

use super::answers::path_of;
use super::attempt::Stage;
use super::{Arrived, Requester, reject};
use crate::memory::{Chunk, Landed, Landing, Remote};
use crate::nic::{Handle, Refusal};
use crate::protocol::chore::Prepared;
use crate::protocol::wire::{RequestId, Token};
use crate::protocol::{Backoff, Context};

/// The chunks that an attempt posts before the next one has its turn.
const TURN: u32 = 4;
/// After this many failed reads in a row, a peer's attempts retry at the pace of their renewals.
const HASTY_ERRORS: u32 = 1024;

pub(super) struct Read {
    pub attempt: RequestId,
    pub link: usize,
    range: Range<usize>,
}

/// A read for the engine to post.
pub(crate) struct Posting {
    pub rail: usize,
    pub peer: Handle,
    pub source: Remote,
    pub chunk: Chunk,
    pub token: u64,
}

impl Requester {
    pub fn on_prepared(&mut self, cx: &mut Context, id: RequestId, landing: Prepared) {
        if let Some((resolver, error)) = self.failing.remove(&id) {
            let target = match landing.map(Landing::finish) {
                Ok(Some(Landed::Caller(target))) | Err((_, Some(target))) => Some(target),
                _ => None,
            };
            target.into_iter().for_each(|target| resolver.return_target(target.into_inner()));
            return reject(cx, &resolver, error);
        }
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let (Some(fetch), Stage::Reading(_, transfer)) = (attempt.fetch, &mut attempt.stage) else {
            return;
        };
        match landing {
            Ok(landing) => {
                (transfer.landing, attempt.progress_at) = (Some(landing), cx.now.awake);
                self.advance(cx, id);
            }
            Err((error, target)) => {
                if let (Some(resolver), Some(target)) = (&self.jobs[&fetch].resolver, target) {
                    resolver.return_target(target.into_inner());
                }
                self.fail(cx, fetch, error);
            }
        }
    }

    /// Takes a reading attempt's next step: a turn to read, a confirmation, or its end.
    pub(super) fn advance(&mut self, cx: &mut Context, id: RequestId) {
        let attempt = self.attempts.get_mut(&id).expect("the caller has seen it");
        let Stage::Reading(lease, transfer) = &mut attempt.stage else { return };
        let peer = self.peers.get_mut(&attempt.token).expect("a peer outlives its attempts");
        let Some(fetch) = attempt.fetch else {
            if transfer.in_flight == 0 {
                self.retire(cx, id);
            }
            return;
        };
        let has_more = transfer.next_chunk().is_some();
        if transfer.landing.is_none() || !has_more && transfer.in_flight > 0 {
            return;
        }
        if let Some(why) = transfer.void {
            return self.restart(cx, fetch, why);
        }
        let needed_at = if has_more { cx.now.real } else { transfer.landed_at };
        if !lease.covers(needed_at, peer.suspect_at) {
            let is_asked = attempt.unanswered > 0 && attempt.asked_at.real > peer.suspect_at;
            if !is_asked && (transfer.errors == 0 || peer.errors < HASTY_ERRORS) {
                self.ask(cx, id);
            }
        } else if has_more {
            if !std::mem::replace(&mut transfer.has_turn, true) {
                peer.turns.push_back(id);
                peer.survey(cx);
            }
            let token = attempt.token;
            self.make_ready(token);
        } else {
            let (meta, checksum) = (transfer.meta, transfer.checksum);
            let path = path_of(cx, peer.control().rail);
            let bytes = self.retire(cx, id).expect("a NIC drops each chunk before it reports it");
            self.deliver(
                cx,
                fetch,
                Arrived { bytes, target: None, meta, path, checksum, realign: false },
            );
        }
    }

    /// Whether [`pump`](Self::pump) may have anything to do.
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Starts queued fetches, and offers `post` every read that a window has room for.
    pub fn pump(&mut self, cx: &mut Context, mut post: impl FnMut(Posting) -> Result<(), Refusal>) {
        for _ in 0..self.ready.len() {
            let Some(token) = self.ready.pop_front() else { break };
            let Some(peer) = self.peers.get_mut(&token) else { continue };
            peer.is_ready = false;
            let is_due = peer.refused.is_none_or(|backoff| backoff.retry_at <= cx.now.awake);
            self.start_queued(cx, token);
            if !is_due || !self.fill_windows(cx, token, &mut post) {
                self.make_ready(token);
            }
        }
    }

    /// When, in awake time, [`pump`](Self::pump) next has something to do.
    pub fn pump_due_at(&self) -> Option<Duration> {
        let retry_at = |token| self.peers.get(token)?.refused.map(|backoff| backoff.retry_at);
        self.ready.iter().map(|token| retry_at(token).unwrap_or_default()).min()
    }

    /// Says whether the peer can be left alone until its next event.
    fn fill_windows(
        &mut self,
        cx: &mut Context,
        token: Token,
        post: &mut impl FnMut(Posting) -> Result<(), Refusal>,
    ) -> bool {
        let mut busy = 0_u64;
        while let Some(&id) = self.peers[&token].turns.front() {
            let peer = self.peers.get_mut(&token).expect("just seen");
            let attempt = self.attempts.get_mut(&id).filter(|attempt| attempt.fetch.is_some());
            let Some(attempt) = attempt else {
                peer.turns.pop_front();
                continue;
            };
            let Stage::Reading(lease, transfer) = &mut attempt.stage else { unreachable!() };
            let range =
                transfer.next_chunk().filter(|_| lease.covers(cx.now.real, peer.suspect_at));
            let (Some(range), Some(landing)) = (range, &transfer.landing) else {
                peer.turns.pop_front();
                transfer.has_turn = false;
                self.advance(cx, id);
                continue;
            };
            // The emptiest link has been completing fastest, so a slow rail takes less.
            let usable = peer.links.iter_mut().enumerate().filter(|(at, link)| {
                link.is_up && busy >> at & 1 == 0 && link.reads < link.window(cx)
            });
            let Some((at, link)) = usable.min_by_key(|(_, link)| link.reads) else { break };
            let rail = link.rail;
            let Remote { address, key } = transfer.remotes[link.place];
            let posted = match cx.outbox.handle(link.id) {
                Some(handle) if cx.rails[rail].reads < cx.rails[rail].traits.max_reads => {
                    post(Posting {
                        rail,
                        peer: handle,
                        source: Remote { address: address + range.start as u64, key },
                        chunk: landing.chunk(range.clone(), rail),
                        token: self.last_id + 1,
                    })
                }
                _ => Err(Refusal::Busy),
            };
            if let Err(refusal) = posted {
                busy |= 1 << at;
                transfer.errors += u32::from(refusal != Refusal::Busy);
                peer.errors += u32::from(refusal != Refusal::Busy);
                self.on_refusal(cx, token, rail, &refusal);
                continue;
            }
            if link.reads == 0 {
                link.busy_since = cx.now.awake;
            }
            link.reads += 1;
            if transfer.in_flight == 0 {
                attempt.progress_at = attempt.progress_at.max(transfer.excused_at(peer));
            }
            cx.rails[rail].reads += 1;
            cx.ledger.of(peer.rank).reads += 1;
            self.last_id += 1;
            self.reads.insert(self.last_id, Read { attempt: id, link: at, range });
            transfer.chunk_posted();
            peer.refused = None;
            transfer.turn_used = (transfer.turn_used + 1) % TURN;
            if transfer.turn_used == 0 {
                peer.turns.rotate_left(1);
            }
        }
        let peer = self.peer(token);
        peer.refused = (busy != 0).then(|| Backoff::after(peer.refused, cx.now));
        busy == 0
    }

    pub fn on_read(&mut self, cx: &mut Context, token: u64, result: Result<(), String>) {
        let Some(Read { attempt: id, link: at, range }) = self.reads.remove(&token) else { return };
        let attempt = self.attempts.get_mut(&id).expect("an attempt outlives its reads");
        let peer = self.peers.get_mut(&attempt.token).expect("a peer outlives its attempts");
        let Stage::Reading(_, transfer) = &mut attempt.stage else { unreachable!() };
        let link = &mut peer.links[at];
        let rail = &mut cx.rails[link.rail];
        rail.reads -= 1;
        link.reads -= u32::from(!attempt.is_stuck);
        (transfer.in_flight, transfer.landed_at) = (transfer.in_flight - 1, cx.now.real);
        match result {
            Ok(()) => {
                rail.read_bytes += range.len() as u64;
                link.completed(cx.now.awake, token);
                (transfer.errors, transfer.strikes, attempt.progress_at) = (0, 0, cx.now.awake);
                peer.errors = 0;
                peer.progressed(cx);
            }
            Err(cause) => {
                peer.errors += 1;
                transfer.strikes += u32::from(peer.read_at() > transfer.failed_at);
                (transfer.errors, transfer.failed_at) = (transfer.errors + 1, cx.now.awake);
                transfer.failed.push(range);
                cx.ledger.of(peer.rank).retries += 1;
                peer.broke(cx, at, &format!("a read failed: {cause}"));
            }
        }
        if !peer.turns.is_empty() {
            peer.survey(cx);
            let token = attempt.token;
            self.make_ready(token);
        }
        self.advance(cx, id);
    }

    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }
}
