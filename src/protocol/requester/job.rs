//! One fetch, across all its attempts.

use std::time::Duration;

use crate::fetch::Resolver;
use crate::protocol::wire::{Ask, RequestId, Stamp, Token, Trigger};
use crate::request::Options;

pub(super) struct Job {
    pub token: Token,
    /// `None` once a hold has been delivered.
    pub resolver: Option<Resolver>,
    pub options: Options,
    /// `None` while queued.
    pub attempt: Option<RequestId>,
    pub queued_at: Duration,
    pub deadline: Option<Duration>,
    pub restarts: u32,
    pub must_copy: bool,
}

impl Job {
    /// `None` once a hold has been delivered.
    pub fn trigger(&self, id: RequestId, stamp: Stamp) -> Option<Ask> {
        let Options { range, min_version, generation, checksum, hold, .. } = self.options;
        let (key, copy) = (self.resolver.as_ref()?.key().clone(), self.must_copy);
        let trigger =
            Trigger { id, stamp, key, range, min_version, generation, checksum, hold, copy };
        Some(Ask::Trigger(trigger))
    }
}
