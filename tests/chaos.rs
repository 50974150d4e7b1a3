//! Eight processes publish, replace, remove, fetch and drop, and relay to each other, while they are stopped, killed and
//! restarted. `ci/chaos` runs it.
//!
//! `BT_TEST_SECONDS` is the duration, `BT_TEST_SEED` fixes the choices, and `BT_TEST_PROVIDER`
//! names a provider, or the backend `socket` or `auto`.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use batch_transport::testing::pattern;
use batch_transport::{BatchMut, ErrorKind, Meta, Request, Result, Transport};
use fastrand::Rng;
use support::*;

const RANKS: u32 = 8;
/// Ranks below this are stopped but never killed, so that a leak in them has time to show.
const SURVIVORS: u32 = 2;
const KEYS: u64 = 6;
const LARGEST: u64 = 8 * MIB;
const WORKERS: u64 = 3;
const TERMS: &str = "timeout=1500ms lease=600ms pool_idle=500ms chunk=256KiB relay=on";
/// Each worker rests this long on average, which keeps the whole job well under one core.
const PACE_MS: u64 = 40;

/// This often, one worker of each rank fetches the same batch, so that they relay it.
const BROADCAST_MS: u64 = 400;
const BROADCAST_KEY: u64 = KEYS + 1;

static VERIFIED: AtomicU64 = AtomicU64::new(0);
static FAILED: AtomicU64 = AtomicU64::new(0);
/// Nonzero tells the workers to stop.
static IS_OVER: AtomicU64 = AtomicU64::new(0);

type Workers = Vec<std::thread::JoinHandle<()>>;

/// A batch's version is the seed of its content. It says whose batch it is, and its length.
fn version(owner: u32, key: u64, rng: &mut Rng) -> u64 {
    let most = [100, 100 * KIB, MIB, MIB, LARGEST][rng.usize(..5)];
    let len = if key == BROADCAST_KEY { rng.u64(LARGEST / 2..=LARGEST) } else { rng.u64(..=most) };
    u64::from(owner) << 60 | key << 56 | rng.u64(..1 << 32) << 24 | len
}

fn len_of(version: u64) -> u64 {
    version & 0xff_ffff
}

struct Worker {
    transport: Arc<dyn Transport>,
    rng: Rng,
}

impl Worker {
    fn publish(&mut self, key: u64) {
        let version = version(self.transport.rank().0, key, &mut self.rng);
        let len = len_of(version) as usize;
        let batch =
            if self.rng.bool() { self.transport.allocate(len) } else { BatchMut::zeroed(len) };
        let mut batch = batch.unwrap();
        pattern::fill(&mut batch, version, 0);
        self.transport.publish_version(key, version, batch).unwrap();
    }

    fn act(&mut self) {
        let key = self.rng.u64(..KEYS);
        let owner = (self.transport.rank().0 + self.rng.u32(1..RANKS)) % RANKS;
        let request = Request::new(owner, key);
        match self.rng.u32(..100) {
            ..20 => self.publish(key),
            20..22 => _ = self.transport.remove(key),
            22..37 => {
                let dropped = self.transport.fetch(request);
                _ = dropped.wait_timeout(Duration::from_micros(self.rng.u64(..2000)));
            }
            _ => self.count(request),
        }
    }

    /// Waits for the next broadcast by the clock that the ranks share, and takes its part in it.
    fn broadcast(&mut self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        std::thread::sleep(Duration::from_millis(BROADCAST_MS - now % BROADCAST_MS));
        match (now / BROADCAST_MS % u64::from(RANKS)) as u32 {
            owner if owner == self.transport.rank().0 => self.publish(BROADCAST_KEY),
            owner => self.count(Request::new(owner, BROADCAST_KEY)),
        }
    }

    fn count(&mut self, request: Request) {
        match self.fetch(request).map_err(|error| (error.kind(), error)) {
            Ok(()) => _ = VERIFIED.fetch_add(1, Relaxed),
            Err((ErrorKind::NotFound | ErrorKind::OutOfRange, _)) => {}
            Err((ErrorKind::Timeout | ErrorKind::PeerLost | ErrorKind::Changed, _)) => {
                FAILED.fetch_add(1, Relaxed);
            }
            Err((_, error)) => panic!("{error:?}"),
        }
    }

