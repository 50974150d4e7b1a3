//! A whole backend that uses only the public API and wraps none of ours, under the conformance
//! suite. Its ranks are in one process, and keep all their state under one lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use batch_transport::testing::conformance::Suite;
use batch_transport::*;

/// Every rank that has been opened, by its address.
static RANKS: Mutex<Vec<State>> = Mutex::new(Vec::new());
static CHANGED: Condvar = Condvar::new();

#[derive(Default)]
struct State {
    /// The addresses of the job's ranks, and of those that this one is connected to.
    job: Vec<usize>,
    peers: HashMap<Rank, usize>,
    /// Each key's versions, oldest first, and the version at which a key was removed.
    store: BTreeMap<Key, Vec<Batch>>,
    removed: HashMap<Key, u64>,
    holds: HashMap<u64, Batch>,
    fetches: BTreeMap<u64, Unfinished>,
    barriers: Vec<Option<Resolver>>,
    last_id: u64,
    stats: Stats,
    is_closing: bool,
    is_closed: bool,
}

struct Unfinished {
    request: Request,
    resolver: Resolver,
    owner: Option<usize>,
    began: Instant,
}

/// Work that may call back into the backend, and so runs without the lock.
type Later = Vec<Box<dyn FnOnce()>>;

/// Changes the ranks' state, and then ends every fetch and barrier that can end.
fn change<R>(work: impl FnOnce(&mut Vec<State>) -> R) -> R {
    let (mut ranks, mut later) = (RANKS.lock().unwrap(), Later::new());
    let result = work(&mut ranks);
    for me in 0..ranks.len() {
        serve(&mut ranks, me, &mut later);
        pass_barriers(&mut ranks, me, &mut later);
    }
    drop(ranks);
    CHANGED.notify_all();
    later.into_iter().for_each(|work| work());
    result
}

fn error(kind: ErrorKind) -> Error {
    Error::new(kind, format!("{kind:?}"))
}

/// The batch that a fetch gets, or `None` while it must wait.
fn look_up(ranks: &[State], me: usize, fetch: &Unfinished) -> Result<Option<Batch>> {
    let Request { key, options, .. } = &fetch.request;
    key.check()?;
    if ranks[me].is_closing {
        return Err(error(ErrorKind::Closing));
    }
    let owner = &ranks[fetch.owner.ok_or(error(ErrorKind::UnknownRank))?];
    if owner.is_closed || ranks[me].peers.get(&fetch.request.owner) != fetch.owner.as_ref() {
        return Err(error(ErrorKind::PeerLost));
    }
    let versions = owner.store.get(key).map_or(&[][..], Vec::as_slice);
    let version_of = |batch: &Batch| batch.meta().version;
    let found = match (options.generation, options.version, options.min_version) {
        (Some(wanted), ..) => {
            let mut all = versions.iter().chain(owner.holds.values());
            Some(all.find(|it| it.meta().generation == wanted).ok_or(error(ErrorKind::Changed))?)
        }
        (_, Some(wanted), _) => {
            let found = versions.iter().find(|it| version_of(it) == wanted);
            let reached = versions.last().map(version_of).or(owner.removed.get(key).copied());
            if found.is_none() && reached >= Some(wanted) {
                return Err(error(ErrorKind::Changed));
            }
            found
        }
        (.., Some(least)) => versions.last().filter(|it| version_of(it) >= least),
        _ => Some(versions.last().ok_or(error(ErrorKind::NotFound))?),
    };
    match found {
        None if owner.is_closing => Err(error(ErrorKind::Closing)),
        None if options.deadline.is_some_and(|it| fetch.began.elapsed() >= it) => {
            Err(error(ErrorKind::Timeout))
        }
        found => Ok(found.cloned()),
    }
}

