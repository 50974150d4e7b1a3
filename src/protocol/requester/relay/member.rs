//! One attempt in its owner's line: where it gets its bytes now, and what it reports.

use std::time::Duration;

use super::feed::Feed;
use super::parts::{Following, IN_FLIGHT, WINDOW};
use super::random;
use crate::fetch::FetchId;
use crate::key::Rank;
use crate::log_later;
use crate::protocol::requester::Requester;
use crate::protocol::requester::attempt::Stage;
use crate::protocol::requester::transfer::Transfer;
use crate::protocol::wire::{
    Ask, Card, Direction, Join, PinId, Progress, RequestId, Standing, Token,
};
use crate::protocol::{Action, Context, moment};

/// A member reports each time that it has gained this part of its bytes.
const REPORTS: usize = 32;

pub(super) struct Member {
    pub id: RequestId,
    pub fetch: FetchId,
    pub owner: Rank,
    pub token: Token,
    pin: PinId,
    pub len: usize,
    /// The tuned length of a read from the owner.
    pub chunk: usize,
    pub has_destination: bool,
    /// It has yet to ask for its buffer, which it does without if it gets a neighbour's pages.
    lacks_buffer: bool,
    /// Until the owner has answered.
    join: Option<Join>,
    turn: u32,
    /// Since when it has waited for a direction.
    waits_since: Option<Duration>,
    pub following: Option<Following>,
    /// It reads up to here from the owner before it follows.
    trial_end: usize,
    /// Its reads up to here came before its first guest. They end first, or later ones could starve them.
    pub drain_end: usize,
    /// Its relay has failed it, and the owner has yet to answer that.
    is_stranded: bool,
    /// It has waited for a relay so long that it follows no other.
    is_alone: bool,
    /// When it began to read from the owner, in real time, and what it had then.
    stint: Option<(Duration, usize)>,
    rate: u64,
    /// When it last reported, and how far it had got.
    reported: (Duration, usize),
    pub is_whole: bool,
    pub feed: Feed,
    pub moment: Duration,
}

impl Member {
    /// Reads from the owner until a direction comes.
    pub fn stop_waiting(&mut self) {
        self.waits_since = None;
    }

    pub fn session(&self) -> Option<Token> {
        self.following.as_ref().map(|it| it.session)
    }
}

impl Requester {
    /// The member's transfer, unless its attempt is over.
    pub(super) fn transfer(&mut self, member: &Member) -> Option<&mut Transfer> {
        let attempt = self.sessions.get_mut(&member.token)?.attempts.get_mut(&member.id)?;
        match &mut attempt.stage {
            Stage::Reading(_, it) if !attempt.is_abandoned && it.must_restart.is_none() => Some(it),
            _ => None,
        }
    }

    /// Counts as progress of the member's fetch, and of those that wait behind it.
    pub(super) fn credit(&mut self, cx: &Context, member: &Member) {
        if let Some(session) = self.sessions.get_mut(&member.token)
            && let Some(attempt) = session.attempts.get_mut(&member.id)
        {
            (attempt.progress_at, session.links.progress_at) = (cx.now.awake, cx.now.awake);
        }
    }

    /// Has an attempt that has just had its reply join its owner's line. If it `has_company`, it
    /// reads nothing before it knows from whom.
    pub fn join(&mut self, cx: &mut Context, token: Token, id: RequestId, has_company: bool) {
        let (grant, owners) = (random(cx), self.count_owners());
        let Some((session, relayer)) = self.sessions.get(&token).zip(cx.relayer.as_ref()) else {
            return;
        };
        let Some(attempt) = session.attempts.get(&id).filter(|it| !it.is_abandoned) else { return };
        let Stage::Reading(lease, transfer) = &attempt.stage else { return };
        let has_destination = session.fetches[&attempt.fetch].has_destination;
        let fingerprint = transfer.pieces.as_ref().map_or(0, |it| it.fingerprint());
        let card = Card { rank: cx.rank, grant, address: relayer.address.clone() };
        let member = Member {
            id,
            fetch: attempt.fetch,
            owner: session.links.rank,
            token,
            pin: lease.pin,
            len: transfer.len,
            chunk: cx.rails[session.links.control().rail].traits.chunk as usize,
            has_destination,
            lacks_buffer: has_company && !has_destination,
            join: Some(Join { fingerprint, host: relayer.host, card }),
            turn: 0,
            waits_since: has_company.then_some(cx.now.awake),
            following: None,
            trial_end: 0,
            drain_end: 0,
            is_stranded: false,
            is_alone: false,
            stint: None,
            rate: 0,
            reported: Default::default(),
            is_whole: false,
            feed: Feed::new(grant),
            moment: moment(lease.term.min(cx.config.timeout)),
        };
        self.relays.members.insert(id, Box::new(member));
        self.relays.grants.insert(grant, id);
        // The first replies can come before the caller has asked its other owners.
        let has_doubled = owners.checked_ilog2() > self.relays.owners.checked_ilog2();
        self.relays.owners = owners;
        for id in if has_doubled { self.member_ids() } else { vec![id] } {
            self.with_member(cx, id, Self::report_progress);
        }
    }