    /// Fetches in one of the ways that there are, and checks every byte.
    fn fetch(&mut self, request: Request) -> Result<()> {
        let (owner, key) = (u64::from(request.owner.0), request.key.clone());
        let check = |bytes: &[u8], meta: Meta, offset: u64| {
            let Meta { version, size, .. } = meta;
            assert_eq!((version >> 60, (version >> 56 & 15).into()), (owner, key.clone()));
            assert_eq!(size, len_of(version));
            pattern::verify(bytes, version, offset).expect("wrong bytes");
            bytes.len() as u64
        };
        match self.rng.u32(..8) {
            0 => {
                // glibc would keep a vector's pages in this thread's heap, which looks like a leak.
                let buffer = BatchMut::zeroed(LARGEST as usize)?;
                let filled = self.transport.fetch_into(request, buffer).wait()?;
                assert_eq!(check(&filled.buffer[..filled.len], filled.meta, 0), filled.meta.size);
            }
            1 | 2 => {
                let size = self.transport.size_of(request.owner, &request.key)?;
                let ranges = [(); 3].map(|()| {
                    let start = self.rng.u64(..=size);
                    start..self.rng.u64(start..=size)
                });
                let parts = self.transport.fetch_ranges(request, ranges.clone()).wait()?;
                for (part, range) in parts.iter().zip(ranges) {
                    assert_eq!(check(part, parts[0].meta(), range.start), range.end - range.start);
                }
            }
            3 | 4 => {
                let mut stream = self.transport.stream_with(request, 300_000);
                let (meta, mut offset) = (stream.meta()?, 0);
                while let Some(piece) = stream.next_piece()? {
                    offset += check(&piece, meta, offset);
                    std::thread::sleep(Duration::from_millis(2));
                }
                assert_eq!(offset, meta.size);
            }
            way => {
                let request = if way == 5 { request.checksum() } else { request };
                let batch = self.transport.fetch(request).wait()?;
                assert_eq!(check(&batch, batch.meta(), 0), batch.meta().size);
            }
        }
        Ok(())
    }
}

fn start_workers(rank: &mut Local, seed: u64) {
    IS_OVER.store(0, Relaxed);
    let start = |number| {
        let mut worker = Worker { transport: Arc::clone(rank), rng: Rng::with_seed(seed ^ number) };
        match number {
            WORKERS => worker.publish(BROADCAST_KEY),
            _ => (number..KEYS).step_by(WORKERS as usize).for_each(|key| worker.publish(key)),
        }
        std::thread::spawn(move || {
            while IS_OVER.load(Relaxed) == 0 {
                if number == WORKERS {
                    worker.broadcast()
                } else {
                    worker.act()
                }
                std::thread::sleep(Duration::from_millis(worker.rng.u64(..2 * PACE_MS)));
            }
        })
    };
    let workers: Workers = (0..=WORKERS).map(start).collect();
    rank.keep(workers);
}