fn serve(ranks: &mut [State], me: usize, later: &mut Later) {
    for (id, fetch) in std::mem::take(&mut ranks[me].fetches) {
        let Some(found) = look_up(ranks, me, &fetch).transpose() else {
            ranks[me].fetches.insert(id, fetch);
            continue;
        };
        let Unfinished { request, resolver, owner, .. } = fetch;
        let found = found.and_then(|batch| Ok((request.len_in(batch.len() as u64)?, batch)));
        let counted = match &found {
            Ok((len, _)) => Counters { fetches: 1, copied_bytes: *len, ..Counters::default() },
            Err(_) => Counters { errors: 1, ..Counters::default() },
        };
        ranks[me].stats.total += counted;
        *ranks[me].stats.peers.entry(request.owner).or_default() += counted;
        let mut hold = None;
        if let (Ok((len, batch)), Some(owner)) = (&found, owner) {
            let state = &mut ranks[owner];
            (state.stats.total.served_bytes, state.last_id) =
                (state.stats.total.served_bytes + len, state.last_id + 1);
            if request.options.hold {
                state.holds.insert(state.last_id, batch.clone());
                hold = Some(Hold { owner, id: state.last_id });
            }
        }
        later.push(Box::new(move || match found {
            Ok((len, batch)) => deliver(&request, resolver, &batch, len as usize, hold),
            Err(error) => resolver.resolve(Err(error)),
        }));
    }
}

fn deliver(
    request: &Request,
    mut resolver: Resolver,
    batch: &Batch,
    len: usize,
    hold: Option<Hold>,
) {
    let ranges = request.selection.ranges_in(batch.len() as u64).unwrap();
    let pieces = ranges.map(|range| &batch[range.start as usize..range.end as usize]);
    if let Some(mut destination) = resolver.take_destination() {
        let mut offset = 0;
        for mut piece in pieces {
            let range = offset..offset + piece.len();
            offset = range.end;
            for buffer in destination.buffers(range) {
                buffer.copy_from_slice(piece.split_off(..buffer.len()).unwrap());
            }
        }
        return resolver.resolve_in_place(destination, len, batch.meta());
    }
    let pieces = Vec::from_iter(pieces);
    let is_whole = pieces.len() == 1 && len == batch.len();
    let bytes = if is_whole && hold.is_none() {
        Ok(batch.clone())
    } else {
        Batch::copy_from(&pieces.concat())
    };
    resolver.resolve(bytes.map(|bytes| bytes.with_guard(hold).with_meta(batch.meta())));
}

struct Hold {
    owner: usize,
    id: u64,
}

impl Drop for Hold {
    fn drop(&mut self) {
        change(|ranks| ranks[self.owner].holds.remove(&self.id));
    }
}

fn pass_barriers(ranks: &mut [State], me: usize, later: &mut Later) {
    for number in (0..ranks[me].barriers.len()).rev() {
        let members = (0..).map(Rank).zip(ranks[me].job.iter().map(|&at| &ranks[at]));
        let mut missing = members.filter(|(_, other)| other.barriers.len() <= number).peekable();
        let result = match (missing.peek().is_none(), missing.find(|(_, other)| other.is_closing)) {
            _ if ranks[me].is_closing => Err(error(ErrorKind::Closing)),
            (true, _) => Ok(Batch::default()),
            (_, Some((rank, other))) if other.is_closed => {
                Err(error(ErrorKind::PeerLost).with_peer(rank))
            }
            (_, Some((rank, _))) => Err(error(ErrorKind::Closing).with_peer(rank)),
            (false, None) => continue,
        };
        let Some(resolver) = ranks[me].barriers[number].take() else { return };
        later.push(Box::new(|| resolver.resolve(result)));
    }
}

struct Backend {
    me: usize,
    info: Info,
}

/// The number and its complement, so that damage shows.
fn address(at: usize) -> Address {
    Address::from_bytes([at, !at].map(usize::to_le_bytes).concat())
}

fn parse(bytes: &[u8]) -> Result<usize> {
    let at = bytes.first_chunk().map(|&first| usize::from_le_bytes(first));
    at.filter(|&at| address(at).as_bytes() == bytes).ok_or(error(ErrorKind::InvalidInput))
}

fn open_backend(config: Config, mut bootstrap: Bootstrap<'_>) -> Result<Arc<dyn Transport>> {
    let me = change(|ranks| (ranks.len(), ranks.push(State::default())).0);
    let all = bootstrap.exchange(Ok(address(me).as_bytes()), config.bootstrap_timeout)?;
    let job = all.iter().flatten().map(|it| parse(it)).collect::<Result<Vec<_>>>()?;
    change(|ranks| {
        (ranks[me].peers, ranks[me].job) = ((0..).map(Rank).zip(job.clone()).collect(), job)
    });
    let (rank, ranks) = (bootstrap.rank().0, bootstrap.ranks());
    Ok(Arc::new(Backend {
        me,
        info: Info { rank, ranks, backend: config.backend, ..Info::default() },
    }))
}

