//! One attempt at a fetch: one request id, at most one pin, and one buffer.

use std::ops::Range;
use std::time::Duration;

use super::FetchId;
use super::peer::Peer;
use crate::memory::{Deferred, Landing, Meta, Remote, Target};
use crate::protocol::Now;
use crate::protocol::chore::Order;
use crate::protocol::wire::{PinId, Stamp, Token, Wait};

const MAX_STRIKES: u32 = 16;

/// The requester's view of a pin.
pub(super) struct Lease {
    pub pin: PinId,
    pub term: Duration,
    /// When we sent the latest trigger or renewal that the owner has acknowledged.
    pub confirmed: Stamp,
}

impl Lease {
    /// Whether the pin is sure to have held at `time`. The owner heard from us after `confirmed`
    /// and keeps the pin a full term from then; the last quarter allows for its clock running fast.
    pub fn covers(&self, time: Duration, suspect_at: Stamp) -> bool {
        self.confirmed > suspect_at && time < self.confirmed + (self.term - self.term / 4)
    }
}

/// The reads of one range of one generation.
#[derive(Default)]
pub(super) struct Transfer {
    pub meta: Meta,
    pub checksum: Option<u64>,
    /// The range's first byte, on each of the owner's rails.
    pub remotes: Vec<Remote>,
    pub chunk: usize,
    pub len: usize,
    /// `None` while it is being prepared.
    pub landing: Option<Landing>,
    pub preparing: Option<Order<Option<Deferred<Target>>>>,
    /// Everything before this has been posted at least once.
    pub posted: usize,
    /// Chunks whose reads failed, to be read again.
    pub failed: Vec<Range<usize>>,
    pub in_flight: u32,
    /// When, in real time, the last read was seen to end.
    pub landed_at: Duration,
    /// Failed reads since the last good one.
    pub errors: u32,
    /// When the last of them failed, and how many failed although others had worked in between.
    pub failed_at: Duration,
    pub strikes: u32,
    /// Why its fetch must start over, as soon as the caller's buffer is free again.
    pub void: Option<&'static str>,
    pub has_turn: bool,
    pub turn_used: u32,
}

impl Transfer {
    pub fn next_chunk(&self) -> Option<Range<usize>> {
        let fresh = self.posted..self.len.min(self.posted + self.chunk);
        let next = self.failed.last().cloned().or((!fresh.is_empty()).then_some(fresh));
        next.filter(|_| self.void.is_none())
    }

    /// Whether its failures can be put down to the connection, not to the batch.
    pub fn is_blameless(&self) -> bool {
        self.strikes < MAX_STRIKES
    }

    /// The latest progress of other fetches that excuses this one for waiting behind them.
    pub fn excused_at(&self, peer: &Peer) -> Duration {
        match self.errors {
            0 => peer.progress_at,
            _ if self.is_blameless() => peer.read_at(),
            _ => Duration::ZERO,
        }
    }

    /// Whether a chore or a read has its buffer.
    pub fn is_busy(&self) -> bool {
        self.landing.is_none() || self.in_flight > 0
    }

    /// [`next_chunk`](Self::next_chunk) is now in flight.
    pub fn chunk_posted(&mut self) {
        if self.failed.pop().is_none() {
            self.posted = self.len.min(self.posted + self.chunk);
        }
        self.in_flight += 1;
    }
}

pub(super) enum Stage {
    Triggered,
    /// The owner has the trigger, and will reply when it can. `term` is its lease.
    Waiting {
        term: Duration,
        wait: Wait,
        /// The fetch's.
        deadline: Option<Duration>,
    },
    Holding(Lease),
    /// Boxed, so that a fetch that reads nothing has less to move.
    Reading(Lease, Box<Transfer>),
}

pub(super) struct Attempt {
    pub token: Token,
    /// `None` once abandoned: the attempt then only waits for its reads to end.
    pub fetch: Option<FetchId>,
    pub stage: Stage,
    /// It takes one of the peer's places for active attempts.
    pub is_active: bool,
    /// Abandoned, and its reads are overdue. It no longer renews, or takes up the window.
    pub is_stuck: bool,
    pub progress_at: Duration,
    /// When its trigger or renewal was last sent.
    pub asked_at: Now,
    /// How many of those in a row have had no answer.
    pub unanswered: u32,
}

impl Attempt {
    pub fn lease(&self) -> Option<&Lease> {
        match &self.stage {
            Stage::Holding(lease) | Stage::Reading(lease, _) => Some(lease),
            Stage::Triggered | Stage::Waiting { .. } => None,
        }
    }

    pub fn pin(&self) -> Option<PinId> {
        self.lease().map(|lease| lease.pin)
    }

    pub fn transfer(&self) -> Option<&Transfer> {
        match &self.stage {
            Stage::Reading(_, transfer) => Some(transfer),
            _ => None,
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.transfer().map_or(0, |transfer| transfer.in_flight)
    }

    pub fn buffer_len(&self) -> u64 {
        self.transfer().map_or(0, |transfer| transfer.len as u64)
    }

    /// The owner's lease, once it has said.
    pub fn term(&self) -> Option<Duration> {
        match self.stage {
            Stage::Waiting { term, .. } => Some(term),
            _ => self.lease().map(|lease| lease.term),
        }
    }
}
