//! What to measure at one size, and for how long.

use std::time::{Duration, Instant};

use batch_transport::{Batch, Fetch};

use super::content::read_every_byte;
use super::team::Team;
use crate::terminal::Result;

// benches/peers/common.c has the same four, so that the peers are sampled alike.
const BYTES_PER_SIZE: u64 = 1 << 30;
const MIN_ITERS: u64 = 3;
const MAX_ITERS: u64 = 5000;
const WARM_UP: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Pattern {
    /// Rank 1 fetches from rank 0
    Pair,
    /// Every other rank fetches a batch of its own from rank 0
    Incast,
    /// Every other rank fetches the same batch from rank 0
    Broadcast,
    /// Every rank fetches from every other, at once
    AllToAll,
    /// Every rank computes on each other rank's batch in turn, fetching one ahead
    Exchange,
}

impl Pattern {
    /// Whether rank 0 is the only owner, and fetches nothing itself.
    pub fn has_one_owner(self) -> bool {
        matches!(self, Self::Pair | Self::Incast | Self::Broadcast)
    }

    /// The key that `rank` fetches.
    pub fn key(self, rank: u32) -> u64 {
        if self == Self::Incast { rank.into() } else { super::generations::KEY }
    }

    /// The ranks that `rank` fetches from. No two ranks start with the same one unless they must.
    pub fn owners(self, rank: u32, ranks: u32) -> Vec<u32> {
        match self.has_one_owner() {
            true => Vec::from_iter((rank != 0).then_some(0)),
            false => (1..ranks).map(|step| (rank + step) % ranks).collect(),
        }
    }
}

pub struct Plan {
    pub pattern: Pattern,
    pub ranks: u32,
    pub size: usize,
    pub window: usize,
    /// `None` leaves the number of samples to [`iters`](Self::iters).
    pub iters: Option<u32>,
    /// Whether a sample also reads every byte.
    pub read: bool,
    /// The computation in each step of an exchange.
    pub work: Option<u64>,
}

impl Plan {
    /// What one sample moves, over all ranks.
    pub fn bytes(&self) -> u64 {
        let readers = u64::from(self.ranks - 1);
        let owners = if self.pattern.has_one_owner() { 1 } else { u64::from(self.ranks) };
        (readers * owners).saturating_mul(self.window as u64).saturating_mul(self.size as u64)
    }

    pub fn iters(&self) -> usize {
        let enough = (BYTES_PER_SIZE / self.bytes().max(1)).clamp(MIN_ITERS, MAX_ITERS);
        self.iters.map_or(enough, u64::from) as usize
    }

    pub fn warm_up(&self) -> WarmUp {
        WarmUp { left: self.iters() / 10 + 1, until: Instant::now() + WARM_UP }
    }
}

/// Has a least time as well as a least count, since a processor that has idled starts slowly.
pub struct WarmUp {
    left: usize,
    until: Instant,
}

impl WarmUp {
    /// Ask once before each sample.
    pub fn is_over(&mut self) -> bool {
        let over = self.left == 0 && Instant::now() >= self.until;
        self.left = self.left.saturating_sub(1);
        over
    }
}

/// The fetches of one sample. It is reused, so that a sample allocates only what the library does.
#[derive(Default)]
pub struct Fetches {
    in_flight: Vec<Fetch>,
    /// A window of batches from each owner in turn.
    pub batches: Vec<Batch>,
}

impl Fetches {
    /// The timed part of a sample.
    pub fn run(&mut self, team: &Team, plan: &Plan, owners: &[u32], key: u64) -> Result {
        for &owner in owners {
            self.in_flight.extend((0..plan.window).map(|_| team.transport.request(owner, key)));
        }
        for fetch in self.in_flight.drain(..) {
            let batch = fetch.wait()?;
            if plan.read {
                read_every_byte(&batch);
            }
            self.batches.push(batch);
        }
        Ok(())
    }
}
