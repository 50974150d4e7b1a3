//! Many batches in order, with the next ones in flight under a byte budget.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::pump::{Plan, Pump, Step};
use super::source::{MAX_RESTARTS, probe, try_collect};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Fetch;
use crate::memory::Batch;
use crate::request::{Options, Request};
use crate::transport::Transport;

/// Sizes are asked for in groups of this many, at most two groups ahead of the fetches.
const PROBE_GROUP: usize = 32;
/// Bounds the bookkeeping for tiny batches, which the budget does not.
const MAX_STARTED: usize = 256;

impl dyn Transport {
    /// Starts fetching `requests` in order, as far ahead as `budget` bytes allow.
    ///
    /// A request's `deadline` applies to learning its size, and again to fetching it. Time spent
    /// waiting for room in the budget does not count. If the list of requests does not fit in
    /// memory, the only result is [`OutOfMemory`](ErrorKind::OutOfMemory).
    pub fn prefetch(
        self: &Arc<Self>,
        requests: impl IntoIterator<Item = Request>,
        budget: u64,
    ) -> Prefetch {
        let items = requests.into_iter().map(|request| Item { request, restarts: 0 });
        let (left, queued, refusal) = match try_collect(items, "requests") {
            Ok(items) => (items.len(), items.into(), None),
            Err(error) => (1, VecDeque::new(), Some(error)),
        };
        let pipeline = Pipeline {
            transport: self.clone(),
            budget,
            used: Arc::default(),
            demanded: false,
            queued,
            sizing: VecDeque::new(),
            started: VecDeque::new(),
        };
        Prefetch { pump: Pump::start(pipeline), left, refusal }
    }
}

/// One result for each request, in order, as a blocking [`Iterator`] or an async stream.
///
/// The budget counts batches that are in flight, waiting, or delivered and not yet dropped, so
/// dropping one starts the next. A batch larger than the budget goes alone. If the consumer asks
/// for a batch while those that it kept leave no room, that one batch is fetched anyway.
///
/// A request that fails gives its error in its place, and the rest go on. A prefetch keeps its
/// transport open. Dropping it cancels the rest.
#[must_use = "dropping a prefetch cancels it"]
pub struct Prefetch {
    pump: Pump<Pipeline>,
    left: usize,
    /// Why no request was taken.
    refusal: Option<Error>,
}

impl Prefetch {
    /// Asks for the next result, blocks for at most `timeout`, and says whether
    /// [`next`](Iterator::next) would return at once.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.pump.wait_timeout(timeout)
    }

    /// Like [`wait_timeout`](Self::wait_timeout), but wakes the context's waker instead of blocking.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.pump.poll_ready(context)
    }
}

impl Iterator for Prefetch {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        if let Some(error) = self.refusal.take() {
            return Some(Err(error));
        }
        self.pump.wait();
        self.pump.take(|pipeline| pipeline.pop().transpose()).transpose()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Prefetch {}

impl futures_core::Stream for Prefetch {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_ready(context).map(|()| self.next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        Iterator::size_hint(self)
    }
}

impl fmt::Debug for Prefetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetch").field("left", &self.left).finish()
    }
}

/// A batch's share of the budget. Giving it back advances the pipeline.
struct Charge {
    len: u64,
    used: Arc<AtomicU64>,
    waker: Waker,
}

impl Charge {
    fn reduce_to(&mut self, len: u64) {
        if len < self.len {
            self.used.fetch_sub(self.len - len, Ordering::SeqCst);
            self.len = len;
            self.waker.wake_by_ref();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.reduce_to(0);
    }
}

struct Item {
    request: Request,
    /// How often the batch had changed by the time that it was fetched.
    restarts: u32,
}

impl Item {
    /// Whether its probe holds the generation. A version that was waited for must not go before it
    /// is fetched, and a batch that has outgrown one plan must not outgrow the next.
    fn is_held(&self) -> bool {
        let Options { version, min_version, .. } = self.request.options;
        self.restarts > 0 || version.or(min_version).is_some()
    }
}

struct Started {
    item: Item,
    fetch: Step,
    charge: Charge,
    /// The answer to the probe, until the fetch ends. It may be a hold.
    probed: Option<Batch>,
}

/// Each item moves from `queued` through `sizing` to `started`, and none overtakes another.
struct Pipeline {
    transport: Arc<dyn Transport>,
    budget: u64,
    used: Arc<AtomicU64>,
    /// The consumer is waiting for the first item.
    demanded: bool,
    queued: VecDeque<Item>,
    sizing: VecDeque<(Item, Step)>,
    started: VecDeque<Started>,
}

impl Pipeline {
    fn pop(&mut self) -> Option<Result<Batch>> {
        self.demanded = false;
        let Started { fetch, charge, .. } = self.started.pop_front()?;
        Some(fetch.into_result()?.map(|batch| batch.with_guard(charge)))
    }