/// Passes on any worker's panic, and takes the counts of verified and failed fetches.
fn report(rank: &mut Local) -> (u64, u64) {
    let workers: Workers = rank.take();
    let is_over = IS_OVER.load(Relaxed) != 0;
    let (ended, running): (Workers, Workers) =
        workers.into_iter().partition(|worker| is_over || worker.is_finished());
    rank.keep(running);
    for worker in ended {
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
    (VERIFIED.swap(0, Relaxed), FAILED.swap(0, Relaxed))
}

struct Job {
    ranks: Vec<Process>,
    rng: Rng,
    verified: u64,
    failed: u64,
    kills: u64,
    stops: u64,
}

impl Job {
    fn open(rank: u32) -> Process {
        let settings = match provider().as_str() {
            "auto" => TERMS.into(),
            "socket" => Path::Socket.settings(TERMS),
            _ => Path::Fabric.settings(TERMS),
        };
        Launch::new().start().opened(rank, Some(RANKS), &settings)
    }

    fn collect(&mut self, rank: usize) {
        let (verified, failed) = self.ranks[rank].run(report);
        (self.verified, self.failed) = (self.verified + verified, self.failed + failed);
    }

    /// One fault. A stop may be shorter than the lease, or longer than the timeout.
    fn strike(&mut self) {
        let mut pause = |most| std::thread::sleep(Duration::from_millis(self.rng.u64(..most)));
        pause(1000);
        if self.rng.u32(..3) > 0 {
            let stopped = [(); 2].map(|()| &self.ranks[self.rng.usize(..RANKS as usize)]);
            stopped.iter().for_each(|rank| rank.stop());
            for rank in stopped {
                std::thread::sleep(Duration::from_millis(self.rng.u64(..1000)));
                rank.resume();
            }
            self.stops += 2;
        } else {
            let number = self.rng.u32(SURVIVORS..RANKS);
            self.collect(number as usize);
            self.ranks.remove(number as usize).kill();
            let new = Self::open(number);
            self.ranks.iter().for_each(|other| new.connect(other));
            new.run_with(self.rng.u64(..), start_workers);
            self.ranks.iter().for_each(|other| other.connect(&new));
            self.ranks.insert(number as usize, new);
            self.kills += 1;
        }
    }

    /// Works under faults for `spell`, lets everything settle, and gives each survivor's memory
    /// and descriptors.
    fn round(&mut self, spell: Duration) -> Vec<(u64, u64)> {
        self.ranks.iter().for_each(|rank| rank.run_with(self.rng.u64(..), start_workers));
        let began = Instant::now();
        while began.elapsed() < spell {
            self.strike();
        }
        // A worker that does not end has hung.
        self.ranks.iter().for_each(|rank| rank.run(|_| IS_OVER.store(1, Relaxed)));
        (0..self.ranks.len()).for_each(|rank| self.collect(rank));

        for owner in &self.ranks {
            owner.put(KEYS, 100 * KIB, 1);
            for reader in self.ranks.iter().filter(|reader| reader.rank != owner.rank) {
                reader.meet(owner);
                reader.expect(owner, KEYS, 100 * KIB, 1);
                // On one host, the second fetch must come from the owner's index.
                let is_listed = |it: &mut Local, owner: u32| it.request(owner, KEYS).is_ready();
                assert!(provider() != "auto" || reader.run_with(owner.rank, is_listed));
            }
        }
        for rank in &self.ranks {
            rank.until_clean();
            rank.run(|rank| rank.clear());
        }
        if provider() == "socket" {
            // Further lanes close after two seconds unused.
            std::thread::sleep(Duration::from_secs(3));
        }
        let survivors = self.ranks[..SURVIVORS as usize].iter();
        survivors.map(|rank| (rank.memory("VmRSS"), rank.descriptors())).collect()
    }
}

#[test]
fn eight_ranks_under_faults_give_no_wrong_byte_never_hang_and_stay_flat() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seconds = number("BT_TEST_SECONDS").unwrap_or(20);
    let seed = number("BT_TEST_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("BT_TEST_SEED={seed}");

    let ranks: Vec<_> = (0..RANKS).map(Job::open).collect();
    ranks.iter().for_each(|from| ranks.iter().for_each(|to| from.connect(to)));
    let rng = Rng::with_seed(seed);
    let mut job = Job { ranks, rng, verified: 0, failed: 0, kills: 0, stops: 0 };
    let rounds = (seconds / 60).max(2);
    let spell = Duration::from_secs(seconds) / rounds as u32;
    // rxm grows its own pools in steps of 17 MiB, and keeps them.
    let allowed = if provider().ends_with("rxm") { 32 * MIB } else { 16 * MIB };
    let mut first = None;
    for round in 1..=rounds {
        let before = job.verified;
        let levels = job.round(spell);
        let Job { verified, failed, kills, stops, .. } = job;
        let shown: Vec<_> = levels.iter().map(|(memory, open)| (memory / KIB, open)).collect();
        println!(
            "round {round}: {verified} verified, {failed} failed, {kills} kills, {stops} stops; \
             survivors' KiB and descriptors: {shown:?}"
        );
        assert!(verified - before > 20 * spell.as_secs(), "too few fetches succeeded");
        for (now, then) in levels.iter().zip(first.get_or_insert_with(|| levels.clone())) {
            assert!(now.0 < then.0 + allowed, "memory has grown");
            // Two ranks that connect to each other at once may keep both connections.
            assert!(now.1 <= then.1 + u64::from(RANKS), "descriptors have grown");
        }
    }
    assert!(job.verified > 4 * job.failed, "too many fetches failed");
    let relayed: u64 = job.ranks.iter().map(|it| it.stats(|it| it.total.relayed_bytes)).sum();
    println!("the living ranks had {} MiB from relays", relayed / MIB);
    assert!(relayed > 0 || provider() == "auto", "nothing was relayed");
    shut_down(&job.ranks);
}
