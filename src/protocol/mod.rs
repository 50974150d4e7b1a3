//! The protocol, as state machines with no I/O, clock or thread.
//!
//! They are given messages, completions and the time. They leave packets in the [`Outbox`], and
//! slow work in [`Context::chores`].

mod barrier;
mod chore;
mod ledger;
mod outbox;
mod owner;
mod requester;
pub(crate) mod wire;

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use barrier::Barrier;
pub(crate) use chore::{Chore, Done};
pub(crate) use ledger::Ledger;
pub(crate) use outbox::{LinkId, Outbox, Party};
pub(crate) use owner::Owner;
pub(crate) use requester::{FetchId, Requester, Route, Way};

use crate::address::Secret;
use crate::config::Config;
use crate::fetch::Driver;
use crate::key::Rank;
use crate::memory::Pool;
use crate::nic::Traits;

/// The time, told two ways.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// Real time, which rises with every reading. A reader's lease runs out on this clock.
    pub real: Duration,
    /// Leaves out most of any pause of this process, so that no peer is blamed for our silence.
    pub awake: Duration,
}

/// What the protocol knows of one NIC.
pub(crate) struct Rail {
    pub traits: Traits,
    pub name: Vec<u8>,
    /// The rails of the same provider, over which one fetch can stripe.
    pub group: Range<usize>,
    pub reads: usize,
    pub read_bytes: u64,
    /// Why the NIC itself is of no more use.
    pub failure: Option<String>,
}

/// What the owner and the requester share.
pub(crate) struct Context {
    pub now: Now,
    pub rank: Rank,
    /// Random, and new for each `open`.
    pub process: u32,
    pub secret: Secret,
    pub config: Config,
    pub rails: Vec<Rail>,
    pub pool: Arc<Pool>,
    pub driver: Weak<dyn Driver>,
    pub outbox: Outbox,
    pub ledger: Ledger,
    pub chores: Vec<Chore>,
}

impl Context {
    /// The awake time since `then`.
    fn since(&self, then: Duration) -> Duration {
        self.now.awake.saturating_sub(then)
    }

    /// " at HOST:PORT" for a link whose endpoint has those, to follow a rank's number in a message.
    fn place(&self, link: LinkId) -> String {
        self.socket_address(link).map_or(String::new(), |address| format!(" at {address}"))
    }

    fn socket_address(&self, link: LinkId) -> Option<SocketAddr> {
        let to = self.outbox.destination(link);
        self.rails[to.rail].traits.has_ports.then(|| crate::address::socket_address(&to.name))?
    }

    /// How often a silent peer is asked for a sign of life.
    fn probe_interval(&self) -> Duration {
        (self.config.timeout / 8).min(Duration::from_secs(1))
    }
}

/// When to try again something that has been refused for a while: soon at first, then rarely.
#[derive(Clone, Copy, Debug)]
struct Backoff {
    since: Duration,
    retry_at: Duration,
}

impl Backoff {
    fn after(earlier: Option<Self>, now: Now) -> Self {
        let since = earlier.map_or(now.awake, |earlier| earlier.since);
        let pause = ((now.awake - since) / 8).min(Duration::from_millis(250));
        Self { since, retry_at: now.awake + pause }
    }
}