    fn ask_sizes(&mut self) {
        if self.sizing.len() > PROBE_GROUP || self.queued.is_empty() {
            return;
        }
        let items: Vec<_> = self.queued.drain(..self.queued.len().min(PROBE_GROUP)).collect();
        let probes = items.iter().map(|item| match item.is_held() {
            false => probe(&item.request),
            true => probe(&item.request).hold(),
        });
        let probes = self.transport.fetch_many(probes.collect());
        self.sizing.extend(items.into_iter().zip(probes.into_iter().map(Step::from)));
    }

    /// Moves the next item on to `started` if its size is known and there is room, and says so.
    fn start_next(&mut self, waker: &Waker) -> Option<()> {
        let (item, probe) = self.sizing.front_mut().filter(|_| self.started.len() < MAX_STARTED)?;
        let probed = probe.poll(waker)?.clone();
        let planned = probed.and_then(|it| Ok((item.request.len_in(it.meta().size)?, it)));
        let len = planned.as_ref().map_or(0, |(len, _)| *len);
        let used = self.used.load(Ordering::SeqCst);
        let fits = used == 0 || used.saturating_add(len) <= self.budget;
        if !(fits || self.demanded && self.started.is_empty()) {
            return None;
        }
        let (item, _) = self.sizing.pop_front()?;
        self.used.fetch_add(len, Ordering::SeqCst);
        let charge = Charge { len, used: self.used.clone(), waker: waker.clone() };
        let (fetch, probed) = match planned {
            Ok((_, probed)) => {
                let mut request = item.request.clone().max_len(len);
                request.options.is_one_of_many = true;
                if item.is_held() {
                    request = request.generation(probed.meta().generation);
                }
                (self.transport.fetch(request).into(), Some(probed))
            }
            Err(error) => (Step::Done(Err(error)), None),
        };
        self.started.push_back(Started { item, fetch, charge, probed });
        Some(())
    }

    /// Settles the fetches that have ended, and finds one whose batch changed after its probe.
    fn find_outdated(&mut self, waker: &Waker) -> Option<usize> {
        for (at, started) in self.started.iter_mut().enumerate() {
            let result = started.fetch.poll(waker)?;
            if started.probed.take().is_none() {
                continue;
            }
            let outdated = result.as_ref().is_err_and(|error| match error.kind() {
                ErrorKind::TooLarge => true,
                ErrorKind::Changed => started.item.request.options.generation.is_none(),
                _ => false,
            });
            if outdated && started.item.restarts < MAX_RESTARTS {
                return Some(at);
            }
            started.charge.reduce_to(result.as_ref().map_or(0, |batch| batch.len() as u64));
        }
        None
    }

    /// Plans the item `at` again, and those behind it, whose share of the budget it may need.
    fn restart_from(&mut self, at: usize) {
        self.started[at].item.restarts += 1;
        let started = self.started.drain(at..).map(|started| started.item);
        let items = started.chain(self.sizing.drain(..).map(|(item, _)| item));
        items.rev().for_each(|item| self.queued.push_front(item));
    }
}

impl Plan for Pipeline {
    fn advance(&mut self, waker: &Waker) {
        loop {
            self.ask_sizes();
            if self.start_next(waker).is_none() {
                let Some(at) = self.find_outdated(waker) else { return };
                self.restart_from(at);
            }
        }
    }

    fn demand(&mut self) {
        self.demanded = true;
    }

    fn awaited(&self) -> Option<&Arc<Fetch>> {
        match self.started.front() {
            Some(started) => started.fetch.running(),
            None => self.sizing.front()?.1.running(),
        }
    }
}
