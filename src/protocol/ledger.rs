//! Counters for each peer.

use rustc_hash::FxHashMap;

use crate::key::Rank;
use crate::stats::{Counters, Stats};

#[derive(Default)]
pub(crate) struct Ledger {
    peers: FxHashMap<Rank, Counters>,
    departed: Counters,
}

impl Ledger {
    #[inline]
    pub fn of(&mut self, peer: Rank) -> &mut Counters {
        self.peers.entry(peer).or_default()
    }

    /// Keeps only the sum of the peers that are no longer `known`.
    pub fn sweep(&mut self, known: impl Fn(Rank) -> bool) {
        for (_, counters) in self.peers.extract_if(|&peer, _| !known(peer)) {
            self.departed += counters;
        }
        crate::table::shrink(&mut self.peers);
    }

    /// Adds these counters to `stats`.
    pub fn report(&self, stats: &mut Stats) {
        stats.total += self.departed;
        self.peers.iter().for_each(|(&peer, &counters)| stats.add(peer, counters));
    }
}
