//! Knows what was published and what went wrong, and so what each fetch may give.

use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::faults::{Fault, Kind};
use super::process::{MAX_DRIFT, Pid, Process};
use super::world::{World, trace, within, world};
use crate::codec::Reader;
use crate::error::{Error, ErrorKind};
use crate::key::Key;
use crate::memory::{Meta, Selection, WeakBatch};
use crate::protocol::wire::{Answer, Header, Message, RequestId};
use crate::request::{Options, Request};
use crate::testing::pattern;

pub(super) struct Publication {
    pub process: Pid,
    pub rank: u32,
    pub key: Key,
    pub meta: Meta,
    /// The seed of its pattern.
    pub content: u64,
    pub memory: WeakBatch,
    /// How many versions its publish keeps.
    pub keep: usize,
    /// From just before the call that published it, to just after it stopped being the newest.
    pub during: Range<Duration>,
    /// Just after the call that left it unavailable by its version too.
    pub kept_until: Duration,
}

#[derive(Default)]
pub(super) struct Oracle {
    pub publications: Vec<Publication>,
    /// The publish that is under way in each process, if any.
    pub publishing: FxHashMap<Pid, u64>,
    /// The batch that is being registered.
    pub exposing: Option<WeakBatch>,
    /// The memory of the results that callers still have.
    pub delivered: Vec<Range<usize>>,
    /// When a process last got a reply or a chunk from a rank.
    progress: FxHashMap<(Pid, u32), Duration>,
    /// Each process, an owner, and a relay to which that has sent it.
    relays: FxHashSet<(Pid, u32, u32)>,
    lapsed: FxHashSet<(Pid, RequestId)>,
    /// How far an attempt has been told that its neighbour has got.
    ahead: FxHashMap<(Pid, RequestId), u64>,
}

impl Oracle {
    pub fn is_delivered(&self, span: Range<usize>) -> bool {
        self.delivered.iter().any(|result| result.start < span.end && span.start < result.end)
    }

    /// `key`, or every key, no longer has the generation that it had.
    pub fn on_unpublished(&mut self, world: &World, process: Pid, key: Option<&Key>) {
        let new = self.publishing.remove(&process);
        let (mut version, mut room) = (0, 0);
        for it in self.publications.iter_mut().rev().filter(|it| it.process == process) {
            if Some(it.meta.generation) == new {
                (version, room) = (it.meta.version, it.keep - 1);
            } else if key.is_none_or(|key| *key == it.key) && it.kept_until == Duration::MAX {
                it.during.end = it.during.end.min(world.now());
                match it.meta.version < version && room > 0 {
                    true => room -= 1,
                    false => it.kept_until = world.now(),
                }
            }
        }
    }

    pub fn keys_of(&self, process: Pid) -> Vec<Key> {
        let is_newest = |it: &&Publication| it.process == process && it.during.end == Duration::MAX;
        self.publications.iter().filter(is_newest).map(|it| it.key.clone()).collect()
    }

    pub fn on_progress(&mut self, world: &World, process: Pid, owner: u32) {
        self.progress.insert((process, owner), world.now());
    }

    pub fn on_packet(&mut self, world: &World, to: Pid, from: u32, bytes: &[u8]) {
        let mut reader = Reader(bytes);
        let Some(Header::Answer { .. }) = Header::decode(&mut reader) else { return };
        for answer in std::iter::from_fn(|| Answer::decode(&mut reader)) {
            match answer {
                Answer::Reply(_)
                | Answer::Denied { .. }
                | Answer::Waiting { .. }
                | Answer::Packed(_) => self.on_progress(world, to, from),
                // The fetch starts over, with a new timeout.
                Answer::Lapsed { id, .. } if self.lapsed.insert((to, id)) => {
                    self.on_progress(world, to, from);
                }
                Answer::Direction(it) => {
                    self.relays.extend(it.relay.map(|card| (to, from, card.rank.0)));
                    if it.is_neighbour && self.ahead.insert((to, it.id), it.ahead) < Some(it.ahead)
                    {
                        self.on_progress(world, to, from);
                    }
                }
                _ => {}
            }
        }
    }
}