    /// A member's transfer has changed.
    pub fn on_moved(&mut self, cx: &mut Context, id: RequestId) {
        self.with_member(cx, id, |_, _, _| {});
    }

    pub fn on_direction(&mut self, cx: &mut Context, token: Token, direction: Direction) {
        let Direction { id, turn, trial, ahead, is_neighbour, relay } = direction;
        self.with_member(cx, id, |this, cx, member| {
            if member.token != token || turn < member.turn {
                return;
            }
            if turn > member.turn {
                (member.turn, member.join, member.waits_since) = (turn, None, None);
                let relay = relay.filter(|_| !member.is_alone);
                let followed = member.following.as_ref().map(|it| it.grant);
                if member.is_stranded || followed != relay.as_ref().map(|it| it.grant) {
                    this.stop_following(cx, member);
                    member.is_stranded = false;
                    if let Some(card) = relay {
                        log_later!(
                            Debug,
                            "a fetch from rank {} follows rank {}",
                            member.owner,
                            card.rank
                        );
                        member.following = this.follow(cx, &card, is_neighbour, member);
                        if member.following.is_none() {
                            this.strand(cx, member, "there is no route to it");
                        }
                    }
                }
                let planned = this.transfer(member).map_or(0, |it| it.planned);
                member.trial_end = planned.saturating_add(trial as usize).min(member.len);
                (member.stint, member.rate) = (None, 0);
            }
            if member.following.as_mut().is_some_and(|it| it.hears_of(ahead)) {
                this.credit(cx, member);
            }
        });
    }

    /// Gives up on the relay, and asks the owner for another.
    pub(super) fn strand(&mut self, cx: &mut Context, member: &mut Member, why: &str) {
        log_later!(Debug, "a fetch from rank {} leaves its relay: {why}", member.owner);
        self.stop_following(cx, member);
        // The last bytes come sooner from the owner than from another relay.
        let left = self.transfer(member).map_or(0, |it| it.len - it.planned);
        member.waits_since = (left > member.chunk).then_some(cx.now.awake);
        member.is_stranded = true;
        self.report_progress(cx, member);
    }

    fn report_progress(&mut self, cx: &mut Context, member: &mut Member) {
        let Some(transfer) = self.transfer(member) else { return };
        let (have, planned) = (transfer.verified, transfer.planned);
        let standing = match &member.following {
            _ if member.is_stranded => Standing::Stranded,
            Some(following) if following.awaits_pages() => Standing::AwaitsPages,
            _ => Standing::Fetching,
        };
        member.reported = (cx.now.awake, planned);
        self.sessions[&member.token]
            .links
            .send(cx, &member.progress(have, standing, self.relays.owners));
    }

    pub(super) fn tick_member(&mut self, cx: &mut Context, member: &mut Member) {
        if member.following.is_some() {
            let attempt =
                self.sessions.get(&member.token).and_then(|it| it.attempts.get(&member.id));
            let quiet = attempt.map_or(Duration::ZERO, |it| cx.since(it.progress_at));
            let is_placing = self.transfer(member).is_some_and(|it| !it.placing.is_empty());
            if quiet > cx.config.timeout / 4 && !is_placing {
                member.is_alone = true;
                self.strand(cx, member, "it brings nothing");
                member.stop_waiting();
            } else {
                self.call_relay(cx, member);
            }
        }
        let links = self.sessions.get(&member.token).map(|it| &it.links);
        if links.is_some_and(|links| !cx.outbox.is_stuck(links.control().queue)) {
            self.report_progress(cx, member);
        }
    }

