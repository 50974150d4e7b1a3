//! What a requester does as time passes: resend, renew, leave out a rail, give up.

use std::time::Duration;

use super::attempt::{Attempt, Stage, Transfer};
use super::job::Job;
use super::peer::Peer;
use super::{FetchId, Requester};
use crate::error::{Error, ErrorKind};
use crate::protocol::Context;
use crate::protocol::wire::{RequestId, Token, Wait};
use crate::table;

const FIRST_RESEND: Duration = Duration::from_millis(100);

fn renewal_interval(cx: &Context, attempt: &Attempt) -> Duration {
    attempt.term().map_or(cx.config.timeout, |term| term.min(cx.config.timeout)) / 4
}

/// How long after its last ask an attempt asks again.
fn ask_interval(cx: &Context, attempt: &Attempt) -> Duration {
    let mut routine = renewal_interval(cx, attempt);
    if let Stage::Waiting { deadline: Some(deadline), .. } = attempt.stage {
        // Its error will say what the owner has, which should be recent.
        routine = routine.min(deadline.saturating_sub(cx.now.real).max(FIRST_RESEND));
    }
    match attempt.unanswered {
        0 if attempt.transfer().is_some_and(|transfer| transfer.errors > 0) => FIRST_RESEND,
        0 => routine,
        tries => (FIRST_RESEND * (1 << tries.min(8))).min(cx.probe_interval()),
    }
    .min(routine)
}

/// When an attempt last made progress. Waiting behind other fetches that do is progress too.
fn progress_at(attempt: &Attempt, peer: &Peer) -> Duration {
    match attempt.transfer() {
        Some(transfer) if transfer.in_flight > 0 => attempt.progress_at,
        Some(transfer) => attempt.progress_at.max(transfer.excused_at(peer)),
        None => attempt.progress_at.max(peer.progress_at),
    }
}

fn timed_out(cx: &Context, peer: &Peer, waiting_for: &str) -> Error {
    let traits = &cx.rails[peer.control().rail].traits;
    let mut message = format!(
        "no progress for {:?} while waiting for {waiting_for} from it{} over {} on {}",
        cx.config.timeout,
        cx.place(peer.control().id),
        traits.provider,
        traits.device
    );
    if let Some(trouble) = &peer.trouble {
        message += &format!(" ({trouble})");
    }
    message += match peer.newest_answered.is_zero() {
        _ if peer.trouble.is_some() && peer.is_trouble_ours => "; this rank could not send to it",
        true => {
            "; it has never answered: check that it is running, that its address is current, and \
             that the interface setting (BATCH_TRANSPORT_INTERFACE) reaches it"
        }
        false => "; it may be stopped, dead or cut off",
    };
    Error::new(ErrorKind::Timeout, message)
}

impl Requester {
    /// How many records a tick looks at.
    pub fn records(&self) -> usize {
        self.jobs.len().max(self.attempts.len()) + self.peers.len()
    }