/// The true time in which the slowest clock counts `time`.
fn at_most(time: Duration) -> Duration {
    time * 1000 / (1000 - MAX_DRIFT)
}

/// One request, as its caller saw it begin.
#[derive(Clone)]
pub(super) struct Watch {
    pub process: Rc<Process>,
    pub request: Request,
    pub began: Duration,
    /// It reads into the caller's buffer.
    pub has_buffer: bool,
    /// Since when the caller has had a hold on the generation.
    pub held_since: Option<Duration>,
    /// It is made of fetches that begin later, some from other owners.
    pub is_layered: bool,
}

impl Watch {
    pub fn new(process: &Rc<Process>, request: &Request) -> Self {
        trace!("{} asks for {request:?}", process.rank);
        let (process, request, began) = (process.clone(), request.clone(), world().now());
        Self { process, request, began, has_buffer: false, held_since: None, is_layered: false }
    }

    fn require(&self, holds: bool, complaint: impl FnOnce() -> String) {
        let Self { process, request, began, .. } = self;
        world().require(holds, || {
            format!("rank {}'s {request:?} of {began:?} {}", process.rank, complaint())
        });
    }

    fn faults_since(&self, time: Duration) -> Vec<Fault> {
        world().faults.since(time, [self.process.rank, self.request.owner.0])
    }

    /// The generations of the key that were published at some time during the fetch.
    fn with_candidates<R>(&self, work: impl FnOnce(Vec<&Publication>) -> R) -> R {
        let (world, Request { owner, key, options, .. }) = (world(), &self.request);
        let is_candidate = |it: &&Publication| {
            let is_wanted = match (options.generation, options.version) {
                (Some(generation), _) => it.meta.generation == generation,
                (None, Some(version)) => it.kept_until >= self.began && it.meta.version == version,
                (None, None) => {
                    it.during.end >= self.began && options.min_version <= Some(it.meta.version)
                }
            };
            (it.rank, &it.key) == (owner.0, key) && is_wanted
        };
        work(world.oracle.borrow().publications.iter().filter(is_candidate).collect())
    }

    /// Awaits `future`, which must end in time once progress stops. After `patience` it is dropped.
    pub async fn wait<T>(&self, patience: Duration, future: impl Future<Output = T>) -> Option<T> {
        let (world, mut future) = (world(), pin!(future));
        let (process, timeout) = (&self.process, self.process.config.timeout);
        let (began, until) = (world.now(), world.now().saturating_add(patience));
        loop {
            let left = until.saturating_sub(world.now());
            if let Some(output) = within(left.min(timeout / 4), future.as_mut()).await {
                return Some(output);
            }
            if process.tasks.get() == 0 {
                let free_since = began.max(process.delayed_at.get());
                let oracle = world.oracle.borrow();
                let is_relevant = |&(&(to, from), _): &(&(Pid, u32), _)| {
                    let owner = self.request.owner.0;
                    let is_source = from == owner || oracle.relays.contains(&(to, owner, from));
                    to == process.id && (self.is_layered || is_source)
                };
                let progress = oracle.progress.iter().filter(is_relevant).map(|(_, &at)| at);
                let stalled = world.now() - progress.fold(free_since, Duration::max);
                // A layer's later fetches have a timeout of their own, as has a fetch that moves
                // to another rail. A rank that waits for itself sends no packets.
                let bound = at_most(timeout * 3 / 2) * (1 + u32::from(self.is_layered));
                let waits_for_itself = self.request.owner.0 == process.rank
                    && self.request.options.min_version.or(self.request.options.version).is_some();
                self.require(stalled < bound || waits_for_itself, || "hangs".into());
                let deadline = self.request.options.deadline.map(|it| at_most(it) + timeout / 64);
                let is_in_time = deadline.is_none_or(|it| world.now() - free_since < it);
                self.require(is_in_time, || "has outlived its deadline".into());
            }
            if world.now() >= until {
                trace!("{} drops {:?}", process.rank, self.request);
                return None;
            }
        }
    }

