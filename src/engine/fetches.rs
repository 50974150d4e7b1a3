//! The callers' side of each unfinished fetch: its future, its deadline and its memory.
//!
//! The protocol knows fetches and buffers only by id. This carries out its actions on them.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::delivery::{Arrived, Bytes, Delivered};
use super::neighbours::Neighbours;
use super::task::{QUICK_PIECES, Task, Work, prepare};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::{CancelOnDrop, Driver, FetchId, Resolver};
use crate::index::Reader;
use crate::key::Rank;
use crate::limits::MAX_FETCHES;
use crate::memory::{Batch, Chunk, Deferred, Destination, Landed, Landing, Meta, Pool, headroom};
use crate::pending::{Pending, PendingKind};
use crate::protocol::action::{Path, TaskHandle};
use crate::protocol::wire::RequestId;
use crate::protocol::{Accepted, Context, Requester};
use crate::request::Request;
use crate::table;
use crate::trace::{Slice, Trace};

struct Unfinished {
    resolver: Resolver,
    owner: Rank,
    /// The caller lent buffers, wherever they are now.
    has_destination: bool,
    /// Its reads have been told to stop, so its buffer is about to be freed.
    is_stopping: bool,
    /// When it must end, in real time, and the time that the request allowed.
    deadline: Option<Box<(Duration, Duration)>>,
    task: Option<Running>,
    /// In real time.
    began_at: Duration,
    slice: Option<Box<Slice>>,
    relayed: Option<Box<Relayed>>,
}

/// What relays have brought to a fetch.
struct Relayed {
    len: usize,
    /// The request to make if that proves damaged, and what keeps its generation at the owner.
    again: Option<Request>,
    _hold: Option<Deferred<CancelOnDrop>>,
}

/// A fetch's task. Dropping this calls it off.
enum Running {
    Preparing(RequestId, TaskHandle<Option<Destination>>),
    Delivering(TaskHandle<Arrived>),
    /// The fetch has failed, and waits for a task or its reads to give back the caller's buffers.
    Failing(Error),
}

pub(super) struct Fetches {
    pending: FxHashMap<FetchId, Unfinished>,
    deadlines: BTreeSet<(Duration, FetchId)>,
    /// By attempt. One stays until its reads have ended, even if its fetch has gone.
    pub buffers: FxHashMap<RequestId, Landing>,
    pub pool: Arc<Pool>,
    pub neighbours: Arc<Neighbours>,
    /// For helper threads to run.
    pub tasks: Vec<Task>,
    driver: Weak<dyn Driver>,
    trace: Option<Arc<Trace>>,
    is_closed: bool,
}

pub(super) fn closing() -> Error {
    Error::new(ErrorKind::Closing, "this rank's transport has been shut down")
}

fn reject(cx: &mut Context, owner: Rank, resolver: &mut Resolver, error: Error) {
    cx.ledger.of(owner).errors += 1;
    resolver.set(Err(error));
}

impl Unfinished {
    fn reject(&mut self, cx: &mut Context, error: Error) {
        self.slice.take().into_iter().for_each(|mut slice| slice.set_outcome(Err(error.kind())));
        reject(cx, self.owner, &mut self.resolver, error);
    }

    /// Counts the result of a fetch that has left the table, and hands it over.
    #[inline(always)]
    fn resolve(
        &mut self,
        cx: &mut Context,
        deadlines: &mut BTreeSet<(Duration, FetchId)>,
        fetch: FetchId,
        delivered: Delivered,
    ) {
        if let Some(deadline) = &self.deadline {
            deadlines.remove(&(deadline.0, fetch));
        }
        let batch = match (&self.task, delivered.result) {
            (Some(Running::Failing(error)), _) => return self.reject(cx, error.clone()),
            (_, Err(error)) => return self.reject(cx, error),
            (_, Ok(batch)) => batch,
        };
        let counters = cx.ledger.of(self.owner);
        counters.fetches += 1;
        counters.relayed_bytes += self.relayed.as_ref().map_or(0, |it| it.len as u64);
        *match delivered.path {
            Path::Fabric => &mut counters.fabric_bytes,
            Path::Socket => &mut counters.socket_bytes,
            Path::Shared => &mut counters.shared_bytes,
            Path::Copied => &mut counters.copied_bytes,
        } += delivered.len as u64;
        if let Some(slice) = &mut self.slice {
            slice.set_outcome(Ok(delivered.len));
        }
        self.resolver.set(Ok(batch));
    }
}

