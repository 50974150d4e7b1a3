//! Agreeing that the job is over, in a tree of ranks that routes around the lost ones.
//!
//! "Finished" climbs to rank 0, and "Released" comes back down. A rank stands in for a lost child
//! by asking that child's children, and for a lost parent by asking further up. If all its
//! ancestors are lost, it does the root's work itself.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::wire::{Ask, Phase};
use super::{Context, Now, Owner, Requester, tree};
use crate::key::Rank;
use crate::log_later;
use crate::pending::{Pending, PendingKind};

/// How long a released rank goes on telling neighbours who have not acknowledged.
const LINGER: Duration = Duration::from_secs(1);

struct Neighbour {
    phase: Phase,
    /// When we began to wait for its next word.
    silent_since: Option<Duration>,
    /// What we last told it, and when.
    told: Option<(Phase, Duration)>,
    is_lost: bool,
}

pub(crate) struct Shutdown {
    /// `None` outside a job.
    ranks: Option<u32>,
    pub phase: Phase,
    /// When this rank began to shut down.
    pub began_at: Option<Now>,
    released_at: Duration,
    neighbours: FxHashMap<Rank, Neighbour>,
    /// Ranks that have been silent for the timeout already. They get only a moment more.
    suspects: FxHashSet<Rank>,
}

impl Shutdown {
    pub fn new(ranks: Option<u32>) -> Self {
        let (neighbours, suspects) = Default::default();
        Self {
            ranks,
            phase: Phase::Running,
            began_at: None,
            released_at: Duration::ZERO,
            neighbours,
            suspects,
        }
    }

    fn neighbour(&mut self, rank: Rank) -> &mut Neighbour {
        let new =
            Neighbour { phase: Phase::Running, silent_since: None, told: None, is_lost: false };
        self.neighbours.entry(rank).or_insert(new)
    }

    pub fn on_status(&mut self, cx: &Context, rank: Rank, phase: Phase) {
        if self.ranks.is_some_and(|ranks| rank.0 < ranks) {
            self.suspects.remove(&rank);
            let neighbour = self.neighbour(rank);
            neighbour.phase = neighbour.phase.max(phase);
            (neighbour.silent_since, neighbour.is_lost) = (None, false);
            if phase == Phase::Released && self.phase == Phase::Finished {
                self.release(cx);
            }
        }
    }

    /// `rank` is a new process, which has not finished.
    pub fn forget(&mut self, rank: Rank) {
        self.neighbours.remove(&rank);
        self.suspects.remove(&rank);
    }

    pub fn on_suspect(&mut self, rank: Rank) {
        self.suspects.extend(self.ranks.filter(|&ranks| rank.0 < ranks).map(|_| rank));
    }

    /// Notes a rank that this one has found silent, and tells those who would wait for it.
    pub fn suspect(&mut self, cx: &mut Context, requester: &mut Requester, rank: Rank) {
        let Some(ranks) = self.ranks.filter(|&ranks| rank.0 < ranks) else { return };
        self.suspects.insert(rank);
        for other in tree::parent(rank).into_iter().chain(tree::children(rank, ranks)) {
            requester.tell(cx, other, &Ask::Suspect(rank), false);
        }
    }

    /// The ranks that it waits for, each with the awake time since it began.
    pub fn pending(
        &self,
        cx: &Context,
        requester: &Requester,
        owner: &Owner,
    ) -> Vec<(Pending, Duration)> {
        let Some(began_at) = self.began_at else { return Vec::new() };
        let asked = self.neighbours.iter().filter(|(_, it)| it.told.is_some() && !it.is_lost);
        let waits = asked.filter_map(|(&rank, it)| match (self.phase, it.phase) {
            (Phase::Released, _) => None,
            (_, Phase::Running) => {
                Some((rank, "has not called shutdown, or waits for a rank that has not"))
            }
            (Phase::Finished, Phase::Finished) if rank < cx.rank => {
                Some((rank, "has called shutdown, and waits for another rank"))
            }
            _ => None,
        });
        let readers = owner.readers().filter(|_| self.phase == Phase::Released);
        let readers = readers.map(|rank| (rank, "still reads or holds a batch of this rank's"));
        let describe = |(rank, state)| {
            let state = format!("rank {rank}{} {state}", requester.at_address(cx, rank));
            let age = cx.now.real - began_at.real;
            (Pending::new(PendingKind::Shutdown, rank, state, age), cx.since(began_at.awake))
        };
        BTreeMap::from_iter(waits.chain(readers)).into_iter().map(describe).collect()
    }

