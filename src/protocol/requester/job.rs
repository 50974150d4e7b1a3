//! One fetch, across all its attempts.

use std::time::Duration;

use crate::fetch::Resolver;
use crate::protocol::wire::{Ask, Earlier, RequestId, Stamp, Token, Trigger, Wait};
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
    pub earlier: Option<Earlier>,
    /// When `earlier` was first set. Every later trigger has carried it.
    pub earlier_since: Stamp,
}

impl Job {
    /// `None` once a hold has been delivered.
    pub fn trigger(&self, id: RequestId, stamp: Stamp) -> Option<Ask> {
        let Options { range, min_version, generation, checksum, hold, .. } = self.options;
        let key = self.resolver.as_ref()?.key().clone();
        let (copy, earlier) = (self.must_copy, self.earlier);
        let trigger = Trigger {
            id,
            stamp,
            key,
            range,
            min_version,
            generation,
            checksum,
            hold,
            copy,
            earlier,
        };
        Some(Ask::Trigger(trigger))
    }

    /// The owner, which has counted `removals`, has told the trigger of `stamp` to wait.
    pub fn waited(&mut self, removals: u64, wait: Wait, stamp: Stamp, now: Stamp) {
        match self.earlier {
            Some(Earlier::Offered { .. }) => {}
            // The owner has found a generation, which may already have been removed.
            _ if matches!(wait, Wait::Hashing | Wait::Queued) => {
                self.earlier = Some(Earlier::Offered { generation: 0 });
            }
            None => (self.earlier, self.earlier_since) = (Some(Earlier::Waited { removals }), now),
            // Only a trigger that carried the last count has had the time since then checked.
            Some(Earlier::Waited { .. }) if stamp > self.earlier_since => {
                self.earlier = Some(Earlier::Waited { removals });
            }
            Some(Earlier::Waited { .. }) => {}
        }
    }
}