    /// Has the member's next bytes come from where they should. `None` if its attempt is over.
    pub(super) fn step(&mut self, cx: &mut Context, member: &mut Member) -> Option<()> {
        let is_moving = self.move_to_pages(cx, member);
        if !is_moving {
            self.take_parts(cx, member);
        }
        let may_follow = self.may_follow(cx, member);
        let has_one_owner = self.relays.owners <= 1;
        let in_flight = self.sessions.get(&member.token)?.links.bytes_in(IN_FLIGHT);
        let transfer = self.transfer(member)?;
        let is_in_chain = member.feed.has_guests || member.following.is_some();
        if !std::mem::replace(&mut transfer.is_in_chain, is_in_chain) && member.feed.has_guests {
            member.drain_end = transfer.planned;
        }
        if member.stint.is_some_and(|(began_at, _)| cx.now.real - began_at > member.moment) {
            // A trial that goes so slowly has shown enough.
            member.trial_end = member.trial_end.min(transfer.planned);
        }
        if transfer.may_shorten {
            transfer.chunk = match has_one_owner || is_in_chain {
                true => member.read_len(transfer, in_flight),
                false => member.chunk,
            };
        }
        let (planned, is_on_trial) = (transfer.planned, transfer.planned < member.trial_end);
        let is_waiting = member.waits_since.is_some_and(|it| cx.since(it) < member.moment);
        let limit = match () {
            _ if is_moving || is_waiting || transfer.verified < member.drain_end => planned,
            _ if !may_follow => member.len,
            _ => member.trial_end.max(planned),
        };
        let is_raised = std::mem::replace(&mut transfer.limit, limit) < limit && planned < limit;
        let has_tried = member.time_stint(cx, transfer) && member.following.is_some();

        match may_follow && !is_on_trial {
            true => self.ask_for_parts(cx, member, planned),
            false => self.drop_parts(cx, member),
        }
        let awaits_pages = member.following.as_ref().is_some_and(Following::awaits_pages);
        if !is_waiting && !awaits_pages && std::mem::take(&mut member.lacks_buffer) {
            let (fetch, attempt, len) = (member.fetch, member.id, member.len);
            cx.actions.push_back(Action::NeedBuffer { fetch, attempt, len, copied_below: 0 });
        }
        self.serve_guests(cx, member);
        let (reported_at, reported) = member.reported;
        let is_news = planned >= reported + member.len / REPORTS;
        if has_tried || is_news && cx.since(reported_at) >= member.moment / 16 {
            self.report_progress(cx, member);
        }
        if is_raised {
            self.with(member.token, |session| session.advance(cx, member.id));
        }
        Some(())
    }

    pub fn on_ended(&mut self, cx: &mut Context, id: RequestId, is_whole: bool) {
        let Some(mut member) = self.relays.members.remove(&id) else { return };
        member.is_whole |= is_whole;
        self.stop_following(cx, &mut member);
        self.relays.grants.remove(&member.feed.grant);
        let holds = self.relays.pages.contains_key(&member.feed.grant);
        member.feed.close(cx, member.fetch);
        if let Some(session) = self.sessions.get(&member.token).filter(|it| it.links.gone.is_none())
        {
            member.join = None;
            let standing = if holds { Standing::Holds } else { Standing::Ended };
            let progress = member.progress(
                if member.is_whole { member.len } else { 0 },
                standing,
                self.relays.owners,
            );
            cx.outbox.send_soon(session.links.control().queue, &progress, cx.now);
        }
    }
}

impl Member {
    /// Long reads fill the queues on their way and end out of order, which holds up its guests. Those
    /// mostly come early, so without any it takes longer reads as it goes.
    fn read_len(&self, transfer: &Transfer, in_flight: usize) -> usize {
        let wanted =
            in_flight.max(if transfer.is_in_chain { 0 } else { transfer.planned / 4 }) / WINDOW;
        (wanted & !4095).clamp(self.part_len(), self.chunk)
    }

    fn progress(&self, have: usize, standing: Standing, owners: u32) -> Ask {
        let Self { id, pin, turn, rate, .. } = *self;
        let (have, join) = (have as u64, self.join.clone());
        Ask::Progress(Box::new(Progress { id, pin, turn, have, rate, owners, standing, join }))
    }

    /// Keeps its rate from the owner up to date, and says whether that has just become known.
    fn time_stint(&mut self, cx: &Context, transfer: &Transfer) -> bool {
        let has_buffer = transfer.boundaries.is_some();
        if self.stint.is_none() && has_buffer && transfer.planned < transfer.limit {
            self.stint = Some((cx.now.real, transfer.planned));
        }
        let Some((began_at, from)) = self.stint else { return false };
        let is_on_trial = self.following.is_some();
        let end = if is_on_trial { self.trial_end } else { from + 4 * self.chunk };
        if transfer.verified < end || end <= from {
            return false;
        }
        let len = if is_on_trial { end } else { transfer.verified } - from;
        self.rate = (len as f64 / (cx.now.real - began_at).as_secs_f64().max(1e-6)) as u64;
        self.stint = self.stint.filter(|_| !is_on_trial);
        is_on_trial
    }
}
