//! What a requester knows about one owner, and about each rail to it.

use std::collections::VecDeque;
use std::time::Duration;

use super::FetchId;
use crate::address::Secret;
use crate::error::{Error, ErrorKind};
use crate::key::Rank;
use crate::log_later;
use crate::protocol::outbox::LinkId;
use crate::protocol::wire::{Answer, Ask, Header, RequestId, Stamp, Token};
use crate::protocol::{Backoff, Context};

/// How to reach an owner.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Route {
    pub secret: Secret,
    pub ways: Vec<Way>,
}

/// One of our rails, and the owner's NIC that it reaches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Way {
    pub rail: usize,
    /// The NIC's place among the owner's of that provider, and so in a reply's memory keys.
    pub place: usize,
    pub name: Vec<u8>,
}

impl Route {
    /// The owner's NICs, one for each of our rails from `first_rail`.
    pub fn in_order(secret: Secret, first_rail: usize, names: Vec<Vec<u8>>) -> Self {
        let way = |(place, name)| Way { rail: first_rail + place, place, name };
        Self { secret, ways: names.into_iter().enumerate().map(way).collect() }
    }
}

pub(super) struct Link {
    pub id: LinkId,
    pub rail: usize,
    /// See [`Way::place`].
    pub place: usize,
    /// The owner has answered on this rail since it last failed, so reads may use it.
    pub is_up: bool,
    down_at: Stamp,
    pinged_at: Option<Duration>,
    /// When an answer or a read last arrived on it.
    pub heard_at: Duration,
    /// When it last went from no reads to one.
    pub busy_since: Duration,
    /// When a read last completed on it, and the latest to have done so by order of posting.
    pub completed_at: Duration,
    pub newest_read: u64,
    /// Reads that count against its window.
    pub reads: u32,
    round_trip: Option<Duration>,
    /// The recent time from one completion to the next while it was busy, in nanoseconds.
    pace: Option<u64>,
}

impl Link {
    /// How many reads keep the link busy: twice those that it completes in a round trip. While the
    /// window itself sets the pace, that doubles it.
    pub fn window(&self, cx: &Context) -> u32 {
        let rail = &cx.rails[self.rail];
        // The other half of the NIC's queue is for peers that have no read yet.
        if rail.reads >= rail.traits.max_reads / 2 {
            return 1;
        }
        cx.config.window.unwrap_or_else(|| {
            let (least, most) = rail.traits.window.clone().into_inner();
            let round_trip = self.round_trip.unwrap_or_default().as_nanos() as u64;
            let in_flight = self.pace.map_or(0, |pace| 2 * round_trip / pace.max(1));
            in_flight.clamp(least.into(), most.into()) as u32
        })
    }

    /// The read with this `token` has succeeded.
    pub fn completed(&mut self, now: Duration, token: u64) {
        let gap = (now - self.completed_at.max(self.busy_since)).as_nanos() as u64;
        self.pace = Some(self.pace.map_or(gap, |pace| (7 * pace + gap) / 8));
        (self.heard_at, self.completed_at) = (now, now);
        self.newest_read = self.newest_read.max(token);
    }

    fn set_down(&mut self, cx: &Context) {
        (self.is_up, self.down_at, self.pinged_at) = (false, cx.now.real, None);
    }
}

pub(super) struct Peer {
    pub rank: Rank,
    pub links: Vec<Link>,
    /// The link that carries asks.
    control: usize,
    switched_at: Duration,
    /// When a connection to it last failed. Only a later ask can confirm a pin.
    pub suspect_at: Stamp,
    /// The latest ask that it has answered.
    pub newest_answered: Stamp,
    /// When any fetch from it last made progress.
    pub progress_at: Duration,
    /// What went wrong since then, for the error message.
    pub trouble: Option<String>,
    /// That trouble was a call on this rank that failed, and no fault of the owner's.
    pub is_trouble_ours: bool,
    /// Failed reads since the last good one.
    pub errors: u32,
    /// Why nothing more can be fetched from it.
    pub gone: Option<&'static str>,
    /// Fetches that wait for a place among the active attempts.
    pub queue: VecDeque<FetchId>,
    /// Its fetches, oldest first. Some may have ended since.
    pub fetches: Vec<FetchId>,
    /// How many of them have not.
    pub unfinished: usize,
    pub active: usize,
    /// All its attempts, including those that only wait for their reads to end.
    pub attempts: usize,
    /// The attempts that have a chunk to read, in turn.
    pub turns: VecDeque<RequestId>,
    pub is_ready: bool,
    pub refused: Option<Backoff>,
    /// The buffers of abandoned attempts whose reads have made no progress for the timeout.
    pub stuck_bytes: u64,
}

