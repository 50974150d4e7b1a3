//! How the ranks of a job find each other: an all-gather of opaque bytes.

mod directory;
mod in_process;
pub(crate) mod interfaces;
mod launcher;
mod pmix;

use std::time::Duration;

pub use in_process::ThreadBootstrap;

use crate::error::{Error, ErrorKind, Result};
use crate::key::Rank;
use crate::limits::MAX_PEERS;

/// Gives every rank's bytes to every rank. All ranks call it the same number of times.
pub(crate) trait Gather {
    fn gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>>;
}

struct Callback<F>(F);

impl<F, E> Gather for Callback<F>
where
    F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    E: std::fmt::Display,
{
    fn gather(&mut self, mine: &[u8], _: Duration) -> Result<Vec<Vec<u8>>> {
        self.0(mine).map_err(|error| failure(format!("all-gather failed: {error}")))
    }
}

/// This rank's place in its job, and the way to reach the others. [`open`](crate::open) takes it.
pub struct Bootstrap<'a> {
    rank: Rank,
    ranks: Option<u32>,
    gather: Option<Box<dyn Gather + 'a>>,
}

impl<'a> Bootstrap<'a> {
    /// Exchanges addresses through the program's own all-gather, such as MPI's. `all_gather`
    /// takes this rank's bytes, whose length differs between ranks, and returns every rank's in
    /// order. It is called more than once, only during `open`, and sets its own time limit.
    pub fn all_gather<E: std::fmt::Display>(
        rank: impl Into<Rank>,
        ranks: u32,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E> + 'a,
    ) -> Self {
        Self::with(rank.into(), ranks, Callback(all_gather))
    }

    pub(crate) fn with(rank: Rank, ranks: u32, gather: impl Gather + 'a) -> Self {
        Self { rank, ranks: Some(ranks), gather: Some(Box::new(gather)) }
    }

    /// Exchanges nothing: swap [`address`](crate::Transport::address)es by hand, and
    /// [`connect`](crate::Transport::connect). The rank is in no job, so its `shutdown` waits only
    /// for those who are reading from it.
    pub fn manual(rank: impl Into<Rank>) -> Self {
        Self { rank: rank.into(), ranks: None, gather: None }
    }

    /// Like [`manual`](Self::manual), for a member of a job of `ranks`, such as one that has
    /// restarted. Its `shutdown` waits for the members that it has addresses of.
    pub fn manual_in_job(rank: impl Into<Rank>, ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..Self::manual(rank) }
    }

    /// This rank's number.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks in the job, or `None` outside one.
    pub fn ranks(&self) -> Option<u32> {
        self.ranks
    }

    /// For backends: gives `mine` to every rank, and returns theirs in order; or `None` if
    /// addresses are swapped by hand. If any rank passes an error, every rank gets one, so that
    /// none waits for a rank that could not open.
    pub fn exchange(
        &mut self,
        mine: Result<&[u8]>,
        timeout: Duration,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        self.check()?;
        let Some(gather) = &mut self.gather else { return mine.map(|_| None) };
        let (status, body) = match &mine {
            Ok(bytes) => (OK, *bytes),
            Err(error) => (FAILED, error.message().as_bytes()),
        };
        let all = gather.gather(&[&[status], body].concat(), timeout);
        let mine = mine?;
        let all = all?.into_iter().zip(0..).map(|(entry, rank)| match entry.split_first() {
            Some((&OK, bytes)) => Ok(bytes.to_vec()),
            Some((&FAILED, cause)) => {
                let cause = format!("it could not open: {}", String::from_utf8_lossy(cause));
                Err(failure(cause).with_peer(Rank(rank)))
            }
            _ => Err(bad_gather()),
        });
        let all = all.collect::<Result<Vec<_>>>()?;
        if Some(all.len() as u32) != self.ranks || all[self.rank.0 as usize] != mine {
            return Err(bad_gather());
        }
        Ok(Some(all))
    }

    fn check(&self) -> Result<()> {
        match self.ranks {
            Some(ranks) if ranks > MAX_PEERS => Err(Error::new(
                ErrorKind::Limit,
                format!("the job has {ranks} ranks, and the limit is {MAX_PEERS}"),
            )),
            Some(ranks) if self.rank.0 >= ranks => {
                Err(Error::invalid(format!("rank {} is not in a job of {ranks} ranks", self.rank)))
            }
            _ => Ok(()),
        }
    }
}

const OK: u8 = 1;
const FAILED: u8 = 2;

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Bootstrap, message)
}

fn bad_gather() -> Error {
    failure("the all-gather did not return each rank's bytes, unchanged and in rank order")
}

/// The error for ranks that did not come in time. `missing` is not empty.
fn absent(missing: &[u32], timeout: Duration) -> Error {
    const NAMED: usize = 16;
    let others: Vec<_> = missing[1..].iter().take(NAMED).map(u32::to_string).collect();
    let others = match missing.len() - 1 {
        0 => String::new(),
        1 => format!(", nor did rank {}", others[0]),
        2..=NAMED => format!(", nor did ranks {}", others.join(", ")),
        count => format!(", nor did ranks {} and {} more", others.join(", "), count - NAMED),
    };
    let message = format!(
        "it did not join within {timeout:?}{others}; check that every rank started, or raise the \
         `bootstrap_timeout` setting"
    );
    failure(message).with_peer(Rank(missing[0]))
}
