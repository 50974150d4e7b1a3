//! One rank's view of a running case, and the assertions that cases share.

use std::fmt::Debug;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Path;
use super::cases::{Case, Setup};
use super::control::Control;
use crate::testing::pattern;
use crate::{Batch, Bootstrap, Config, Error, ErrorKind, Key, Rank, Request, Result, Transport};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;
/// How long a case waits for something that should happen at once.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// How long a case waits for something that should not happen.
pub(super) const MOMENT: Duration = Duration::from_millis(30);

/// Dereferences to the transport under test.
pub(super) struct Job {
    transport: Option<Arc<dyn Transport>>,
    control: Arc<Control>,
    pub path: Option<Path>,
    pub config: Config,
    pub me: Rank,
    pub ranks: u32,
    /// The rank that this one fetches from.
    pub owner: Rank,
}

impl Deref for Job {
    type Target = Arc<dyn Transport>;

    fn deref(&self) -> &Self::Target {
        self.transport.as_ref().expect("the case has dropped its transport")
    }
}

impl Job {
    pub fn new(
        control: Arc<Control>,
        transport: Option<Arc<dyn Transport>>,
        config: Config,
        path: Option<Path>,
    ) -> Self {
        let (me, ranks) = (control.transport.rank(), control.ranks());
        Self { transport, control, path, config, me, ranks, owner: Rank((me.0 + 1) % ranks) }
    }

