//! Lists what is unfinished, and warns of waits that make no progress.

use std::time::Duration;

use super::state::State;
use crate::log_later;
use crate::pending::Pending;

/// The warnings of one look. The rest are counted.
const MOST_WARNINGS: usize = 8;

/// How many warnings a wait is due after `quiet`: one at `first`, and one at each doubling of that.
fn warnings_due(quiet: Duration, first: Duration) -> Option<u32> {
    (quiet.as_nanos() / first.as_nanos()).checked_ilog2()
}

impl State {
    /// The first `most` of this rank's own waits whose time without progress `is_wanted`, each
    /// with that time, and how many there are.
    fn waits(
        &self,
        most: usize,
        is_wanted: impl Fn(Duration) -> bool,
    ) -> (Vec<(Pending, Duration)>, usize) {
        let Self { cx, requester, barriers, shutdown, owner, .. } = self;
        let together = self.barrier_futures.iter().flat_map(|(number, entered_at, _)| {
            barriers
                .pending(cx, requester, *number, cx.now.real - entered_at.real)
                .map(|it| (it, cx.now.awake - entered_at.awake))
        });
        let together = together.chain(shutdown.pending(cx, requester, owner));
        let mut together = Vec::from_iter(together.filter(|(_, quiet)| is_wanted(*quiet)));

        let quiet = |(fetch, owner)| (fetch, requester.quiet_for(cx, owner, fetch));
        let fetches = self.fetches.owners().map(quiet);
        let mut fetches = Vec::from_iter(fetches.filter(|(_, quiet)| is_wanted(*quiet)));
        let count = together.len() + fetches.len();
        together.truncate(most);
        fetches.sort_unstable();
        let fetches = fetches.into_iter().take(most - together.len());
        let describe = |(fetch, quiet)| (self.fetches.describe(cx, requester, fetch), quiet);
        together.extend(fetches.map(describe));
        (together, count)
    }

    /// The first `most` pieces of unfinished work, and how many there are.
    pub fn pending(&self, most: usize) -> (Vec<Pending>, usize) {
        let (own, count) = self.waits(most, |_| true);
        let (served, served_count) = self.owner.pending(&self.cx, most - own.len());
        (own.into_iter().map(|(it, _)| it).chain(served).collect(), count + served_count)
    }

    /// Warns of each wait that has become due a warning since the last look.
    pub fn warn_of_waits(&mut self) {
        let (first, since) = (self.cx.config.report_after, self.cx.now.awake - self.looked_at);
        if first.is_zero() || since < first / 16 {
            return;
        }
        self.looked_at = self.cx.now.awake;
        let (due, count) = self.waits(MOST_WARNINGS, |quiet| {
            warnings_due(quiet, first) > warnings_due(quiet.saturating_sub(since), first)
        });
        let rank = self.cx.rank;
        due.iter().for_each(|(pending, _)| log_later!(Warn, "rank {rank} still waits: {pending}"));
        if count > due.len() {
            log_later!(Warn, "rank {rank} still waits for {} more", count - due.len());
        }
    }
}
