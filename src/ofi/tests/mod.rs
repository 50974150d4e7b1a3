//! NICs in one process, on the real provider that `BT_TEST_PROVIDER` names.

mod opening;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::Surroundings;
use super::choose::open;
use super::fabric::Fabric;
use super::providers::Provider;
use crate::config::Config;
use crate::error::Result;
use crate::memory::{Batch, Exposed, Landing, Pool, Registrars, Remote};
use crate::nic::{Event, Handle, Nic, Packet, ReadId, Refusal, Sleep};

const MIB: usize = 1 << 20;

fn config() -> Config {
    let provider = std::env::var("BT_TEST_PROVIDER").unwrap_or_else(|_| "tcp".into());
    Config { provider, ..Config::default() }
}

fn provider() -> Provider {
    let version = super::real::version(super::real::library().unwrap());
    Provider::find(&config().provider, version).unwrap()
}

fn open_locally(config: &Config) -> Result<Fabric> {
    open(config, &Surroundings::alone())
}

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Repeats `step` until it says that it is done.
fn until(mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !step() {
        assert!(Instant::now() < deadline, "no progress");
        std::thread::yield_now();
    }
}

/// A NIC, and what it has reported.
struct Side {
    nic: Box<dyn Nic>,
    pool: Arc<Pool>,
    packets: Vec<Vec<u8>>,
    reads: Vec<(u64, Result<(), String>)>,
}

impl Side {
    fn open(config: &Config) -> Self {
        let nic = open_locally(config).unwrap().nics.remove(0);
        let pool = Pool::new(Registrars::new([nic.registrar()], Default::default()));
        Self { nic, pool, packets: Vec::new(), reads: Vec::new() }
    }

    fn poll(&mut self) -> bool {
        let mut sink = |event: Event<'_>| match event {
            Event::Reading(_) | Event::Receiving(_) => unreachable!("libfabric tells only of ends"),
            Event::Packet(packet) => self.packets.push(packet.bytes.into()),
            Event::Read { id, result } => self.reads.push((id.0, result)),
            Event::Broken { .. } => {}
        };
        self.nic.poll(&mut sink).unwrap()
    }

    fn send(&mut self, peer: Handle, bytes: &[u8]) -> Result<(), Refusal> {
        self.nic.send(peer, &mut Packet { bytes: bytes.into(), ..Packet::default() })
    }

    fn landing(&self, len: usize) -> Landing {
        Landing::allocate(&Pool::new(self.pool.registrars().clone()), len).unwrap()
    }

    /// Whether the NIC would sleep for all of `time`.
    fn sleeps(&mut self, time: Duration) -> bool {
        let mut descriptors = Vec::new();
        if self.nic.arm(&mut descriptors) != Sleep::UntilReadable {
            return false;
        }
        // SAFETY: the NIC keeps its descriptor open.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptors[0]) };
        let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::try_from(time).unwrap())) == Ok(0)
    }
}

/// A requester that is connected to an owner.
struct Pair {
    requester: Side,
    owner: Side,
    peer: Handle,
}

impl Pair {
    fn new() -> Self {
        Self::on(&config())
    }

    fn on(owner: &Config) -> Self {
        let requester = Config { port: 0, ..owner.clone() };
        let (mut requester, owner) = (Side::open(&requester), Side::open(owner));
        let peer = requester.nic.insert(owner.nic.name()).unwrap();
        let mut pair = Self { requester, owner, peer };
        pair.deliver(b"hello");
        pair
    }

    fn run_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            self.requester.poll();
            self.owner.poll();
            done(self)
        });
    }

    fn deliver(&mut self, bytes: &[u8]) {
        self.run_until(|pair| pair.requester.send(pair.peer, bytes).is_ok());
        self.run_until(|pair| !pair.owner.packets.is_empty() && !pair.requester.nic.is_sending());
        assert_eq!(std::mem::take(&mut self.owner.packets), [bytes]);
    }

    fn expose(&self, len: usize) -> (Exposed, Remote) {
        let exposed = Exposed::new(Batch::from_owner(pattern(len)), &self.owner.pool).unwrap();
        let remote = exposed.remote(0).unwrap();
        (exposed, remote)
    }

    /// Posts a read of `range`, whose id is its start.
    fn post(&mut self, landing: &Landing, source: Remote, range: std::ops::Range<usize>) {
        let start = range.start as u64;
        let source = Remote { address: source.address + start, ..source };
        self.run_until(|pair| {
            pair.requester
                .nic
                .read(pair.peer, source, landing.chunk(range.clone(), 0), ReadId(start))
                .is_ok()
        });
    }
}