impl Backend {
    fn own<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        change(|ranks| work(&mut ranks[self.me]))
    }
}

impl State {
    fn remove(&mut self, key: &Key) -> Option<Vec<Batch>> {
        let versions = self.store.remove(key)?;
        self.removed.insert(key.clone(), versions.last()?.meta().version);
        Some(versions)
    }
}

impl Transport for Backend {
    fn info(&self) -> &Info {
        &self.info
    }

    fn address(&self) -> Address {
        address(self.me)
    }

    fn connect(&self, rank: Rank, address: &Address) -> Result<()> {
        parse(address.as_bytes()).map(|at| _ = self.own(|own| own.peers.insert(rank, at)))
    }

    fn disconnect(&self, rank: Rank) {
        self.own(|own| own.peers.remove(&rank));
    }

    fn allocate(&self, len: usize) -> Result<BatchMut> {
        BatchMut::zeroed(len)
    }

    fn publish_with(&self, publication: Publication) -> Result<()> {
        let Publication { key, batch, version, keep, .. } = publication;
        key.check()?;
        let earlier = (keep as usize).checked_sub(1).ok_or(error(ErrorKind::InvalidInput))?;
        let replaced = self.own(|own| {
            (!own.is_closed).then_some(()).ok_or(error(ErrorKind::Closing))?;
            own.last_id += 1;
            let meta = Meta { size: batch.len() as u64, version, generation: own.last_id };
            let versions = own.store.entry(key).or_default();
            let mut replaced =
                versions.split_off(versions.partition_point(|it| it.meta().version < version));
            replaced.extend(versions.drain(..versions.len().saturating_sub(earlier)));
            versions.push(batch.with_meta(meta));
            Ok(replaced)
        });
        replaced.map(drop)
    }

    fn remove_key(&self, key: &Key) -> bool {
        self.own(|own| own.remove(key)).is_some()
    }

    fn keys(&self) -> Vec<Key> {
        self.own(|own| own.store.keys().cloned().collect())
    }

    fn clear(&self) {
        self.keys().iter().for_each(|key| _ = self.remove_key(key));
    }

    fn fetch(&self, mut request: Request) -> Fetch {
        let ((fetch, resolver), me) = (Fetch::pending(&mut request), self.me);
        let id = self.own(|own| {
            let (owner, began) = (own.peers.get(&request.owner).copied(), Instant::now());
            own.last_id += 1;
            own.fetches.insert(own.last_id, Unfinished { request, resolver, owner, began });
            own.last_id
        });
        fetch.on_cancel(move || drop(change(|ranks| ranks[me].fetches.remove(&id))))
    }

    fn barrier(&self) -> Barrier {
        let (barrier, resolver) = Barrier::pending();
        let refused = self.own(|own| match own.is_closing {
            true => Some(resolver),
            false => (None, own.barriers.push(Some(resolver))).0,
        });
        refused.into_iter().for_each(|it| it.resolve(Err(error(ErrorKind::Closing))));
        barrier
    }

    fn stats(&self) -> Stats {
        self.own(|own| {
            let mut stats = Stats { in_flight: own.fetches.len() as u64, ..own.stats.clone() };
            for batch in own.store.values().flatten() {
                (stats.batches, stats.stored_bytes) =
                    (stats.batches + 1, stats.stored_bytes + batch.len() as u64);
            }
            for batch in own.holds.values() {
                stats.total +=
                    Counters { pins: 1, pinned_bytes: batch.len() as u64, ..Counters::default() };
            }
            stats
        })
    }

    fn shutdown(&self) -> Result<()> {
        self.own(|own| own.is_closing = true);
        let must_serve = |ranks: &mut Vec<State>| {
            !ranks[self.me].is_closed && ranks[self.me].job.iter().any(|&at| !ranks[at].is_closing)
        };
        drop(CHANGED.wait_while(RANKS.lock().unwrap(), must_serve));
        self.close();
        Ok(())
    }

    fn close(&self) {
        self.own(|own| (own.is_closing, own.is_closed) = (true, true));
        self.clear();
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.close();
    }
}

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    register_backend("outside", open_backend).unwrap();
    // Notices the deadlines that pass.
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_millis(5));
            change(|_| ());
        }
    });
    Config { backend: "outside".into(), ..Config::default() }
});

conformance_tests!(Suite::new(CONFIG.clone()));