impl Peer {
    pub fn new(cx: &mut Context, rank: Rank, token: Token, route: &Route) -> Self {
        let link = |&Way { rail, place, name: ref theirs }| {
            let (name, process) = (&cx.rails[rail].name, cx.process);
            let header = Header::Ask { token, secret: route.secret, rank: cx.rank, process, name };
            Link {
                id: cx.outbox.open(&cx.rails, rail, theirs, header),
                rail,
                place,
                is_up: false,
                down_at: Stamp::ZERO,
                pinged_at: None,
                heard_at: Duration::ZERO,
                busy_since: Duration::ZERO,
                completed_at: Duration::ZERO,
                newest_read: 0,
                reads: 0,
                round_trip: None,
                pace: None,
            }
        };
        Self {
            rank,
            links: route.ways.iter().map(link).collect(),
            control: 0,
            switched_at: Duration::ZERO,
            suspect_at: Stamp::ZERO,
            newest_answered: Stamp::ZERO,
            progress_at: Duration::ZERO,
            trouble: None,
            is_trouble_ours: false,
            errors: 0,
            gone: None,
            queue: VecDeque::new(),
            fetches: Vec::new(),
            unfinished: 0,
            active: 0,
            attempts: 0,
            turns: VecDeque::new(),
            is_ready: false,
            refused: None,
            stuck_bytes: 0,
        }
    }

    pub fn control(&self) -> &Link {
        &self.links[self.control]
    }

    /// When a read from it last succeeded.
    pub fn read_at(&self) -> Duration {
        self.links.iter().map(|link| link.completed_at).max().unwrap_or_default()
    }

    pub fn link_on(&self, rail: usize) -> Option<usize> {
        self.links.iter().position(|link| link.rail == rail)
    }

    pub fn send(&self, cx: &mut Context, ask: &Ask) {
        if self.gone.is_none() {
            cx.outbox.send(self.control().id, ask);
        }
    }

    /// The error for its fetches, once nothing more can come from it.
    pub fn lost(&self, cx: &Context, why: &str) -> Error {
        let message = match cx.socket_address(self.control().id) {
            Some(address) => format!("{why} (it was at {address})"),
            None => why.into(),
        };
        Error::new(ErrorKind::PeerLost, message)
    }

    pub fn say_goodbye(&self, cx: &mut Context) {
        self.send(cx, &Ask::Bye { is_reading: self.attempts > 0 });
    }

    pub fn progressed(&mut self, cx: &Context) {
        (self.progress_at, self.trouble) = (cx.now.awake, None);
    }

    /// Notes an answer on `link`, and says whether that brought the link up.
    pub fn heard(&mut self, cx: &Context, link: usize, answer: &Answer<'_>) -> bool {
        let link = &mut self.links[link];
        link.heard_at = cx.now.awake;
        let Some(stamp) = answer.stamp() else { return false };
        self.newest_answered = self.newest_answered.max(stamp);
        if link.is_up {
            // The answer that brings a link up has waited for the connection, so is not a sample.
            let sample = cx.now.real - stamp;
            link.round_trip = match link.round_trip {
                // A reply may have waited for a version, so it can only lower the estimate.
                None => Some(sample).filter(|_| !matches!(answer, Answer::Reply(_))),
                Some(least) => Some(least.min(sample)),
            };
            return false;
        }
        link.is_up = stamp > link.down_at;
        link.pinged_at = link.pinged_at.filter(|_| !link.is_up);
        link.is_up
    }

    /// A connection failed, so whatever it carried is in doubt.
    pub fn broke(&mut self, cx: &Context, link: usize, cause: &str) {
        if self.links[link].is_up {
            let device = &cx.rails[self.links[link].rail].traits.device;
            let (rank, place) = (self.rank, cx.place(self.links[link].id));
            log_later!(Info, "the connection to rank {rank}{place} on {device} failed: {cause}");
        }
        self.leave_out(cx, link);
        (self.suspect_at, self.trouble) = (cx.now.real, Some(cause.into()));
        self.is_trouble_ours = false;
    }

    /// Uses `link` for nothing until it answers a ping.
    pub fn leave_out(&mut self, cx: &Context, link: usize) {
        self.links[link].set_down(cx);
        if link == self.control {
            let mut others = (1..self.links.len()).map(|step| (link + step) % self.links.len());
            let next = others.clone().find(|&other| self.links[other].is_up).or(others.next());
            (self.control, self.switched_at) = (next.unwrap_or(link), cx.now.awake);
        }
    }

    /// An ask has gone unanswered for `waited`. If its rail was silent all that time, or takes no
    /// packets, try another.
    pub fn unanswered(&mut self, cx: &Context, waited: Duration) {
        let Link { id, heard_at, .. } = *self.control();
        let worked_at = if cx.outbox.is_stuck(id) { Duration::ZERO } else { heard_at };
        let quiet = cx.since(worked_at.max(self.switched_at));
        if self.links.len() > 1 && quiet >= waited {
            self.leave_out(cx, self.control);
        }
    }

    /// Pings each link that is down, or whose round trip would set its window and is unknown.
    pub fn survey(&mut self, cx: &mut Context) {
        for link in &mut self.links {
            let window = &cx.rails[link.rail].traits.window;
            let needs_sample = link.round_trip.is_none() && window.start() != window.end();
            if (!link.is_up || needs_sample)
                && link.pinged_at.is_none_or(|at| cx.since(at) > cx.probe_interval())
                && !cx.outbox.is_stuck(link.id)
            {
                link.pinged_at = Some(cx.now.awake);
                cx.outbox.send(link.id, &Ask::Ping(cx.now.real));
            }
        }
    }
}