    /// The earliest total deadline, in real time.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub fn expire_deadlines(&mut self, cx: &mut Context) {
        while let Some(&(_, fetch)) = self.deadlines.first().filter(|(at, _)| *at <= cx.now.real) {
            self.expire(cx, fetch);
        }
    }

    #[cold]
    fn expire(&mut self, cx: &mut Context, fetch: FetchId) {
        let late = |allowed: Option<Duration>, state: &str| {
            let allowed = allowed.unwrap_or_default();
            let message =
                format!("the fetch did not end within its deadline of {allowed:?}: {state}");
            Error::new(ErrorKind::Timeout, message)
        };
        if let Some(job) = self.jobs.get(&fetch) {
            let error = late(job.options.deadline, &self.describe(cx, job));
            self.fail(cx, fetch, error);
        } else {
            let state = "the bytes had arrived, and this rank was still checking or copying them";
            let error = late(self.delivering[&fetch].allowed(), state);
            self.fail_delivery(cx, fetch, error);
        }
    }

    /// What a fetch is waiting for.
    fn describe(&self, cx: &Context, job: &Job) -> String {
        let place = cx.place(self.peers[&job.token].control().id);
        let Some(attempt) = job.attempt.map(|id| &self.attempts[&id]) else {
            return format!("it was queued behind other fetches from the owner{place}");
        };
        let wait = match &attempt.stage {
            Stage::Triggered => return format!("the owner{place} had not answered"),
            Stage::Reading(_, transfer) if transfer.landing.is_none() => {
                return "this rank was still registering its buffer".into();
            }
            Stage::Reading(..) | Stage::Holding(_) => {
                return format!("the bytes were still coming from the owner{place}");
            }
            Stage::Waiting { wait, .. } => wait,
        };
        let state = match wait {
            Wait::Absent => "had not published the key".into(),
            Wait::Older(version) => {
                let least = job.options.min_version.unwrap_or_default();
                format!("had only version {version}, which is too old: the request needs {least}")
            }
            Wait::Hashing => "was still computing the checksum".into(),
            Wait::Queued => "was waiting for this rank to take its earlier replies".into(),
        };
        let age = cx.since(attempt.progress_at).as_millis();
        format!("the owner{place} {state} (as of {age} ms before)")
    }

    /// Frees what a burst of fetches has left in the tables.
    pub fn shrink(&mut self) {
        self.views.sweep();
        table::shrink(&mut self.jobs);
        table::shrink(&mut self.attempts);
        table::shrink(&mut self.delivering);
        table::shrink(&mut self.failing);
        table::shrink(&mut self.peers);
        for peer in self.peers.values_mut() {
            // A fetch that ends leaves its places behind, and a stalled line never gets to them.
            peer.turns.retain(|id| self.attempts.get(id).is_some_and(|it| it.fetch.is_some()));
            if peer.queue.len() > 2 * peer.unfinished {
                peer.queue.retain(|fetch| self.jobs.contains_key(fetch));
            }
            if peer.fetches.capacity() > 8 * peer.unfinished.max(128) {
                peer.fetches.retain(|fetch| self.jobs.contains_key(fetch));
                peer.fetches.shrink_to_fit();
            }
            table::shrink_queue(&mut peer.queue);
            table::shrink_queue(&mut peer.turns);
        }
    }

    pub fn tick(&mut self, cx: &mut Context) {
        for id in self.review_reads(cx) {
            if let Some(fetch) = self.attempts.get(&id).and_then(|attempt| attempt.fetch) {
                self.restart(cx, fetch, "a rail stopped carrying its reads");
                self.mark_stuck(id);
            }
        }
        let may_be_due = |attempt: &Attempt| {
            cx.since(attempt.asked_at.awake) >= ask_interval(cx, attempt)
                || cx.since(attempt.progress_at) >= cx.config.timeout
        };
        let due = self.attempts.iter().filter(|(_, attempt)| may_be_due(attempt));
        for id in Vec::from_iter(due.map(|(&id, _)| id)) {
            self.tick_attempt(cx, id);
        }
        let waiting = self.peers.iter().filter(|(_, peer)| !peer.queue.is_empty());
        for token in waiting.map(|(&token, _)| token).collect::<Vec<_>>() {
            self.expire_queue(cx, token);
        }
        self.shrink();
        self.peers.retain(|token, peer| {
            if !peer.turns.is_empty() {
                peer.survey(cx);
            }
            let is_known = self.routes.get(&peer.rank).is_some_and(|(_, known)| known == token);
            let is_over = !is_known && peer.attempts + peer.unfinished == 0;
            if is_over {
                peer.say_goodbye(cx);
                peer.links.iter().for_each(|link| cx.outbox.close(link.id));
            }
            !is_over
        });
    }

    /// Credits reads that only wait behind earlier ones, and leaves out each link that has
    /// stalled while another works. Returns the attempts that should start over on the others.
    fn review_reads(&mut self, cx: &Context) -> Vec<RequestId> {
        let mut stranded = Vec::new();
        for (&token, read) in &self.reads {
            let attempt = self.attempts.get_mut(&read.attempt).expect("it outlives its reads");
            let peer = self.peers.get_mut(&attempt.token).expect("it outlives its attempts");
            let link = &peer.links[read.link];
            if token > link.newest_read && attempt.transfer().is_some_and(Transfer::is_blameless) {
                attempt.progress_at = attempt.progress_at.max(link.completed_at);
            }
            let patience = cx.config.timeout / 4;
            let works = |at: usize| at != read.link && cx.since(peer.links[at].heard_at) < patience;
            if !attempt.is_stuck
                && cx.since(link.busy_since.max(link.completed_at)) > patience
                && (0..peer.links.len()).any(works)
            {
                peer.leave_out(cx, read.link);
                // The caller's buffer cannot be swapped for a fresh one, so its fetch waits on.
                let resolver = attempt.fetch.and_then(|fetch| self.jobs[&fetch].resolver.as_ref());
                if resolver.is_some_and(|resolver| !resolver.has_target()) {
                    stranded.push(read.attempt);
                }
            }
        }
        stranded
    }

    /// Stops an abandoned attempt's reads from taking up the window, since they may never end.
    fn mark_stuck(&mut self, id: RequestId) {
        let Some(attempt) = self.attempts.get_mut(&id).filter(|it| !it.is_stuck) else { return };
        attempt.is_stuck = true;
        let token = attempt.token;
        let peer = self.peers.get_mut(&token).expect("it outlives its attempts");
        peer.stuck_bytes += attempt.buffer_len();
        for read in self.reads.values().filter(|read| read.attempt == id) {
            peer.links[read.link].reads -= 1;
        }
        self.make_ready(token);
    }

    fn tick_attempt(&mut self, cx: &mut Context, id: RequestId) {
        let Some(attempt) = self.attempts.get(&id).filter(|it| !it.is_stuck) else { return };
        let peer = self.peers.get_mut(&attempt.token).expect("it outlives its attempts");
        let waiting_for = match &attempt.stage {
            Stage::Triggered => Some("a reply"),
            Stage::Waiting { .. } => Some("a sign of life"),
            Stage::Reading(_, transfer) => transfer.landing.as_ref().map(|_| "the bytes"),
            Stage::Holding(_) => None,
        };
        if let Some(waiting_for) = waiting_for
            && cx.since(progress_at(attempt, peer)) >= cx.config.timeout
        {
            if let Some(fetch) = attempt.fetch {
                let error = timed_out(cx, peer, waiting_for);
                self.fail(cx, fetch, error);
            }
            return self.mark_stuck(id);
        }
        let interval = ask_interval(cx, attempt);
        if cx.since(attempt.asked_at.awake) < interval {
            return;
        }
        if attempt.unanswered > 0 {
            peer.unanswered(cx, interval);
        }
        if cx.outbox.is_stuck(peer.control().id) {
            return;
        }
        // While earlier asks are still being answered, this one is queued, not lost.
        let is_overtaken = peer.newest_answered > attempt.asked_at.real;
        let is_queued = !is_overtaken && cx.since(peer.control().heard_at) < interval;
        let is_early = cx.since(attempt.asked_at.awake) < renewal_interval(cx, attempt);
        match attempt.stage {
            Stage::Triggered if is_queued => return,
            Stage::Triggered => cx.ledger.of(peer.rank).retries += 1,
            Stage::Waiting { .. } if is_queued && is_early && attempt.unanswered > 0 => return,
            _ => {}
        }
        self.ask(cx, id);
    }

    /// Fails the fetches that have queued for the whole timeout behind others that went nowhere.
    fn expire_queue(&mut self, cx: &mut Context, token: Token) {
        while let Some(&fetch) = self.peers[&token].queue.front() {
            let peer = &self.peers[&token];
            let is_overdue = |fetch: &FetchId| {
                let since = |job: &Job| cx.since(job.queued_at.max(peer.progress_at));
                self.jobs.get(fetch).is_none_or(|job| since(job) >= cx.config.timeout)
            };
            if !is_overdue(&fetch) {
                return;
            }
            let error = timed_out(cx, peer, "earlier fetches");
            self.peer(token).queue.pop_front();
            self.fail(cx, fetch, error);
        }
    }
}
