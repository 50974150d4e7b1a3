//! One attempt at a fetch: one request id, at most one pin, and one buffer.

use std::time::Duration;

use super::transfer::Transfer;
use crate::fetch::FetchId;
use crate::protocol::Now;
use crate::protocol::wire::{PinId, Stamp, Wait};

/// The requester's view of a pin.
pub(super) struct Lease {
    pub pin: PinId,
    pub term: Duration,
    /// When we sent the latest trigger or renewal that the owner has acknowledged.
    confirmed: Stamp,
    safe_until: Duration,
}

impl Lease {
    pub fn new(pin: PinId, term: Duration, stamp: Stamp) -> Self {
        let mut lease = Self { pin, term, confirmed: stamp, safe_until: stamp };
        lease.confirm(stamp);
        lease
    }

    /// The owner heard from us after `stamp`, and keeps the pin a full term from then. The last
    /// quarter allows for its clock running fast.
    pub fn confirm(&mut self, stamp: Stamp) {
        self.confirmed = self.confirmed.max(stamp);
        self.safe_until = self.confirmed + (self.term - self.term / 4);
    }

    /// Whether the pin is sure to have held at `time`.
    #[inline]
    pub fn covers(&self, time: Duration, suspect_at: Stamp) -> bool {
        self.confirmed > suspect_at && time < self.safe_until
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
    pub fetch: FetchId,
    pub stage: Stage,
    /// It takes one of the session's places for active attempts.
    pub is_active: bool,
    /// Its fetch has ended or started over, so it only waits for its reads to end.
    pub is_abandoned: bool,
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

    pub fn has_reads(&self) -> bool {
        self.transfer().is_some_and(|transfer| !transfer.reads.is_empty())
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