    /// Checks bytes that are said to be `selection` of a generation.
    pub fn check_bytes(&self, meta: Meta, selection: &Selection, bytes: &[u8]) {
        let world = world();
        trace!("{} has {} bytes of {:?}", self.process.rank, bytes.len(), self.request);
        world.record((meta.generation, bytes.len()));
        let found = self.with_candidates(|all| {
            all.iter().find(|it| it.meta == meta).map(|it| (it.content, it.during.end < self.began))
        });
        self.require(found.is_some(), || format!("gave {meta:?}, which was not published then"));
        let is_whole = selection.len_in(meta.size).is_ok_and(|len| len == bytes.len() as u64);
        self.require(is_whole, || format!("gave {} bytes of {meta:?}", bytes.len()));
        let Some((content, is_kept)) = found.filter(|_| is_whole) else { return };
        let mut rest = bytes;
        for range in selection.ranges_in(meta.size).expect("it is whole") {
            let piece = rest.split_off(..(range.end - range.start) as usize).expect("it is whole");
            if let Err(mismatch) = pattern::verify(piece, content, range.start) {
                self.require(false, || format!("gave wrong bytes: {mismatch}"));
            }
        }
        let mut report = world.report.borrow_mut();
        report.delivered += 1;
        report.selections += u64::from(selection.pieces().is_some());
        report.kept_versions += u64::from(is_kept && self.request.options.version.is_some());
        let span = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let is_written = world.network.borrow().is_written(span);
        self.require(!is_written, || "gave memory that a read may still write to".into());
    }

    /// Checks the whole result of the request.
    pub fn check(&self, result: Result<(Meta, &[u8]), &Error>) {
        match result {
            Err(error) => self.check_error(error),
            Ok((meta, bytes)) => self.check_bytes(meta, &self.request.selection, bytes),
        }
    }

    /// Whether the faults since the request began are more than it is promised to outlast.
    fn may_time_out(&self) -> bool {
        let setup = &world().setup;
        let is_mild = |fault: &Fault| match fault.kind {
            Kind::Down | Kind::Reconnect => false,
            _ if fault.until - fault.from < setup.config.lease / 4 => true,
            Kind::Pause => fault.rank == self.process.rank,
            Kind::Flaky => false,
            Kind::Cut if self.has_buffer => false,
            _ => fault.rail.is_some() && setup.rails > 1,
        };
        let faults = self.faults_since(self.began);
        faults.len() > 1 || !faults.iter().all(is_mild)
    }

