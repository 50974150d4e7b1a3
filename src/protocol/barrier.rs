//! The barriers that a program enters. They are numbered from 1, and ranks swap only counts.
//!
//! "Arrived" climbs the tree to rank 0, and "passed" comes back down. A rank that waits keeps
//! asking the neighbours that it waits for, and they answer whether or not they have entered. So
//! a slow rank is waited for, and a silent one is found. News of that spreads through the tree.

use std::time::Duration;

use super::wire::{Absence, Ask, BarrierFault, BarrierStatus};
use super::{Context, Requester, tree};
use crate::error::{Error, ErrorKind, Result};
use crate::key::Rank;
use crate::pending::{Pending, PendingKind};

/// The longest that a waiting rank goes without asking.
const ASK_INTERVAL: Duration = Duration::from_millis(250);

struct Neighbour {
    rank: Rank,
    is_parent: bool,
    /// The process that last asked as this rank.
    process: Option<u32>,
    heard: BarrierStatus,
    /// The news that it was last told: a count, and the fault.
    told: (u64, Option<BarrierFault>),
    asked_at: Duration,
    /// Since when we have waited for its next word, and since when its exit has been known.
    silent_since: Option<Duration>,
    gone_since: Option<Duration>,
}

pub(crate) struct Barriers {
    /// `None` outside a job.
    neighbours: Option<Vec<Neighbour>>,
    pub status: BarrierStatus,
    /// This rank will enter no more.
    pub is_closing: bool,
}

impl Barriers {
    pub fn new(rank: Rank, ranks: Option<u32>) -> Self {
        let neighbour = |other: Rank| Neighbour {
            rank: other,
            is_parent: other < rank,
            process: None,
            heard: BarrierStatus::default(),
            told: (0, None),
            asked_at: Duration::ZERO,
            silent_since: None,
            gone_since: None,
        };
        let all = |ranks| tree::parent(rank).into_iter().chain(tree::children(rank, ranks));
        let neighbours = ranks.map(|ranks| all(ranks).map(neighbour).collect());
        Self { neighbours, status: BarrierStatus::default(), is_closing: false }
    }

    /// Gives the number of the barrier.
    pub fn enter(&mut self, cx: &Context) -> Result<u64> {
        let is_idle = !self.is_waiting();
        let message = "a barrier needs the number of ranks, which a manual bootstrap does not give";
        let neighbours = self.neighbours.as_mut().ok_or_else(|| Error::invalid(message))?;
        for neighbour in neighbours.iter_mut().filter(|_| is_idle) {
            (neighbour.asked_at, neighbour.silent_since) = (cx.now.awake, None);
        }
        self.status.entered += 1;
        Ok(self.status.entered)
    }

    /// The last barrier that this rank has entered, and that may still pass.
    fn goal(&self) -> u64 {
        let BarrierStatus { entered, fault, .. } = self.status;
        fault.map_or(entered, |fault| entered.min(fault.first.saturating_sub(1)))
    }

    fn is_waiting(&self) -> bool {
        self.status.passed < self.goal()
    }

    /// `None` while barrier `number` may still pass.
    pub fn outcome(&self, cx: &Context, requester: &Requester, number: u64) -> Option<Result<()>> {
        if number <= self.status.passed {
            return Some(Ok(()));
        }
        let BarrierFault { rank, absence, .. } =
            self.status.fault.filter(|it| number >= it.first)?;
        let (kind, cause) = match absence {
            Absence::Exited => (ErrorKind::PeerLost, "has exited, or closed its transport"),
            Absence::Silent => {
                (ErrorKind::PeerLost, "is silent: it may be stopped, dead or cut off")
            }
            Absence::ShutDown => (ErrorKind::Closing, "has shut down without entering it"),
            Absence::Restarted => (ErrorKind::PeerLost, "has restarted, and missed earlier ones"),
        };
        let place = requester.at_address(cx, rank);
        let message = format!("barrier {number} cannot pass, since rank {rank}{place} {cause}");
        Some(Err(Error::new(kind, message).with_peer(rank)))
    }

    /// The neighbours that barrier `number` waits for. A parent that has entered it is left out while
    /// a child is missing, since it then waits for this rank.
    pub fn pending(
        &self,
        cx: &Context,
        requester: &Requester,
        number: u64,
        age: Duration,
    ) -> impl Iterator<Item = Pending> {
        let is_missing = move |it: &&Neighbour| match it.is_parent {
            true => it.heard.entered < number || self.status.arrived >= number,
            false => it.heard.arrived < number,
        };
        self.neighbours.iter().flatten().filter(is_missing).map(move |it| {
            let (rank, place) = (it.rank, requester.at_address(cx, it.rank));
            let state = match it.silent_since.map(|since| cx.since(since)) {
                Some(silence) if silence > 4 * ASK_INTERVAL => "is not answering",
                _ if it.heard.entered < number => "has not entered it",
                _ => "has entered it, and waits for another rank",
            };
            let state = format!("rank {rank}{place} {state}");
            Pending {
                version: Some(number),
                ..Pending::new(PendingKind::Barrier, rank, state, age)
            }
        })
    }

    /// The rank whose silence has stopped the barriers, if one has.
    pub fn silent_rank(&self) -> Option<Rank> {
        self.status.fault.filter(|it| it.absence == Absence::Silent).map(|it| it.rank)
    }

