//! How the ranks of a case keep in step, apart from the transport that it checks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::RANKS;
use crate::testing::open_ranks;
use crate::{Batch, Config, Error, ErrorKind, Request, Result, Transport};

const GOING: u8 = 0;
const FAILED: u8 = 1;

/// An all-gather over a transport of its own, which also spreads a rank's failure.
pub(super) struct Control {
    pub transport: Arc<dyn Transport>,
    round: AtomicU64,
    abandoned: AtomicBool,
}

impl Control {
    pub fn new(transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self { transport, round: AtomicU64::new(1), abandoned: AtomicBool::new(false) })
    }

    pub fn in_process() -> Result<Vec<Arc<Self>>> {
        let config = Config { backend: "local".into(), ..Config::default() };
        Ok(open_ranks::<{ RANKS as usize }>(&config)?.map(Self::new).into())
    }

    pub fn ranks(&self) -> u32 {
        self.transport.info().ranks.expect("opened in a job")
    }

    /// Refuses further rounds, since a hung rank has left the others' count behind.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    /// Every rank's bytes, or on every rank the failures of those that passed `Err`.
    pub fn gather(&self, mine: Result<&[u8], &str>) -> Result<Vec<Vec<u8>>> {
        if self.abandoned.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Failed, "not run, because an earlier case hung"));
        }
        let (status, body) = mine.map_or_else(|why| (FAILED, why.as_bytes()), |body| (GOING, body));
        let round = self.round.fetch_add(1, Ordering::Relaxed);
        self.transport.publish(round, [&[status], body].concat())?;
        let requests = (0..self.ranks()).map(|rank| Request::new(rank, round).min_version(0));
        let fetches = self.transport.fetch_many(requests.collect());
        let entries = fetches.into_iter().map(|fetch| fetch.wait()).collect::<Result<Vec<_>>>()?;
        // Every rank has entered this round, so none still reads the last.
        self.transport.remove(round - 1);
        // One rank's failure often fails its readers too, so the first is not always the cause.
        let failed = entries.iter().enumerate().filter(|(_, entry)| entry[0] == FAILED);
        let report = |(rank, entry): (usize, &Batch)| {
            format!("rank {rank}: {}", String::from_utf8_lossy(&entry[1..]))
        };
        let reports: Vec<_> = failed.map(report).collect();
        if !reports.is_empty() {
            return Err(Error::new(ErrorKind::Failed, reports.join("\n")));
        }
        Ok(entries.iter().map(|entry| entry[1..].to_vec()).collect())
    }
}
