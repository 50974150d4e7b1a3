//! The indexes of the owners on this host, which callers read without the engine's lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use rustc_hash::FxHashMap;

use super::task::QUICK_COPY;
use crate::fetch::{Fetch, FetchId};
use crate::index::Reader;
use crate::key::Rank;
use crate::memory::{Pool, SHORT_BELOW};
use crate::protocol::Ledger;
use crate::request::Request;
use crate::trace::Trace;

/// The fetches and bytes that the ledger has yet to count, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Uncounted {
    fetches: AtomicU64,
    bytes: AtomicU64,
}

pub(super) struct Neighbour {
    pub index: Reader,
    pool: Arc<Pool>,
    /// Threads take different ones, as far as they go.
    uncounted: [Uncounted; 16],
}

static THREADS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static THREAD: usize = THREADS.fetch_add(1, Relaxed) as usize;
}

/// Only the engine changes it.
pub(crate) struct Neighbours {
    all: ArcSwap<FxHashMap<Rank, Arc<Neighbour>>>,
    trace: Option<Arc<Trace>>,
    /// The id of the last fetch that was traced. The engine's ids never get this high.
    traced: AtomicU64,
}

impl Neighbours {
    pub(super) fn new(trace: Option<Arc<Trace>>) -> Arc<Self> {
        Arc::new(Self { all: ArcSwap::default(), trace, traced: AtomicU64::new(1 << 63) })
    }

    /// A fetch that has already ended, or `None` if the owner must be asked.
    #[inline]
    pub fn fetch(&self, request: &mut Request) -> Option<Fetch> {
        let all = self.all.load();
        let Neighbour { index, pool, uncounted } = &**all.get(&request.owner)?;
        // A stream counts on the owner getting its hold before it gets any later piece.
        request.options.generation.is_none().then_some(())?;
        let trace = self.trace.as_ref().filter(|_| index.has(request));
        let slice =
            trace.and_then(|it| it.fetch(FetchId(self.traced.fetch_add(1, Relaxed)), request));
        request.limit_to_destination();
        let mut destination = request.destination.take();
        let most = if request.options.is_one_of_many { QUICK_COPY } else { SHORT_BELOW };
        let Some((batch, len)) = index.fetch(request, most, destination.as_mut(), pool) else {
            request.destination = destination;
            return None;
        };
        drop(destination);
        let Uncounted { fetches, bytes } = &uncounted[THREAD.with(|it| it % uncounted.len())];
        fetches.fetch_add(1, Relaxed);
        bytes.fetch_add(len as u64, Relaxed);
        slice.into_iter().for_each(|mut slice| slice.set_outcome(Ok(len)));
        Some(Fetch::ended(request.owner, batch))
    }

    pub(super) fn get(&self, rank: Rank) -> Option<Arc<Neighbour>> {
        self.all.load().get(&rank).cloned()
    }

    pub(super) fn add(&self, ledger: &mut Ledger, rank: Rank, index: Reader, pool: Arc<Pool>) {
        let neighbour = Arc::new(Neighbour { index, pool, uncounted: Default::default() });
        self.change(ledger, |all| _ = all.insert(rank, neighbour));
    }

    /// Forgets those that are `unwanted`.
    pub(super) fn remove(&self, ledger: &mut Ledger, unwanted: impl Fn(Rank, &Reader) -> bool) {
        if self.all.load().iter().any(|(&rank, it)| unwanted(rank, &it.index)) {
            self.change(ledger, |all| all.retain(|&rank, it| !unwanted(rank, &it.index)));
        }
    }

    fn change(
        &self,
        ledger: &mut Ledger,
        change: impl FnOnce(&mut FxHashMap<Rank, Arc<Neighbour>>),
    ) {
        self.count_in(ledger);
        let mut all = FxHashMap::clone(&self.all.load());
        change(&mut all);
        // The last reader of a dead owner's arena frees its pages.
        drop(crate::memory::Deferred::new(self.all.swap(Arc::new(all))));
    }

    /// Moves the counts to `ledger`.
    pub(super) fn count_in(&self, ledger: &mut Ledger) {
        for (&rank, it) in self.all.load().iter() {
            let counters = ledger.of(rank);
            for Uncounted { fetches, bytes } in &it.uncounted {
                counters.fetches += fetches.swap(0, Relaxed);
                counters.copied_bytes += bytes.swap(0, Relaxed);
            }
        }
    }
}
