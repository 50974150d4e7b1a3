//! The ranks of a benchmark, kept in step through the transport that they measure.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};

use batch_transport::{Batch, Bootstrap, Config, Fetch, Request, Transport};

use super::content::Content;
use crate::terminal::Result;

pub struct Team {
    pub transport: Arc<dyn Transport>,
    pub rank: u32,
    pub ranks: u32,
    /// The all-gathers so far, which is the version that their batches have.
    round: u64,
}

impl Team {
    pub fn open(config: Config, bootstrap: Bootstrap<'_>) -> Result<Self> {
        let (rank, ranks) = (bootstrap.rank().0, bootstrap.ranks().unwrap_or(1));
        Ok(Self { transport: batch_transport::open(config, bootstrap)?, rank, ranks, round: 0 })
    }

    /// The last rank prints the results, since it fetches in every pattern.
    pub fn reports(&self) -> bool {
        self.rank + 1 == self.ranks
    }

    /// A batch of this rank's, ready to publish.
    pub fn filled(&self, len: usize, content: Content) -> Result<Batch> {
        let mut batch = self.transport.allocate(len)?;
        content.fill(&mut batch);
        Ok(batch.freeze())
    }

    /// Gives every rank's numbers to every rank, in rank order.
    pub fn all_gather<const N: usize>(&mut self, mine: [u64; N]) -> Result<Vec<[u64; N]>> {
        // A version is replaced only in the next round, which needs every reader to be through.
        self.round += 1;
        let from =
            |owner, key| self.transport.fetch(Request::new(owner, key).min_version(self.round));
        let mut bytes = mine.map(u64::to_le_bytes).concat();
        if self.rank == 0 {
            for part in (1..self.ranks).map(|rank| from(rank, "part")).collect::<Vec<_>>() {
                bytes.extend_from_slice(&sleep_on(part)?);
            }
            self.transport.publish_version("gathered", self.round, bytes.clone())?;
        } else {
            self.transport.publish_version("part", self.round, bytes)?;
            bytes = sleep_on(from(0, "gathered"))?.to_vec();
        }
        let numbers = bytes.as_chunks().0;
        if numbers.len() != N * self.ranks as usize {
            return Err("the ranks were started with different options".into());
        }
        let of = |rank| std::array::from_fn(|at| u64::from_le_bytes(numbers[rank * N + at]));
        Ok((0..self.ranks as usize).map(of).collect())
    }

    /// The largest of the ranks' numbers.
    pub fn max(&mut self, mine: u64) -> Result<u64> {
        Ok(self.all_gather([mine])?.into_iter().fold(mine, |max, [theirs]| max.max(theirs)))
    }

    pub fn barrier(&mut self) -> Result {
        self.all_gather([]).map(drop)
    }
}

/// Waits outside the library. A caller in `wait` may do the polling thread's work, and an owner
/// has to be measured as it is in a program: served by that thread alone.
fn sleep_on(fetch: Fetch) -> Result<Batch> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    while fetch.poll_ready(&mut Context::from_waker(&waker)).is_pending() {
        thread::park();
    }
    Ok(fetch.wait()?)
}