    fn release(&mut self, cx: &Context) {
        (self.phase, self.released_at) = (Phase::Released, cx.now.awake);
    }

    /// Moves a closing rank along, and says whether it is through.
    pub fn advance(&mut self, cx: &mut Context, requester: &mut Requester) -> bool {
        if self.phase == Phase::Running && self.has_finished(cx, requester, cx.rank) {
            self.phase = Phase::Finished;
        }
        if self.phase == Phase::Finished {
            let parent = |rank: &Rank| tree::parent(*rank);
            let first = parent(&cx.rank).filter(|_| self.ranks.is_some());
            let above =
                std::iter::successors(first, parent).find(|&rank| self.ask(cx, requester, rank));
            if self.neighbours.values().any(|neighbour| neighbour.phase == Phase::Released)
                || above.is_none() && self.has_finished(cx, requester, Rank(0))
            {
                self.release(cx);
            }
        }
        if self.phase != Phase::Released {
            return false;
        }
        let unaware = self.neighbours.iter().filter(|(_, other)| other.phase != Phase::Released);
        let mut unaware: Vec<Rank> = unaware.map(|(&rank, _)| rank).collect();
        unaware.retain(|&rank| self.ask(cx, requester, rank));
        unaware.is_empty() || cx.since(self.released_at) > LINGER
    }

    /// Whether `rank` and all below it have finished or are lost.
    fn has_finished(&mut self, cx: &mut Context, requester: &mut Requester, rank: Rank) -> bool {
        let Some(ranks) = self.ranks else { return true };
        if rank != cx.rank {
            if self.neighbour(rank).phase >= Phase::Finished {
                return true;
            }
            if self.ask(cx, requester, rank) {
                return false;
            }
        }
        let children = tree::children(rank, ranks);
        // Every child is asked, so that the waits for lost ones overlap.
        children.filter(|&child| !self.has_finished(cx, requester, child)).count() == 0
    }

    /// Swaps phases with `rank` if it is time to, and says whether it is still there.
    fn ask(&mut self, cx: &mut Context, requester: &mut Requester, rank: Rank) -> bool {
        let phase = self.phase;
        let interval = if phase == Phase::Released { LINGER / 8 } else { cx.probe_interval() };
        let is_suspect = self.suspects.contains(&rank);
        let patience = if is_suspect { 2 * cx.probe_interval() } else { cx.config.timeout };
        let neighbour = self.neighbour(rank);
        let is_due =
            neighbour.told.is_none_or(|(told, at)| told != phase || cx.since(at) > interval);
        let mut is_there = requester.knows(rank) && !requester.has_lost(cx, rank);
        if is_there && is_due {
            requester.tell(cx, rank, &Ask::Status(phase), neighbour.silent_since.is_some());
            neighbour.told = Some((phase, cx.now.awake));
            neighbour.silent_since.get_or_insert(cx.now.awake);
        }
        is_there &= neighbour.silent_since.is_none_or(|since| cx.since(since) < patience);
        if !is_there && !std::mem::replace(&mut neighbour.is_lost, true) && phase != Phase::Released
        {
            let place = requester.at_address(cx, rank);
            log_later!(
                Warn,
                "rank {rank}{place} is lost, so rank {} shuts down without it",
                cx.rank
            );
        }
        is_there
    }
}
