//! Fetching the parts of a result from a relay, in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::member::Member;
use super::random;
use crate::error::Result;
use crate::fetch::FetchId;
use crate::memory::Batch;
use crate::nic::Sharing;
use crate::protocol::action::Relaying;
use crate::protocol::requester::Requester;
use crate::protocol::requester::session::Session;
use crate::protocol::requester::transfer::MOST_SPLITS;
use crate::protocol::wire::{Ask, Card, MAX_PACK_LEN, PartName, RequestId, Token};
use crate::protocol::{Action, Context};
use crate::request::Request;

/// A result has this many parts, as far as their length allows. Each relay adds the time of one.
const PARTS: usize = 2048;
/// A member has at least this many reads under way, and what its link brings in this time.
pub(super) const WINDOW: usize = 16;
pub(super) const IN_FLIGHT: Duration = Duration::from_millis(10);
/// The most that a session has asked for, in parts and in bytes. Each member may have one part more.
const MOST_PARTS: usize = 256;
const MOST_BYTES: usize = 32 << 20;
/// A relay that has been silent for this many moments is out of reach, stopped or dead.
const PATIENCE: u32 = 5;

pub(super) struct Following {
    pub session: Token,
    pub grant: u64,
    since: Duration,
    ahead: u64,
    /// The relay is on this host, and has not refused to share its pages.
    wants_pages: bool,
    /// From the transfer's next byte on, with no gap.
    parts: VecDeque<Part>,
    /// Why the part after those has failed.
    failure: Option<String>,
}

struct Part {
    fetch: FetchId,
    /// `None` for all of the result, as shared pages.
    range: Option<Range<usize>>,
    bytes: Option<Batch>,
}

impl Following {
    pub fn awaits_pages(&self) -> bool {
        self.parts.front().is_some_and(|part| part.range.is_none())
    }

    /// Notes how far the relay has got, and says whether that brings its pages nearer.
    pub fn hears_of(&mut self, ahead: u64) -> bool {
        self.awaits_pages() && std::mem::replace(&mut self.ahead, ahead) < ahead
    }
}

impl Member {
    pub fn part_len(&self) -> usize {
        let most = self.chunk.min(MAX_PACK_LEN);
        (self.len / PARTS).next_power_of_two().clamp(most.div_ceil(MOST_SPLITS), most)
    }
}

impl Requester {
    /// `None` if there is no route to the relay.
    pub(super) fn follow(
        &mut self,
        cx: &mut Context,
        card: &Card,
        is_neighbour: bool,
        member: &Member,
    ) -> Option<Following> {
        let known = self.relays.sessions.get(&card.address).map(|&(token, _)| token);
        let session = match known.filter(|it| self.sessions[it].links.gone.is_none()) {
            Some(token) => token,
            None => {
                let route = (cx.relayer.as_ref()?.router)(card.rank, &card.address)?;
                let token = Token(random(cx));
                self.sessions.insert(token, Session::as_guest(cx, card.rank, token, &route));
                token
            }
        };
        self.relays.sessions.insert(card.address.clone(), (session, cx.now.awake));
        let rail = &cx.rails[self.sessions[&session].links.control().rail];
        let shares = is_neighbour && rail.traits.sharing != Sharing::None;
        Some(Following {
            session,
            grant: card.grant,
            since: cx.now.awake,
            ahead: 0,
            wants_pages: shares && !member.has_destination,
            parts: VecDeque::new(),
            failure: None,
        })
    }

    fn has_answered(&self, following: &Following) -> bool {
        self.sessions.get(&following.session).is_some_and(|it| !it.links.newest_answered.is_zero())
    }

    /// A relay that has yet to answer is waited for only a moment.
    pub(super) fn may_follow(&self, cx: &Context, member: &Member) -> bool {
        let following = member.following.as_ref();
        following.is_some_and(|it| cx.since(it.since) < member.moment || self.has_answered(it))
    }

    /// Has a quiet relay show that it is there. The owner cannot tell for one that has finished.
    pub(super) fn call_relay(&mut self, cx: &mut Context, member: &mut Member) {
        let Some(following) = &member.following else { return };
        let Some(Session { links, .. }) =
            self.sessions.get_mut(&following.session).map(Box::as_mut)
        else {
            return;
        };
        let quiet = cx.since(following.since.max(links.heard_at()));
        if quiet > PATIENCE * member.moment + 4 * links.answer_time() {
            let has_answered = self.has_answered(following);
            self.strand(cx, member, "it does not answer");
            if !has_answered {
                member.stop_waiting();
            }
        } else if quiet >= member.moment {
            links.unanswered(cx, 2 * member.moment);
            if !cx.outbox.is_stuck(links.control().queue) {
                links.send(cx, &Ask::Ping(cx.now.real));
            }
        }
    }