    /// Runs `case`, and gives back the transport if it passed on every rank.
    pub fn run(mut self, case: &Case) -> Result<Option<Arc<dyn Transport>>> {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.steps(case))) else {
            return Ok(self.transport);
        };
        // Ends the other ranks' waits for this one.
        self.transport = None;
        if let Some(agreed) = panic.downcast_ref::<Error>() {
            return Err(agreed.clone());
        }
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let why = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked");
        self.control.gather(Err(why)).map(|_| None)
    }

    fn steps(&mut self, case: &Case) {
        if self.transport.is_none() {
            let gather = |mine: &[u8]| Ok::<_, Error>(self.gather(mine));
            let bootstrap = Bootstrap::all_gather(self.me, self.ranks, gather);
            self.transport = Some(crate::open(self.config.clone(), bootstrap).unwrap());
        }
        (case.run)(self);
        self.meet();
        self.check_path();
        if case.setup == Setup::Shared {
            self.clear();
            self.settle();
        }
        self.meet();
    }

    fn check_path(&self) {
        let (Some(path), Some(transport)) = (self.path, &self.transport) else { return };
        for (peer, counters) in transport.stats().peers.iter().filter(|(peer, _)| **peer != self.me)
        {
            let expected = [Path::Fabric, Path::Socket]
                .map(|it| counters.fetched_bytes() * u64::from(path == it));
            assert_eq!(
                [counters.fabric_bytes, counters.socket_bytes],
                expected,
                "{path:?} from rank {peer}: {counters:?}"
            );
        }
    }

    pub fn drop_transport(&mut self) {
        self.check_path();
        self.transport = None;
    }

    /// Every rank's bytes. Unwinds if another rank has failed.
    pub fn gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.control.gather(Ok(mine)).unwrap_or_else(|agreed| resume_unwind(Box::new(agreed)))
    }

    /// Waits for every rank, without the transport under test.
    pub fn meet(&self) {
        self.gather(&[]);
    }

    /// Runs `work` when every rank has come this far, and returns when all have done it.
    pub fn together<R>(&self, work: impl FnOnce() -> R) -> R {
        self.meet();
        let result = work();
        self.meet();
        result
    }

    /// Waits until this rank has no fetch in flight, no pin and no held memory.
    #[track_caller]
    pub fn settle(&self) {
        let busy = || {
            let stats = self.stats();
            [stats.in_flight, stats.total.pins, stats.total.pinned_bytes, stats.total.held_bytes]
        };
        eventually("[in flight, pins, pinned bytes, held bytes]", busy, [0; 4]);
    }

    /// The bytes that this rank has fetched so far.
    pub fn fetched(&self) -> u64 {
        self.stats().total.fetched_bytes()
    }

    /// This rank's content at `version`.
    pub fn content(&self, len: usize, version: u64) -> Vec<u8> {
        pattern::bytes(len, seed(self.me, version))
    }

    /// Allocates, fills and publishes this rank's content at `version`.
    pub fn offer(&self, key: impl Into<Key>, len: usize, version: u64) {
        let mut batch = self.allocate(len).unwrap();
        pattern::fill(&mut batch, seed(self.me, version), 0);
        self.publish_version(key, version, batch).unwrap();
    }

    /// Offers one batch at version 1 as `key`, and waits for every rank to have done so.
    pub fn all_offer(&self, key: impl Into<Key>, len: usize) {
        self.offer(key, len, 1);
        self.meet();
    }

    /// Offers batch `n` under the key `n` at version `n`, and waits for every rank to have done so.
    pub fn all_offer_each(&self, lens: &[usize]) {
        lens.iter().zip(0..).for_each(|(&len, n)| self.offer(n, len, n));
        self.meet();
    }

    /// A request to the owner.
    pub fn ask(&self, key: impl Into<Key>) -> Request {
        Request::new(self.owner, key)
    }

    pub fn get(&self, request: Request) -> Result<Batch> {
        self.fetch(request).wait()
    }

    /// Asserts that `bytes` are exactly `range` of the owner's content at `version`.
    #[track_caller]
    pub fn check(&self, bytes: &[u8], version: u64, range: std::ops::Range<usize>) {
        assert_eq!(bytes.len(), range.len(), "the length of {range:?} at version {version}");
        if let Err(wrong) = pattern::verify(bytes, seed(self.owner, version), range.start as u64) {
            panic!("wrong bytes in {range:?} at version {version}: {wrong}");
        }
    }

    /// Runs `read` until it has returned many versions, while every rank calls `change` with
    /// rising versions from 2.
    pub fn race(&self, change: impl Fn(u64) + Sync, mut read: impl FnMut() -> Option<u64>) {
        thread::scope(|scope| {
            // Dropped on a panic too, which ends the writer.
            let (_reading, stop) = mpsc::channel::<()>();
            let change = &change;
            scope.spawn(move || {
                let pause = || stop.recv_timeout(Duration::from_micros(500));
                (2..)
                    .take_while(|_| pause() == Err(mpsc::RecvTimeoutError::Timeout))
                    .for_each(change);
            });
            let mut seen = std::collections::BTreeSet::new();
            let read = || {
                seen.extend(read());
                seen.len()
            };
            eventually("the number of versions seen", read, 20);
            self.meet();
        });
    }
}

pub(super) fn seed(rank: Rank, version: u64) -> u64 {
    (u64::from(rank.0) << 32) + version
}

/// Asserts that `result` is an error of `kind`.
#[track_caller]
pub(super) fn fails<T: Debug>(result: Result<T>, kind: ErrorKind) -> Error {
    match result {
        Err(error) if error.kind() == kind => error,
        other => panic!("expected {kind:?}, but got {other:?}"),
    }
}

/// Waits until `look` gives `wanted`.
#[track_caller]
pub(super) fn eventually<T: PartialEq + Debug>(what: &str, mut look: impl FnMut() -> T, wanted: T) {
    let start = Instant::now();
    loop {
        let seen = look();
        if seen == wanted {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "{what} stayed at {seen:?}, not {wanted:?}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The least executor: it polls again only when it is woken.
pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park();
    }
}

/// Awaits the next item of an async stream.
pub(super) fn next_async<S: futures_core::Stream + Unpin>(stream: &mut S) -> Option<S::Item> {
    block_on(std::future::poll_fn(|context| Pin::new(&mut *stream).poll_next(context)))
}