    /// Checks that `error` is true, and that something gave cause for it.
    pub fn check_error(&self, error: &Error) {
        let (world, options) = (world(), self.request.options);
        trace!("{} has {error:?}", self.process.rank);
        world.record(error.kind());
        world.report.borrow_mut().errors += 1;
        let has_felt = |time, kinds: &[Kind]| {
            self.faults_since(time).iter().any(|fault| kinds.contains(&fault.kind))
        };
        let is_replaced = has_felt(self.began, &[Kind::Down]);
        let is_closing = [self.process.clone(), Process::of(self.request.owner.0)]
            .iter()
            .any(|process| process.closing_since.get().is_some() || !process.is_open());
        let any_size = |test: &dyn Fn(u64) -> bool| {
            self.with_candidates(|all| all.iter().any(|candidate| test(candidate.meta.size)))
        };
        let has_cause = match error.kind() {
            _ if !self.process.is_open() => true,
            ErrorKind::NotFound => is_replaced || self.was_ever_missing(),
            kind @ (ErrorKind::OutOfRange | ErrorKind::TooLarge | ErrorKind::InvalidInput) => {
                let gives_it = |size| self.request.len_in(size).is_err_and(|it| it.kind() == kind);
                // Pieces of the wrong length in all are refused whatever the batch.
                let is_plain = self.request.selection.pieces().is_some() && gives_it(u64::MAX);
                self.is_layered && kind == ErrorKind::OutOfRange || is_plain || any_size(&gives_it)
            }
            ErrorKind::Changed if options.version.is_some() && options.generation.is_none() => {
                let was_there = self.with_candidates(|all| {
                    let mut current = all.iter().filter(|it| it.process == Process::of(it.rank).id);
                    current.any(|it| it.during.start < self.began && it.kept_until > world.now())
                });
                let is_excused = !self.faults_since(self.began).is_empty();
                self.any_of_key(|it| Some(it.meta.version) >= options.version)
                    && (!was_there || is_excused)
            }
            ErrorKind::Changed => match self.held_since {
                Some(time) => !self.faults_since(time).is_empty(),
                None => self.with_candidates(|all| {
                    all.iter().any(|it| {
                        it.during.end <= world.now() || it.process != Process::of(it.rank).id
                    })
                }),
            },
            ErrorKind::Checksum => world.setup.corrupts && has_felt(self.began, &[Kind::Flaky]),
            ErrorKind::Closing => is_closing || is_replaced,
            ErrorKind::PeerLost => {
                is_closing || has_felt(self.began, &[Kind::Down, Kind::Reconnect])
            }
            ErrorKind::Limit => {
                // A rail that is slow enough is left out like one that has failed.
                let may_strand = world.setup.slow.is_some() && world.setup.rails > 1;
                self.process.config.max_held < 1 << 30
                    && (may_strand || !self.faults_since(Duration::ZERO).is_empty())
            }
            ErrorKind::Timeout => {
                let taken = (world.now() - self.began) * (1000 + MAX_DRIFT) / 1000;
                options.deadline.is_some_and(|deadline| taken >= deadline)
                    || self.may_time_out()
                    || !Process::of(self.request.owner.0).is_open()
            }
            _ => false,
        };
        self.require(has_cause, || format!("failed without cause: {error:?}"));
        let names_all =
            (error.peer(), error.key()) == (Some(self.request.owner), Some(&self.request.key));
        self.require(names_all, || format!("failed without naming peer and key: {error:?}"));
    }

    fn any_of_key(&self, test: impl Fn(&Publication) -> bool) -> bool {
        let is_of_key =
            |it: &&Publication| (it.rank, &it.key) == (self.request.owner.0, &self.request.key);
        world().oracle.borrow().publications.iter().filter(is_of_key).any(test)
    }

    fn was_ever_missing(&self) -> bool {
        let owner = Process::of(self.request.owner.0);
        let is_owner_held_up = !self.faults_since(self.began).is_empty();
        self.with_candidates(|all| {
            let mut covered_until = self.began;
            for it in all.iter().filter(|it| it.process == owner.id) {
                if it.during.start <= covered_until {
                    covered_until = covered_until.max(it.during.end);
                }
            }
            // An owner that was paused inside a publish has stretched that generation's time.
            covered_until <= world().now() || is_owner_held_up
        })
    }

    /// The caller has given up waiting for a version, which should not have been there, or have been
    /// passed, for long.
    pub fn check_unanswered(&self) {
        let (world, owner) = (world(), Process::of(self.request.owner.0));
        let long_ago = world.now().saturating_sub(self.process.config.timeout);
        let Options { version, min_version, .. } = self.request.options;
        let was_there = self.any_of_key(|it| {
            (it.process == owner.id && Some(it.meta.version) >= version.or(min_version))
                && (it.during.start.max(self.began) < long_ago && it.during.end > world.now())
        });
        let is_slow = world.setup.slow.is_some() || world.setup.task_delay > owner.config.lease / 4;
        let is_excused = is_slow || !self.faults_since(self.began).is_empty();
        self.require(!was_there || is_excused, || "still waits for a version that is there".into());
    }
}
