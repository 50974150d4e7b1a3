//! How the ranks of a job find each other: an all-gather of opaque bytes.

mod directory;
mod family;
mod in_process;
pub(crate) mod interfaces;
mod launcher;
mod pmix;
mod process;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub use in_process::ThreadBootstrap;

use crate::codec::{Reader, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::key::Rank;
use crate::limits::MAX_PEERS;

/// Gives every rank's bytes to every rank. All ranks call it the same number of times.
pub(crate) trait Gather {
    fn gather(&mut self, mine: &[u8], timeout: Duration, options: &Options)
    -> Result<Vec<Vec<u8>>>;
}

/// What a program may add to any bootstrap.
#[derive(Default)]
pub(crate) struct Options {
    job: Option<String>,
    cancelled: Arc<AtomicBool>,
}

impl Options {
    fn check_cancelled(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(failure("`open` was interrupted")) } else { Ok(()) }
    }
}

struct Callback<F>(F);

impl<F, E> Gather for Callback<F>
where
    F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    E: std::fmt::Display,
{
    fn gather(&mut self, mine: &[u8], _: Duration, _: &Options) -> Result<Vec<Vec<u8>>> {
        self.0(mine).map_err(|error| failure(format!("all-gather failed: {error}")))
    }
}

/// This rank's place in its job, and the way to reach the others. [`open`](crate::open) takes it.
pub struct Bootstrap<'a> {
    rank: Rank,
    ranks: Option<u32>,
    gather: Option<Box<dyn Gather + 'a>>,
    options: Options,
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
        Self {
            rank,
            ranks: Some(ranks),
            gather: Some(Box::new(gather)),
            options: Options::default(),
        }
    }

    /// Exchanges nothing: swap [`address`](crate::Transport::address)es by hand, and
    /// [`connect`](crate::Transport::connect). The rank is in no job, so its `shutdown` waits only
    /// for those who are reading from it.
    pub fn manual(rank: impl Into<Rank>) -> Self {
        Self { rank: rank.into(), ranks: None, gather: None, options: Options::default() }
    }

    /// Like [`manual`](Self::manual), for a member of a job of `ranks`, such as one that has
    /// restarted. Its `shutdown` waits for the members that it has addresses of.
    pub fn manual_in_job(rank: impl Into<Rank>, ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..Self::manual(rank) }
    }

    /// Names the job, so that in a [`directory`](Self::directory) it meets the ranks that give the
    /// same name, wherever they run. Jobs that may overlap need different names. This overrides
    /// `BATCH_TRANSPORT_JOB`. Other bootstraps cannot confuse jobs, and make no use of a name.
    ///
    /// ```
    /// # let path = tempfile::tempdir().unwrap();
    /// # let (path, rank, ranks) = (path.path(), 0, 1);
    /// use batch_transport::{Bootstrap, Config, open};
    ///
    /// let transport = open(Config::default(), Bootstrap::directory(path, rank, ranks).job("run-7"))?;
    /// # Ok::<(), batch_transport::Error>(())
    /// ```
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.options.job = Some(name.into());
        self
    }

    /// Has `open` fail once another thread or a signal handler sets `flag`.
    ///
    /// A rank that waits in a directory leaves at once, and the others go on waiting for its
    /// return. Any other finishes the exchange that it is in, and fails every rank in the next.
    #[must_use]
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.cancelled = flag;
        self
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
        let mine = mine.and_then(|bytes| self.options.check_cancelled().map(|()| bytes));
        let mut entry = Vec::new();
        match &mine {
            Ok(bytes) => entry.u8(OK).put(bytes),
            Err(error) => put_error(entry.u8(FAILED), error),
        };
        let all = gather.gather(&entry, timeout, &self.options);
        let (mine, all) = (mine?, all?);
        if let Some(error) = first_cause(&all) {
            return Err(error);
        }
        let all = all.iter().map(|entry| entry.strip_prefix(&[OK]).map(Vec::from));
        let all = all.collect::<Option<Vec<_>>>().ok_or_else(bad_gather)?;
        if Some(all.len() as u32) != self.ranks || all[self.rank.0 as usize] != mine {
            return Err(bad_gather());
        }
        Ok(Some(all))
    }

    fn check(&self) -> Result<()> {
        if self.options.job.as_ref().is_some_and(|name| name.trim().is_empty()) {
            return Err(Error::invalid("the job's name is empty; give a name, or leave `job` out"));
        }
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

/// Writes an error for another rank to [read](read_error), up to the end of the bytes.
fn put_error<'a>(out: &'a mut Vec<u8>, error: &Error) -> &'a mut Vec<u8> {
    out.u32(error.peer().map_or(u32::MAX, |rank| rank.0)).put(error.message().as_bytes())
}

fn read_error(mut reader: Reader<'_>) -> Option<Error> {
    let peer = reader.u32()?;
    let error = failure(String::from_utf8_lossy(reader.0));
    Some(if peer == u32::MAX { error } else { error.with_peer(Rank(peer)) })
}

/// Why an exchange failed, if it did. A rank's own fault comes before a complaint about another
/// rank, and a complaint names the rank that it is about.
fn first_cause(entries: &[Vec<u8>]) -> Option<Error> {
    let errors = entries.iter().zip(0..).filter_map(|(entry, rank)| {
        Some((Rank(rank), read_error(Reader(entry.strip_prefix(&[FAILED])?))?))
    });
    let (rank, error) = errors.min_by_key(|(_, error)| error.peer().is_some())?;
    let cause = error.message();
    Some(match error.peer() {
        None => failure(format!("it could not open: {cause}")).with_peer(rank),
        Some(peer) => failure(cause).with_peer(peer),
    })
}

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

#[cfg(test)]
mod tests {
    use super::*;

    /// The error that rank 0 gets when ranks 1 and 2 pass these to an exchange.
    fn heard_by_rank_0(others: [Result<&[u8]>; 2]) -> String {
        let exchange = |rank: ThreadBootstrap, mine| {
            Bootstrap::from(rank).exchange(mine, Duration::from_secs(60)).unwrap_err()
        };
        let mut ranks = Bootstrap::in_process(3);
        let first = ranks.remove(0);
        std::thread::scope(|scope| {
            for (rank, mine) in ranks.into_iter().zip(others) {
                scope.spawn(move || exchange(rank, mine));
            }
            exchange(first, Ok(b"")).to_string()
        })
    }

    #[test]
    fn an_error_that_is_passed_on_blames_the_rank_at_fault_and_not_its_messenger() {
        let complaint = || Err(failure("it is odd").with_peer(Rank(2)));
        assert_eq!(heard_by_rank_0([complaint(), Ok(b"")]), "rank 2: it is odd");
        let own_fault = Err(failure("no NIC"));
        assert_eq!(heard_by_rank_0([complaint(), own_fault]), "rank 2: it could not open: no NIC");
    }
}
