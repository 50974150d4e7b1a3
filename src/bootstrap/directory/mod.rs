//! An all-gather through a shared directory.
//!
//! Rank 0 posts a *call* with a random tag. Each rank posts an *answer*, named by that tag, its
//! rank and a nonce of its own. Rank 0 reads them and posts one *verdict* with every rank's bytes;
//! a rank that runs out of time posts one with the error instead. A rank believes only a verdict
//! that lists its nonce, and then removes its answer. So nothing that an earlier run left is ever
//! believed, and a round takes about two file reads per rank. Later rounds count on from the tag.
//!
//! Jobs stay apart because a rank answers only its own [`Job`]'s call. Where an id defines the
//! job, the call is a file of a fixed name. Otherwise rank 0's own answer serves as the call, and
//! the others look for one from a related process.

mod files;
mod job;
mod job_files;
mod round;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use self::files::Claim;
use self::job::Job;
use self::job_files::JobFiles;
use self::round::Round;
use super::launcher::Place;
use super::{Bootstrap, Gather, Options, failure};
use crate::error::Result;
use crate::key::Rank;

impl Bootstrap<'static> {
    /// Meets the other ranks in a directory that all of them can write, such as one on NFS. It is
    /// created if need be, and left without our files. Files from an earlier run do no harm.
    ///
    /// Other jobs may use the directory too. So a rank joins only these:
    ///
    /// - With a name from [`job`](Self::job) or `BATCH_TRANSPORT_JOB`: those with the same name.
    /// - If `rank` and `ranks` are the ones that a launcher gave: that launcher's ranks.
    /// - Without a name: its own process, and its parent, children and siblings on this host.
    pub fn directory(path: impl Into<PathBuf>, rank: impl Into<Rank>, ranks: u32) -> Self {
        bootstrap(path.into(), rank.into().0, ranks, None)
    }

    pub(super) fn launched_directory(path: PathBuf, place: Place) -> Self {
        bootstrap(path, place.rank, place.ranks, Some(place))
    }
}

struct Directory {
    path: PathBuf,
    rank: u32,
    ranks: u32,
    launched: Option<Place>,
    /// Found in the first round, since the process may fork or name the job until then.
    job: Option<Job>,
    /// The tag of the last round that succeeded.
    tag: Option<u64>,
}

fn bootstrap(path: PathBuf, rank: u32, ranks: u32, launched: Option<Place>) -> Bootstrap<'static> {
    let directory = Directory { path, rank, ranks, launched, job: None, tag: None };
    Bootstrap::with(Rank(rank), ranks, directory)
}

impl Gather for Directory {
    fn gather(
        &mut self,
        mine: &[u8],
        timeout: Duration,
        options: &Options,
    ) -> Result<Vec<Vec<u8>>> {
        let Self { rank, ranks, .. } = *self;
        let job = &*self.job.get_or_insert_with(|| {
            Job::identify(options.job.as_deref(), self.launched.as_ref(), rank, ranks)
        });
        let nonce = u64::from_le_bytes(crate::random()?);
        let tag = self.tag.map(|tag| tag.wrapping_add(1));
        let run = || {
            // A rank may wait once for the answers, and once more until its verdict has been read.
            let job_files = JobFiles::open(&self.path, &job.id, timeout.saturating_mul(2))?;
            let me = Claim { tag: tag.unwrap_or(nonce), rank, ranks, nonce, lineage: job.lineage };
            Round { job_files, job, options, me, is_first: tag.is_none(), answer: mine, timeout }
                .run()
        };
        let (tag, all) = run().map_err(|error: io::Error| {
            failure(format!("cannot use the bootstrap directory {:?}: {error}", self.path))
        })?;
        self.tag = all.is_ok().then_some(tag);
        all
    }
}

#[cfg(test)]
mod tests;