impl Fetches {
    pub fn new(pool: Arc<Pool>, driver: Weak<dyn Driver>, trace: Option<Arc<Trace>>) -> Self {
        let (pending, deadlines, buffers, tasks) = Default::default();
        let neighbours = Neighbours::new(trace.clone());
        Self {
            pending,
            deadlines,
            buffers,
            pool,
            neighbours,
            tasks,
            driver,
            trace,
            is_closed: false,
        }
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn owners(&self) -> impl Iterator<Item = (FetchId, Rank)> {
        self.pending.iter().map(|(&fetch, it)| (fetch, it.owner))
    }

    pub fn describe(&self, cx: &Context, requester: &Requester, fetch: FetchId) -> Option<Pending> {
        let Unfinished { resolver, owner, task, began_at, .. } = self.pending.get(&fetch)?;
        let state = match task {
            Some(Running::Failing(_)) => "it has failed, and its buffers are about to come back",
            _ => "the bytes have arrived, and this rank is checking or copying them",
        };
        let mut pending = Pending::new(PendingKind::Fetch, *owner, state, cx.now.real - *began_at);
        pending.key = resolver.key().cloned();
        requester.fill_in(cx, fetch, &mut pending);
        Some(pending)
    }

    #[inline]
    pub fn submit(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        mut resolver: Resolver,
        request: &Request,
    ) -> FetchId {
        let (fetch, owner) = (FetchId(cx.next_id()), request.owner);
        let has_destination = resolver.destination.is_some();
        let submitted = self.admit(request);
        if let Err(error) =
            submitted.and_then(|()| requester.submit(cx, fetch, request, has_destination))
        {
            reject(cx, owner, &mut resolver, error);
            return fetch;
        }
        let deadline = request.options.deadline.and_then(|allowed| {
            let at = cx.now.real.checked_add(allowed)?;
            self.deadlines.insert((at, fetch));
            Some(Box::new((at, allowed)))
        });
        let (began_at, slice) =
            (cx.now.real, self.trace.as_ref().and_then(|it| it.fetch(fetch, request)));
        self.pending.insert(
            fetch,
            Unfinished {
                resolver,
                owner,
                has_destination,
                is_stopping: false,
                deadline,
                task: None,
                began_at,
                slice,
                relayed: None,
            },
        );
        fetch
    }

    #[inline]
    fn admit(&mut self, request: &Request) -> Result<()> {
        request.key.check()?;
        request.selection.check()?;
        if let Some(pieces) = request.selection.pieces() {
            request.options.check_len(pieces.len)?;
        }
        if self.is_closed {
            return Err(closing());
        }
        if self.pending.len() >= MAX_FETCHES {
            let message = format!("{MAX_FETCHES} fetches are unfinished, which is the limit");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        headroom::take(0)?;
        table::reserve(&mut self.pending)
    }

    #[inline]
    fn take(&mut self, fetch: FetchId) -> Option<Unfinished> {
        let mut pending = self.pending.remove(&fetch)?;
        if let Some(deadline) = pending.deadline.take() {
            self.deadlines.remove(&(deadline.0, fetch));
        }
        Some(pending)
    }

    /// Nobody waits for the fetch any more.
    pub fn forget(&mut self, fetch: FetchId) {
        self.take(fetch);
    }

    /// Ends a fetch that the protocol has forgotten.
    pub fn fail(&mut self, cx: &mut Context, fetch: FetchId, error: Error) {
        let Some(mut pending) = self.take(fetch) else { return };
        let (error, has_begun) = match pending.task.take() {
            None => (error, pending.is_stopping),
            Some(Running::Preparing(_, task)) => (error, task.recall().is_none()),
            Some(Running::Delivering(task)) => (error, task.recall().is_none()),
            Some(Running::Failing(earlier)) => (earlier, true),
        };
        if has_begun && pending.has_destination && !self.is_closed {
            self.pending
                .insert(fetch, Unfinished { task: Some(Running::Failing(error)), ..pending });
        } else {
            pending.reject(cx, error);
        }
    }

    /// Fails every fetch from now on.
    pub fn refuse_all(&mut self, cx: &mut Context) {
        self.is_closed = true;
        self.neighbours.remove(&mut cx.ledger, |_, _| true);
    }

    /// Has later fetches from `owner` look in its index first.
    pub fn use_index(&mut self, cx: &mut Context, owner: Rank, index: Reader) {
        if !self.is_closed {
            self.neighbours.add(&mut cx.ledger, owner, index, self.pool.clone());
        }
    }

    pub fn fail_all(&mut self, cx: &mut Context, error: &Error) {
        let mut fetches = Vec::from_iter(self.pending.keys().copied());
        fetches.sort_unstable();
        fetches.into_iter().for_each(|fetch| self.fail(cx, fetch, error.clone()));
    }

    /// Fails every fetch without trusting any other state, after a panic.
    pub fn abort(&mut self, error: &Error) {
        self.pending.drain().for_each(|(_, mut it)| it.resolver.set(Err(error.clone())));
        self.tasks.clear();
        self.neighbours.remove(&mut Default::default(), |_, _| true);
    }

    /// The earliest deadline, in real time.
    #[inline]
    pub fn next_deadline(&self) -> Option<(Duration, FetchId)> {
        self.deadlines.first().copied()
    }

    /// The owner of a fetch that has a deadline, and the time that it was allowed.
    pub fn allowance(&self, fetch: FetchId) -> (Rank, Duration) {
        let pending = &self.pending[&fetch];
        (pending.owner, pending.deadline.as_ref().expect("it has one").1)
    }

    pub fn provide_buffer(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        (fetch, attempt): (FetchId, RequestId),
        len: usize,
        copied_below: usize,
    ) {
        let Some(pending) = self.pending.get_mut(&fetch) else { return };
        let (owner, destination) = (pending.owner, pending.resolver.destination.take());
        let listed = self.neighbours.get(owner).and_then(|neighbour| {
            let request = requester.offered(owner, attempt).filter(|it| neighbour.index.has(it))?;
            Some(Box::new((neighbour, request)))
        });
        let may_reuse = destination.is_none() && listed.is_none();
        let is_slow = listed.is_some()
            || self.pool.registrars().register_landings()
            || destination.as_ref().is_some_and(|it| it.buffer_count() > QUICK_PIECES);
        let landing = match may_reuse.then(|| Landing::reuse(&self.pool, len)).flatten() {
            Some(warm) => Ok(warm),
            None if !is_slow => prepare(&self.pool, destination, len, copied_below),
            None => {
                let (task, destination) = TaskHandle::new(destination);
                pending.task = Some(Running::Preparing(attempt, task));
                let work = Work::Prepare { fetch, attempt, destination, copied_below, listed };
                return self.tasks.push(Task { peer: owner, len, pool: self.pool.clone(), work });
            }
        };
        self.use_buffer(cx, requester, (owner, fetch, attempt), landing);
    }

    pub fn on_prepared(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        (fetch, attempt): (FetchId, RequestId),
        landing: Result<Landing>,
    ) {
        let Some(pending) = self.pending.get_mut(&fetch) else { return };
        match pending.task.take() {
            Some(Running::Preparing(awaited, _)) if awaited == attempt => {
                let owner = pending.owner;
                self.use_buffer(cx, requester, (owner, fetch, attempt), landing);
            }
            Some(Running::Failing(error)) => {
                drop(landing);
                self.fail(cx, fetch, error);
            }
            // The fetch has started over since.
            other => pending.task = other,
        }
    }

    fn use_buffer(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        (owner, fetch, attempt): (Rank, FetchId, RequestId),
        landing: Result<Landing>,
    ) {
        match landing {
            Ok(landing) => {
                let boundaries = landing.boundaries();
                self.buffers.insert(attempt, landing);
                requester.on_buffer(cx, owner, attempt, boundaries);
            }
            Err(error) => {
                requester.cancel(cx, owner, fetch);
                self.fail(cx, fetch, error);
            }
        }
    }

    #[inline]
    pub fn chunk(&self, attempt: RequestId, range: std::ops::Range<usize>, rail: usize) -> Chunk {
        self.buffers[&attempt].chunk(range, rail)
    }

    pub fn on_stopping(&mut self, fetch: FetchId) {
        self.pending.entry(fetch).and_modify(|pending| pending.is_stopping = true);
    }

    /// If the fetch goes on, it has the caller's buffers again for its next attempt.
    pub fn free_buffer(&mut self, cx: &mut Context, fetch: FetchId, attempt: RequestId) {
        let landed = self.buffers.remove(&attempt).and_then(Landing::finish);
        let Some(pending) = self.pending.get_mut(&fetch) else { return };
        if let Some(Landed::Destination(destination, _)) = landed {
            (pending.resolver.destination, pending.is_stopping) = (Some(destination), false);
            if let Some(Running::Failing(error)) = pending.task.take() {
                self.fail(cx, fetch, error);
            }
        } else if !pending.has_destination {
            pending
                .task
                .take_if(|task| matches!(task, Running::Preparing(it, _) if *it == attempt));
        }
    }

    /// What the reads of an attempt have brought.
    pub fn take_bytes(&mut self, attempt: RequestId) -> Bytes {
        let landing = self.buffers.remove(&attempt).expect("an attempt that has read has a buffer");
        let len = landing.len();
        match landing.finish().expect("a NIC drops each chunk before it reports it") {
            Landed::Batch(batch) => Bytes::Final(batch),
            Landed::Destination(destination, rest) => Bytes::InPlace { destination, len, rest },
        }
    }

    /// See [`Relaying::Brought`](crate::protocol::action::Relaying::Brought).
    pub fn note_relayed(
        &mut self,
        fetch: FetchId,
        len: usize,
        again: Option<Request>,
        hold: Option<FetchId>,
    ) {
        let hold = again.as_ref().zip(hold);
        let _hold =
            hold.map(|(it, hold)| Deferred::new(CancelOnDrop(self.driver.clone(), it.owner, hold)));
        if let Some(pending) = self.pending.get_mut(&fetch).filter(|_| len > 0) {
            pending.relayed = Some(Box::new(Relayed { len, again, _hold }));
        }
    }

    /// Hands over what a task has checked, or starts over if that was a relay's damaged bytes.
    pub fn on_checked(
        &mut self,
        cx: &mut Context,
        requester: &mut Requester,
        fetch: FetchId,
        mut delivered: Delivered,
    ) {
        let unfilled = delivered.unfilled.take();
        if delivered.result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Checksum)
            && let Some(pending) = self.pending.get_mut(&fetch)
            && let (Some(Running::Delivering(_)), Some(relayed)) =
                (&pending.task, &mut pending.relayed)
            && let Some(request) = relayed.again.take()
        {
            (relayed.len, pending.task, pending.resolver.destination) = (0, None, unfilled);
            cx.ledger.of(pending.owner).retries += 1;
            let submitted = requester.submit(cx, fetch, &request, pending.has_destination);
            return submitted.unwrap_or_else(|error| self.fail(cx, fetch, error));
        }
        drop(unfilled);
        self.on_delivered(cx, fetch, delivered);
    }

    /// `batch` has the offer's range.
    #[inline(always)]
    pub fn deliver_offer(&mut self, cx: &mut Context, offer: Accepted, batch: Batch, path: Path) {
        let Accepted { fetch, meta, checksum, pieces, .. } = offer;
        let Entry::Occupied(mut entry) = self.pending.entry(fetch) else { return };
        let pending = entry.get_mut();
        // A rank's own whole batch is the very memory that it published, aligned or not.
        let is_own = pending.owner == cx.rank && batch.len() as u64 == meta.size;
        let is_final =
            pieces.is_none() && !pending.has_destination && (batch.is_aligned() || is_own);
        if is_final && checksum.is_none() {
            let (len, result) = (batch.len(), Ok(batch.with_meta(meta)));
            return entry.remove().resolve(
                cx,
                &mut self.deadlines,
                fetch,
                Delivered { result, path, len, unfilled: None },
            );
        }
        let checksums = Vec::from_iter(checksum.map(|sum| (0..batch.len(), sum)));
        let bytes = match is_final {
            true => Bytes::Final(batch),
            false => Bytes::ToCopy { from: batch, pieces, to: pending.resolver.destination.take() },
        };
        self.deliver(cx, fetch, Arrived { bytes, meta, path, checksums });
    }

    pub fn deliver_hold(&mut self, cx: &mut Context, fetch: FetchId, meta: Meta) {
        if let Some(Unfinished { owner, resolver, .. }) = self.pending.get_mut(&fetch) {
            let owner = *owner;
            resolver.destination.iter_mut().for_each(|destination| destination.set_filled(0));
            let held = Batch::default().with_guard(CancelOnDrop(self.driver.clone(), owner, fetch));
            let result = Ok(held.with_meta(meta));
            self.on_delivered(
                cx,
                fetch,
                Delivered { result, path: Path::Copied, len: 0, unfilled: None },
            );
        }
    }

    /// Resolves the fetch now if that is quick, and otherwise through a task.
    pub fn deliver(&mut self, cx: &mut Context, fetch: FetchId, arrived: Arrived) {
        if arrived.is_quick() {
            let delivered = arrived.deliver(&self.pool, || true);
            return self.on_delivered(cx, fetch, delivered);
        }
        let Some(pending) = self.pending.get_mut(&fetch) else { return };
        let len = arrived.len().max(arrived.checksums.last().map_or(0, |(range, _)| range.end));
        let (task, arrived) = TaskHandle::new(arrived);
        pending.task = Some(Running::Delivering(task));
        let work = Work::Deliver { fetch, arrived };
        self.tasks.push(Task { peer: pending.owner, len, pool: self.pool.clone(), work });
    }

    #[inline]
    pub fn on_delivered(&mut self, cx: &mut Context, fetch: FetchId, delivered: Delivered) {
        if let Some(mut pending) = self.pending.remove(&fetch) {
            pending.resolve(cx, &mut self.deadlines, fetch, delivered);
        }
    }

    /// Frees what a burst of fetches has left in the tables.
    pub fn shrink(&mut self) {
        table::shrink(&mut self.pending);
        table::shrink(&mut self.buffers);
    }

    #[cfg(feature = "testing")]
    pub fn census(&self) -> [(&'static str, usize); 2] {
        [("futures", self.pending.len() + self.deadlines.len()), ("buffers", self.buffers.len())]
    }
}