    pub(super) fn ask_for_parts(&mut self, cx: &mut Context, member: &mut Member, planned: usize) {
        let placing = self.transfer(member).map_or(0, |it| it.placing.len());
        let (part_len, len) = (member.part_len(), member.len);
        let Some(following) = member.following.as_mut() else { return };
        let Some(session) = self.sessions.get_mut(&following.session) else { return };
        let most = MOST_PARTS.min(MOST_BYTES / part_len);
        // Its trigger and its read may each wait behind what this rank sends to a guest of its own.
        let window = (session.links.bytes_in(IN_FLIGHT) / part_len * 4).max(4 * WINDOW).min(most);
        while following.failure.is_none() && !following.awaits_pages() {
            let start = following.parts.back().and_then(|it| it.range.as_ref()).map(|it| it.end);
            let (start, asked) = (start.unwrap_or(planned), following.parts.len());
            let is_full = asked > 0 && session.fetches.len() >= most;
            if start == len || asked + placing >= window || is_full {
                break;
            }
            let range = start..(start + 1).next_multiple_of(part_len).min(len);
            let range = Some(range).filter(|_| !following.wants_pages);
            let key = PartName { grant: following.grant, range: range.clone() }.to_key();
            let request = Request::new(session.links.rank, key)
                .exact_len(range.as_ref().map_or(len, Range::len) as u64);
            let fetch = FetchId::of_part(cx.next_id());
            self.relays.parts.insert(fetch, (member.id, following.session));
            following.parts.push_back(Part { fetch, range, bytes: None });
            if let Err(error) = session.submit(cx, fetch, &request, false) {
                cx.actions.push_back(Action::Fail { fetch, error });
                break;
            }
        }
        self.ready.extend(session.has_new_work().then_some(following.session));
    }

    /// The fetch of a part has its buffer, or cannot have one.
    pub fn on_part_buffer(
        &mut self,
        cx: &mut Context,
        (fetch, attempt): (FetchId, RequestId),
        result: Result<()>,
    ) -> bool {
        let Some(&(_, token)) = self.relays.parts.get(&fetch) else { return false };
        let is_wanted = self.with(token, |session| {
            let is_current =
                session.fetches.get(&fetch).is_some_and(|it| it.attempt == Some(attempt));
            match result {
                _ if !is_current => {}
                Ok(()) => session.on_buffer(cx, attempt, Vec::new()),
                Err(error) => session.fail(cx, fetch, error),
            }
            is_current
        });
        is_wanted == Some(true)
    }

    /// The fetch of a part has ended.
    pub fn on_part(&mut self, cx: &mut Context, fetch: FetchId, result: Result<Batch>) {
        let Some((id, _)) = self.relays.parts.remove(&fetch) else { return };
        self.with_member(cx, id, |this, cx, member| {
            let following = member.following.as_mut().expect("its parts end with it");
            let at = following.parts.iter().position(|it| it.fetch == fetch).expect("it was asked");
            match (result, following.parts[at].range.clone()) {
                (Ok(bytes), Some(range)) => {
                    member.feed.pass_on(cx, range, &bytes);
                    following.parts[at].bytes = Some(bytes);
                    this.credit(cx, member);
                }
                (Ok(pages), None) => {
                    member.is_whole = true;
                    this.with(member.token, |it| it.deliver_member(cx, member.id, Some(pages)));
                }
                (Err(_), None) => (following.wants_pages, following.parts) = Default::default(),
                (Err(error), Some(_)) => {
                    // A relay that has finished still has the earlier ones.
                    following.failure = Some(error.to_string());
                    let later = following.parts.split_off(at);
                    this.cancel_parts(cx, later);
                }
            }
        });
    }

    /// Has the parts that have arrived, with none missing before them, copied into the buffer.
    pub(super) fn take_parts(&mut self, cx: &mut Context, member: &mut Member) {
        let (attempt, owner) = (member.id, member.owner);
        while let Some(transfer) = self.transfer(member).filter(|it| it.boundaries.is_some())
            && let Some(parts) = member.following.as_mut().map(|it| &mut it.parts)
            && parts.front().is_some_and(|it| it.bytes.is_some())
            && let Some(Part { range: Some(range), bytes: Some(bytes), .. }) = parts.pop_front()
        {
            assert_eq!(range.start, transfer.planned, "parts and reads take turns");
            (transfer.planned, transfer.relayed) = (range.end, transfer.relayed + range.len());
            transfer.placing.push(range.clone());
            let place = Relaying::Place { owner, attempt, offset: range.start, bytes };
            cx.actions.push_back(Action::relaying(place));
            self.credit(cx, member);
        }
        let failed = member.following.as_mut().filter(|it| it.parts.is_empty());
        if let Some(failure) = failed.and_then(|it| it.failure.take()) {
            self.strand(cx, member, &failure);
        }
    }

    /// The bytes from `offset` are in the attempt's buffer.
    pub fn on_placed(&mut self, cx: &mut Context, id: RequestId, offset: usize) {
        self.with_member(cx, id, |this, cx, member| {
            let Some(transfer) = this.transfer(member) else { return };
            transfer.placing.retain(|range| range.start != offset);
            this.credit(cx, member);
            this.with(member.token, |session| session.advance(cx, id));
        });
    }

    fn cancel_parts(&mut self, cx: &mut Context, parts: VecDeque<Part>) {
        for Part { fetch, .. } in parts {
            if let Some((_, token)) = self.relays.parts.remove(&fetch) {
                self.with(token, |session| session.cancel(cx, fetch));
            }
        }
    }

    pub(super) fn drop_parts(&mut self, cx: &mut Context, member: &mut Member) {
        if let Some(following) = &mut member.following {
            self.cancel_parts(cx, std::mem::take(&mut following.parts));
        }
    }

    pub(super) fn stop_following(&mut self, cx: &mut Context, member: &mut Member) {
        self.drop_parts(cx, member);
        member.following = None;
    }
}
