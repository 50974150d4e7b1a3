//! The faults of a run. The network obeys this record, and the oracle judges errors by it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::process::Process;
use super::world::{any_scale_up_to, one_in, pick, sleep, trace, up_to, world};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Pause,
    /// From a crash or a close until all have the address of the next process.
    Down,
    /// Nothing moves.
    Cut,
    /// Packets are lost, repeated and delayed, and some reads fail.
    Flaky,
    /// Every read fails, while packets get through.
    BadReads,
    /// Operations are refused with `FI_EAGAIN`.
    Busy,
    /// Connections break.
    Reset,
    /// The rank disconnects from the peer, and connects again.
    Reconnect,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fault {
    pub kind: Kind,
    pub rank: u32,
    /// `None` for every peer.
    pub peer: Option<u32>,
    /// `None` for every rail.
    pub rail: Option<usize>,
    pub from: Duration,
    pub until: Duration,
    /// When the last packet that it has delayed arrives.
    pub echoes_until: Duration,
}

impl Fault {
    /// A fault of all of `rank`'s links, from now.
    pub fn new(kind: Kind, rank: u32, length: Duration) -> Self {
        let (from, until) = (world().now(), world().now().saturating_add(length));
        Self { kind, rank, peer: None, rail: None, from, until, echoes_until: from }
    }

    fn touches(&self, [a, b]: [u32; 2], rail: Option<usize>) -> bool {
        let is_between = |a, b| self.rank == a && self.peer.is_none_or(|peer| peer == b);
        (is_between(a, b) || is_between(b, a)) && self.rail.zip(rail).is_none_or(|(a, b)| a == b)
    }
}

#[derive(Default)]
pub(super) struct Faults {
    all: RefCell<Vec<Fault>>,
    are_over: Cell<bool>,
}

impl Faults {
    /// Records a fault, and gives its number.
    pub fn begin(&self, fault: Fault) -> usize {
        trace!("{fault:?}");
        self.all.borrow_mut().push(fault);
        self.all.borrow().len() - 1
    }

    pub fn end(&self, number: usize) {
        self.all.borrow_mut()[number].until = world().now();
    }

    /// Notes that the faults of `kind` that are going on will be felt for `time` more.
    pub fn prolong(&self, kind: Kind, time: Duration) {
        let now = world().now();
        for fault in self.all.borrow_mut().iter_mut().filter(|it| it.kind == kind) {
            if now < fault.until {
                fault.echoes_until = fault.echoes_until.max(now + time);
            }
        }
    }

    pub fn strikes(&self, kind: Kind, between: [u32; 2], rail: usize) -> bool {
        let hits = |it: &Fault| it.touches(between, Some(rail)) && world().now() < it.until;
        self.all.borrow().iter().any(|fault| fault.kind == kind && hits(fault))
    }

    /// Those that either of two ranks has felt since `time` in its dealings with the other.
    pub fn since(&self, time: Duration, between: [u32; 2]) -> Vec<Fault> {
        let is_felt = |fault: &Fault| fault.until.max(fault.echoes_until) >= time;
        let all = self.all.borrow();
        all.iter().filter(|fault| fault.touches(between, None) && is_felt(fault)).copied().collect()
    }

    /// Waits for the last delayed packet. Slow links then speed up, and silent reads fail.
    pub async fn finish(&self) {
        let last = self.all.borrow().iter().map(|fault| fault.echoes_until).max();
        sleep(last.unwrap_or_default().saturating_sub(world().now())).await;
        self.are_over.set(true);
        world().network.borrow_mut().stir(&world());
    }

    pub fn are_over(&self) -> bool {
        self.are_over.get()
    }
}

/// Runs a fault of the network from start to end.
pub(super) async fn disturb(fault: Fault) {
    let world = world();
    let number = world.faults.begin(fault);
    sleep(fault.until - fault.from).await;
    if fault.kind == Kind::Reset || fault.kind == Kind::Cut && one_in(2) {
        let mut network = world.network.borrow_mut();
        network.reset_where(&world, |a, b| fault.touches([a.rank, b.rank], Some(a.rail)));
    }
    world.faults.end(number);
    world.network.borrow_mut().stir(&world);
}

/// Runs any one fault from start to end. A process that it ends may stay dead.
pub(super) async fn any(rank: u32) {
    use Kind::*;
    let world = world();
    let (setup, process) = (&world.setup, Process::of(rank));
    let longest = setup.config.timeout * 2 + setup.config.lease;
    let length = if one_in(3) { any_scale_up_to(longest) } else { up_to(longest) };
    let peer = (rank + fastrand::u32(1..setup.ranks)) % setup.ranks;
    match pick(&[Pause, Pause, Pause, Down, Down, Cut, Cut, Flaky, Flaky, BadReads, Busy, Reset]) {
        _ if one_in(16) => world.spawn(Some(process.id), reconnect(process.clone(), peer)).await,
        Pause if one_in(3) => process.pause(length).await,
        Pause => process.pause_within(fastrand::u32(..40), length),
        Down if process.is_open() => replace(rank).await,
        Down => {}
        kind => {
            let length = if kind == Reset { Duration::ZERO } else { length };
            let peer = (kind != Busy && one_in(2)).then_some(peer);
            let rail = one_in(2).then(|| fastrand::usize(..setup.rails));
            disturb(Fault { peer, rail, ..Fault::new(kind, rank, length) }).await;
        }
    }
}

async fn reconnect(process: Rc<Process>, peer: u32) {
    let rank = process.rank;
    let number = world()
        .faults
        .begin(Fault { peer: Some(peer), ..Fault::new(Kind::Reconnect, rank, Duration::MAX) });
    process.transport.disconnect(peer.into());
    process.connect(&Process::of(peer));
    world().faults.end(number);
}

/// Ends a rank's process, and mostly starts another.
async fn replace(rank: u32) {
    let (world, old) = (world(), Process::of(rank));
    if old.is_doomed.replace(true) {
        return;
    }
    let number = world.faults.begin(Fault::new(Kind::Down, rank, Duration::MAX));
    let is_crash = !one_in(3);
    let ending = old.clone();
    let end = async move { if is_crash { ending.crash() } else { ending.close().await } };
    world.spawn(Some(old.id), end).await;
    if one_in(4) {
        return;
    }
    sleep(any_scale_up_to(world.setup.config.timeout)).await;
    let keeps_names = !world.setup.dies_silently && !one_in(4);
    let new = Process::start(rank, keeps_names.then_some(&old));
    new.join_job();
    super::workload::stock(&new);
    sleep(any_scale_up_to(world.setup.config.timeout)).await;
    for peer in (0..world.setup.ranks).filter(|&peer| peer != rank).map(Process::of) {
        let id = peer.id;
        let connect = async move { peer.connect(&Process::of(rank)) };
        world.spawn(Some(id), connect).await;
    }
    world.faults.end(number);
}