    fn add_fault(&mut self, fault: Option<BarrierFault>) {
        // Of two that stop the same barrier, the later is often only a result of the earlier.
        if let Some(new) =
            fault.filter(|new| self.status.fault.is_none_or(|it| new.first < it.first))
        {
            self.status.fault = Some(new);
        }
    }

    pub fn on_status(&mut self, cx: &Context, rank: Rank, status: BarrierStatus) {
        let Some(neighbour) = self.neighbours.iter_mut().flatten().find(|it| it.rank == rank)
        else {
            return;
        };
        let heard = &mut neighbour.heard;
        (heard.entered, heard.arrived) =
            (heard.entered.max(status.entered), heard.arrived.max(status.arrived));
        neighbour.silent_since = None;
        let is_ours = |it: BarrierFault| it.rank == cx.rank && it.absence == Absence::Restarted;
        if status.passed <= self.status.arrived && !status.fault.is_some_and(is_ours) {
            self.status.passed = self.status.passed.max(status.passed);
        } else {
            // No barrier passes without this rank, so those were an earlier process's.
            let first = self.status.passed + 1;
            self.add_fault(Some(BarrierFault {
                first,
                rank: cx.rank,
                absence: Absence::Restarted,
            }));
        }
        self.add_fault(status.fault);
    }

    /// Notes which process asks as `rank`. This rank may never be told of a new one's address.
    pub fn on_asked_by(&mut self, rank: Rank, process: u32) {
        let neighbour = self.neighbours.iter_mut().flatten().find(|it| it.rank == rank);
        if neighbour.and_then(|it| it.process.replace(process)).is_some_and(|it| it != process) {
            self.on_replaced(rank);
        }
    }

    /// `rank` is a new process, which counts barriers from the start.
    pub fn on_replaced(&mut self, rank: Rank) {
        let has_begun = |it: &Neighbour| it.heard.entered > 0;
        if self.status.entered > 0 || self.neighbours.iter().flatten().any(has_begun) {
            let first = self.status.passed + 1;
            self.add_fault(Some(BarrierFault { first, rank, absence: Absence::Restarted }));
        }
        self.neighbours.iter_mut().flatten().for_each(|it| it.gone_since = None);
    }

    /// Draws conclusions, passes on news, and asks the neighbours that it is time to ask.
    pub fn advance(&mut self, cx: &mut Context, requester: &mut Requester) {
        let Some(mut neighbours) = self.neighbours.take() else { return };
        let entered = self.status.entered;
        if self.is_closing && neighbours.iter().any(|it| it.heard.entered > entered) {
            let (first, rank) = (entered + 1, cx.rank);
            self.add_fault(Some(BarrierFault { first, rank, absence: Absence::ShutDown }));
        }
        let below = neighbours.iter().filter(|it| !it.is_parent).map(|it| it.heard.arrived);
        self.status.arrived = below.fold(entered, u64::min);
        if cx.rank == Rank(0) {
            self.status.passed = self.status.passed.max(self.status.arrived.min(self.goal()));
        }
        for neighbour in &mut neighbours {
            if let Some(absence) =
                self.awaits(neighbour).then(|| neighbour.absence(cx, requester)).flatten()
            {
                let (first, rank) = (self.status.passed + 1, neighbour.rank);
                self.add_fault(Some(BarrierFault { first, rank, absence }));
            }
        }
        for neighbour in &mut neighbours {
            let is_awaited = self.awaits(neighbour);
            neighbour.tell(cx, requester, self.status, is_awaited);
        }
        self.neighbours = Some(neighbours);
    }

    fn awaits(&self, neighbour: &Neighbour) -> bool {
        self.is_waiting() && (neighbour.is_parent || neighbour.heard.arrived < self.goal())
    }
}

impl Neighbour {
    fn absence(&mut self, cx: &Context, requester: &Requester) -> Option<Absence> {
        // Its last word, which may say that the barrier has passed, can come after news of its exit.
        let grace = cx.probe_interval().min(Duration::from_millis(100));
        let is_lost = requester.has_lost(cx, self.rank);
        self.gone_since = is_lost.then(|| self.gone_since.unwrap_or(cx.now.awake));
        if self.gone_since.is_some_and(|since| cx.since(since) > grace) {
            return Some(Absence::Exited);
        }
        self.silent_since
            .filter(|&since| cx.since(since) >= cx.config.timeout)
            .map(|_| Absence::Silent)
    }

    /// News is told once. A rank that misses it is waiting, and so asks.
    fn tell(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        status: BarrierStatus,
        is_awaited: bool,
    ) {
        let news = (if self.is_parent { status.arrived } else { status.passed }, status.fault);
        let is_due = is_awaited && cx.since(self.asked_at) > cx.probe_interval().min(ASK_INTERVAL);
        if is_due || news != self.told {
            requester.tell(
                cx,
                self.rank,
                &Ask::Barrier(status),
                is_due && self.silent_since.is_some(),
            );
            (self.told, self.asked_at) = (news, cx.now.awake);
            self.silent_since = is_awaited.then(|| self.silent_since.unwrap_or(cx.now.awake));
        }
    }
}
