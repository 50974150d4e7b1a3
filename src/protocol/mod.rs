//! The protocol, as state machines with no I/O, clock or thread: events in, actions out.
//!
//! They are given commands, messages, completions and the time. They leave packets in the
//! [`Outbox`], and all else that must happen in [`Context::actions`]. Fetches and their buffers are
//! only ids here, and a published batch is a counted handle.

pub(crate) mod action;
mod barrier;
mod ledger;
mod outbox;
mod owner;
mod requester;
mod shutdown;
mod tree;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use action::Action;
pub(crate) use barrier::Barriers;
pub(crate) use ledger::Ledger;
pub(crate) use outbox::{Outbox, Party, QueueId};
pub(crate) use owner::Owner;
pub(crate) use requester::{Accepted, Posting, RailPair, Received, Relayer, Requester, Route};
pub(crate) use shutdown::Shutdown;

use self::action::Path;
use crate::address::Secret;
use crate::config::{Config, Relay};
use crate::key::Rank;
use crate::nic::{Sharing, Traits};

/// The time, told two ways.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// Real time, which rises with every reading. A reader's lease runs out on this clock.
    pub real: Duration,
    /// Leaves out most of any pause of this process, so that no peer is blamed for our silence.
    pub awake: Duration,
}

/// The time between two runs of the timers, under a lease or a timeout of `term`.
pub(crate) fn moment(term: Duration) -> Duration {
    (term / 16).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

/// What the protocol knows of one NIC.
pub(crate) struct Rail {
    pub traits: Traits,
    pub name: Vec<u8>,
    /// The rails of the same provider, over which one fetch can stripe.
    pub group: Range<usize>,
    pub reads: usize,
    /// When a read last began or ended on it, in awake time.
    pub read_at: Duration,
    pub read_bytes: u64,
    /// Why the NIC itself is of no more use.
    pub failure: Option<String>,
}

impl Rail {
    /// How the bytes count that it moves, as opposed to those that it shares.
    pub fn copying_path(&self) -> Path {
        match self.traits.sharing {
            Sharing::None if self.traits.stops_reads => Path::Socket,
            Sharing::None => Path::Fabric,
            Sharing::Files | Sharing::All => Path::Copied,
        }
    }
}

/// Counts the pins on this rank's batches that may be being read. Each has a clone.
#[derive(Clone, Default)]
pub(crate) struct ReadablePins(Arc<()>);

impl ReadablePins {
    pub fn exist(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// What the owner and the requester share.
pub(crate) struct Context {
    pub now: Now,
    pub rank: Rank,
    /// Random, and new for each `open`.
    pub process: u32,
    pub secret: Secret,
    pub config: Config,
    pub relayer: Option<Relayer>,
    pub rails: Vec<Rail>,
    pub outbox: Outbox,
    pub ledger: Ledger,
    /// On rails whose reads need no polling, and on those whose reads do.
    pub readable_pins: ReadablePins,
    pub polled_pins: ReadablePins,
    /// For the engine to carry out, in order, after each call.
    pub actions: VecDeque<Action>,
    /// The shortest lease that an owner has given us, and whether the engine has yet to see it.
    pub shortest_lease: Option<Duration>,
    pub has_new_lease: bool,
    pub last_id: u64,
}

impl Context {
    /// A number that no fetch, attempt or read has had.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn relays(&self) -> bool {
        self.config.relay != Relay::Off && self.relayer.is_some()
    }

    fn learn_lease(&mut self, term: Duration) {
        if self.shortest_lease.is_none_or(|shortest| term < shortest) {
            (self.shortest_lease, self.has_new_lease) = (Some(term), true);
        }
    }

    /// The awake time since `then`.
    fn since(&self, then: Duration) -> Duration {
        self.now.awake.saturating_sub(then)
    }

    /// " at HOST:PORT" for a queue whose endpoint has those, to follow a rank's number in a message.
    fn at_address(&self, queue: QueueId) -> String {
        self.socket_address(queue).map_or(String::new(), |address| format!(" at {address}"))
    }

    fn socket_address(&self, queue: QueueId) -> Option<SocketAddr> {
        let to = self.outbox.recipient(queue);
        (self.rails[to.rail].traits.locate)(&to.name)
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
