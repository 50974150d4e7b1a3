//! Runs an engine: one lock, the polling thread, and callers who poll while they wait.

use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::helpers::Helpers;
use super::spin::{Spinner, nap};
use super::{Engine, Identity, Task};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::{Driver, FetchId, Slot};
use crate::fork::Origin;
use crate::key::Rank;
use crate::memory::{Leftover, deferring};
use crate::nic::{Nic, Sleep};
use crate::os::{self, AtExit, Doorbell};
use crate::protocol::Ledger;
use crate::stats::Stats;
use crate::{lock, log_later};

/// The polling thread stays away this long after a caller has polled, since the next may follow.
const STAND_BY: Duration = Duration::from_micros(500);
/// How long polling gives way to commands, of which there may be no end.
const COURTESY: Duration = Duration::from_micros(50);
/// How long closing waits for reads to end, and then for the last packets to leave.
const DRAIN: Duration = Duration::from_millis(250);

type DynEngine = Engine<dyn Nic>;

/// Until when the polling thread sleeps on the NICs, if it does.
type Watch = Option<Duration>;

/// How a run of polls ended.
struct Polled {
    at: Duration,
    active_at: Duration,
    /// Bytes are still moving.
    in_transfer: bool,
}

struct Guarded {
    /// The error says why the engine is gone.
    engine: Result<Box<DynEngine>>,
    watch: Watch,
}

pub(crate) struct Runtime {
    this: Weak<Self>,
    guarded: Mutex<Guarded>,
    /// Threads that are waiting for the lock, to whom a spinning thread gives way.
    contenders: AtomicUsize,
    has_caller: AtomicBool,
    /// Callers who sleep until someone else resolves their fetch.
    sleepers: AtomicUsize,
    /// Until this many nanoseconds of uptime, the polling thread stands by.
    stand_by_until: AtomicU64,
    finished: Condvar,
    doorbell: Doorbell,
    spinner: Spinner,
    helpers: Helpers,
    thread: Mutex<Option<JoinHandle<()>>>,
    is_stopping: AtomicBool,
    /// Callers who wait for the polling thread to trim its heap. It drops each when it has.
    trims: Mutex<Vec<mpsc::Sender<()>>>,
    has_trims: AtomicBool,
    /// Apart from the engine's counters, so that a caller never waits for the lock to return.
    blocked: Mutex<Ledger>,
    /// What the engine had counted when it closed.
    last_stats: Mutex<Stats>,
    origin: Origin,
    lease: Duration,
}

impl Runtime {
    pub fn start(config: Config, identity: Identity, nics: Vec<Box<dyn Nic>>) -> Result<Arc<Self>> {
        let (doorbell, lease) = (Doorbell::new()?, config.lease);
        let runtime = Arc::new_cyclic(|this: &Weak<Self>| {
            let engine = Engine::new(config, identity, nics, Box::new(os::uptime), this.clone());
            Self {
                this: this.clone(),
                guarded: Mutex::new(Guarded { engine: Ok(Box::new(engine)), watch: None }),
                contenders: AtomicUsize::new(0),
                has_caller: AtomicBool::new(false),
                sleepers: AtomicUsize::new(0),
                stand_by_until: AtomicU64::new(0),
                finished: Condvar::new(),
                doorbell,
                spinner: Spinner::default(),
                helpers: Helpers::new(),
                thread: Mutex::new(None),
                is_stopping: AtomicBool::new(false),
                trims: Mutex::default(),
                has_trims: AtomicBool::new(false),
                blocked: Mutex::default(),
                last_stats: Mutex::default(),
                origin: Origin::here(),
                lease,
            }
        });
        os::at_exit(runtime.this.clone());
        let polled = runtime.clone();
        let thread = os::spawn("bt-poll", move || _ = polled.poll_until_stopped());
        *lock(&runtime.thread) =
            Some(thread.map_err(|e| Error::os("start the polling thread", e))?);
        Ok(runtime)
    }

    pub fn driver(&self) -> Weak<dyn Driver> {
        self.this.clone()
    }

    /// A forked child has our sockets but not our threads, and must touch neither.
    pub fn check_process(&self) -> Result<()> {
        self.origin.check()
    }

    /// Runs a command, and sends what it queued.
    pub fn command<R>(&self, command: impl FnOnce(&mut DynEngine) -> R) -> Result<R> {
        self.check_process()?;
        self.contenders.fetch_add(1, Relaxed);
        self.locked(true, |engine, watch| {
            let result = command(engine);
            engine.flush()?;
            if watch.take_if(|until| engine.due_at() < *until).is_some() {
                self.doorbell.ring();
            }
            Ok(result)
        })
    }

    /// Runs `work` under the lock, and passes what it leaves behind to the helpers. An error or
    /// a panic is the end of the engine.
    #[inline(always)]
    fn locked<R>(
        &self,
        is_contender: bool,
        work: impl FnOnce(&mut DynEngine, &mut Watch) -> Result<R>,
    ) -> Result<R> {
        let ((result, tasks), leftovers) = deferring(|| {
            let mut guarded = lock(&self.guarded);
            if is_contender {
                self.contenders.fetch_sub(1, Relaxed);
            }
            let Guarded { engine: slot, watch } = &mut *guarded;
            let engine = match slot {
                Ok(engine) => engine,
                Err(error) => return (Err(error.clone()), Vec::new()),
            };
            let result = catch_unwind(AssertUnwindSafe(|| work(engine, watch)))
                .unwrap_or_else(|panic| Err(panicked(&*panic)));
            let tasks = engine.take_tasks();
            if engine.is_finished() || result.is_err() {
                self.finished.notify_all();
            }
            (result.map_err(|cause| fail(slot, &cause)), tasks)
        });
        if !leftovers.is_empty() || !tasks.is_empty() {
            self.pass_on(leftovers, tasks);
        }
        result
    }

    /// A job each, so that one that blocks or panics takes no other with it.
    #[cold]
    fn pass_on(&self, leftovers: Vec<Leftover>, tasks: Vec<Task>) {
        leftovers.into_iter().for_each(|leftover| self.helpers.run(leftover));
        tasks.into_iter().for_each(|task| self.start_task(task));
    }

    fn start_task(&self, task: Task) {
        let Helpers { short_tasks, long_tasks, .. } = &self.helpers;
        let threads = if task.is_long() { long_tasks } else { short_tasks };
        let client = u64::from(task.peer.0) << 1 | u64::from(task.is_for_reader());
        let runtime = self.this.clone();
        threads.run(client, move || {
            // A task may drop the last handle to the user's buffer.
            let (done, leftovers) = deferring(|| catch_unwind(AssertUnwindSafe(|| task.run())));
            let Some(runtime) = runtime.upgrade() else { return };
            runtime.pass_on(leftovers, Vec::new());
            // An engine that has gone has failed the fetch that the task was for.
            let _ = match done {
                Ok(None) => Ok(()),
                Ok(Some(done)) => runtime.command(|engine| engine.finish(done)),
                Err(panic) => runtime.locked(false, |_, _| Err(panicked(&*panic))),
            };
        });
    }

    /// Steps the engine at least once, and then while that pays, until `is_done` at some time.
    ///
    /// The step is inlined here, since each return after a system call costs about 10 ns.
    fn poll(
        &self,
        active_at: Duration,
        is_caller: bool,
        is_done: impl Fn(Duration) -> bool,
    ) -> Result<Polled> {
        let mut spin = self.spinner.begin(active_at);
        loop {
            if self.contenders.load(Relaxed) > 0 {
                self.let_commands_in();
            }
            let (at, in_transfer) = self.locked(false, |engine, watch| {
                // Polling may undo the arming that the polling thread sleeps on.
                if watch.take().is_some() && is_caller {
                    self.doorbell.ring();
                }
                if engine.step()? {
                    spin.active_at = engine.now();
                }
                Ok((engine.now(), engine.is_moving_bytes()))
            })?;
            if is_done(at) || !spin.goes_on(at, in_transfer) {
                return Ok(Polled { at, active_at: spin.active_at, in_transfer });
            }
        }
    }

    #[cold]
    fn let_commands_in(&self) {
        let until = os::uptime() + COURTESY;
        while self.contenders.load(Relaxed) > 0 && os::uptime() < until {
            thread::yield_now();
        }
    }

    /// Has the polling thread take over from the callers at once.
    fn hand_over(&self) {
        if self.stand_by_until.swap(0, SeqCst) != 0 {
            self.doorbell.ring();
        }
    }

    fn should_stand_by(&self, now: Duration) -> bool {
        self.has_caller.load(SeqCst) || (now.as_nanos() as u64) < self.stand_by_until.load(SeqCst)
    }

    fn poll_until_stopped(&self) -> Result<()> {
        let mut active_at = Duration::ZERO;
        while !self.is_stopping.load(SeqCst) {
            if self.has_trims.swap(false, SeqCst) {
                let _callers = std::mem::take(&mut *lock(&self.trims));
                os::trim_own_heap();
            }
            if !self.should_stand_by(os::uptime()) {
                let is_done = |now| {
                    self.is_stopping.load(SeqCst)
                        || self.has_trims.load(Relaxed)
                        || self.should_stand_by(now)
                };
                active_at = self.poll(active_at, false, is_done)?.active_at;
            }
            if self.sleep(active_at)? {
                // A tcp owner sees no completion for the reads that it serves, only this.
                active_at = os::uptime();
            }
        }
        Ok(())
    }

    /// Sleeps until there may be work, and says whether a NIC ended the sleep.
    fn sleep(&self, active_at: Duration) -> Result<bool> {
        let doorbell = self.doorbell.as_raw_fd();
        let mut descriptors = vec![doorbell];
        // A caller who polls holds the lock nearly always, and must not be slowed for it.
        let timeout = if self.should_stand_by(os::uptime()) {
            STAND_BY * 2
        } else {
            self.locked(false, |engine, watch| {
                let now = os::uptime();
                let until = match engine.arm(&mut descriptors) {
                    Sleep::UntilReadable => engine.due_at(),
                    Sleep::Nap => engine.due_at().min(now + nap(now.saturating_sub(active_at))),
                    Sleep::No => now,
                };
                *watch = Some(until);
                Ok(until.saturating_sub(now))
            })?
        };
        let readable = os::wait_readable(&descriptors, timeout);
        if readable.contains(&doorbell) {
            self.doorbell.silence();
        }
        Ok(readable.iter().any(|&descriptor| descriptor != doorbell))
    }

    /// Returns to the system what many outstanding requests have left in the heaps of the polling
    /// thread and of this one.
    pub fn trim_heaps(&self) {
        let (caller, done) = mpsc::channel();
        lock(&self.trims).push(caller);
        self.has_trims.store(true, SeqCst);
        self.doorbell.ring();
        // The polling thread may have stopped.
        let _ = done.recv_timeout(Duration::from_secs(1));
        os::trim_own_heap();
    }

    pub fn stats(&self) -> Stats {
        if !self.origin.is_here() {
            return Stats::default();
        }
        let stats = self.command(|engine| engine.stats());
        let mut stats = stats.unwrap_or_else(|_| lock(&self.last_stats).clone());
        let mut blocked = lock(&self.blocked);
        blocked.sweep(|rank| stats.peers.contains_key(&rank));
        blocked.report(&mut stats);
        stats
    }

    /// Serves until the job's other ranks are done, and closes.
    pub fn shutdown(&self) -> Result<()> {
        self.check_process()?;
        // An engine that has already gone is reported below.
        let _ = self.command(Engine::begin_shutdown);
        self.hand_over();
        let is_serving =
            |guarded: &mut Guarded| guarded.engine.as_ref().is_ok_and(|it| !it.is_finished());
        let guarded = self.finished.wait_while(lock(&self.guarded), is_serving);
        let fault = guarded.unwrap_or_else(PoisonError::into_inner).engine.as_ref().err().cloned();
        self.close();
        fault.filter(|error| error.kind() != ErrorKind::Closing).map_or(Ok(()), Err)
    }

    /// Stops at once, in bounded time. Does nothing the second time.
    pub fn close(&self) {
        if self.check_process().is_err() {
            return;
        }
        let mut thread = lock(&self.thread);
        let Some(poller) = thread.take() else { return };
        self.is_stopping.store(true, SeqCst);
        self.doorbell.ring();
        if poller.thread().id() != thread::current().id() {
            // It catches the engine's panics, and has nothing to report.
            let _ = poller.join();
        }
        let _ = self.drain(Engine::stop_fetching, Engine::has_reads);
        let _ = self.drain(Engine::say_goodbye, Engine::is_sending);
        if let Ok(stats) = self.command(|engine| engine.stats()) {
            *lock(&self.last_stats) = stats.without_gauges();
        }
        let closed = Error::new(ErrorKind::Closing, "this rank's transport has been shut down");
        let engine = {
            let slot = &mut lock(&self.guarded).engine;
            slot.is_ok().then(|| std::mem::replace(slot, Err(closed)))
        };
        self.finished.notify_all();
        drop(thread);
        let readable = engine.and_then(Result::ok).map_or(Vec::new(), |engine| engine.close());
        if !readable.is_empty() {
            let (lease, readable) = (self.lease, ManuallyDrop::new(readable));
            // Without a thread, the pages stay too.
            let _ = os::spawn("bt-discard", move || {
                thread::sleep(lease);
                readable.iter().for_each(|memory| memory.discard());
            });
        }
        self.helpers.close();
    }

    pub fn wait_for_helpers(&self) {
        if self.origin.is_here() {
            self.helpers.wait();
        }
    }

    fn drain(&self, begin: fn(&mut DynEngine), is_busy: fn(&DynEngine) -> bool) -> Result<()> {
        self.command(begin)?;
        let until = os::uptime() + DRAIN;
        while self.locked(false, |engine, _| engine.step().map(|_| is_busy(engine)))?
            && os::uptime() < until
        {
            thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

fn panicked(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    Error::new(ErrorKind::Failed, format!("it panicked: {}", text.unwrap_or("no message")))
}

/// Fails every waiter. The engine is leaked, since a NIC may still be using any of its memory.
fn fail(slot: &mut Result<Box<DynEngine>>, cause: &Error) -> Error {
    let error = Error::new(ErrorKind::Failed, format!("the transport has stopped: {cause}"));
    log_later!(Error, "{error}");
    if let Ok(mut engine) = std::mem::replace(slot, Err(error.clone())) {
        engine.abort(&error);
        std::mem::forget(engine);
    }
    error
}

impl AtExit for Runtime {
    /// Keeps every thread out of libfabric, which is about to free itself. It wakes nobody, and
    /// gives up on the lock, which a thread that exits from a signal handler may itself hold.
    fn halt(&self) {
        let until = os::uptime() + DRAIN;
        self.is_stopping.store(true, SeqCst);
        while self.origin.is_here() && os::uptime() < until {
            if let Ok(mut guarded) = self.guarded.try_lock() {
                let exiting = Error::new(ErrorKind::Closing, "the process is exiting");
                return std::mem::forget(std::mem::replace(&mut guarded.engine, Err(exiting)));
            }
            thread::yield_now();
        }
    }
}

impl Driver for Runtime {
    fn wait(&self, slot: &Slot, owner: Option<Rank>, until: Option<Instant>) {
        let began = os::uptime();
        let mut ended = began;
        if !self.has_caller.swap(true, SeqCst) {
            let is_done = |_| slot.is_ready() || until.is_some_and(|until| Instant::now() >= until);
            // An engine that has gone has resolved every fetch that it had.
            let polled = self.poll(began, true, is_done).ok();
            let in_transfer = polled.as_ref().is_some_and(|polled| polled.in_transfer);
            ended = polled.map_or(began, |polled| polled.at);
            self.stand_by_until.store((ended + STAND_BY).as_nanos() as u64, Relaxed);
            self.has_caller.store(false, SeqCst);
            if in_transfer || self.sleepers.load(SeqCst) > 0 {
                self.hand_over();
            }
        }
        if !slot.is_ready() {
            self.sleepers.fetch_add(1, SeqCst);
            self.hand_over();
            slot.sleep(until);
            self.sleepers.fetch_sub(1, SeqCst);
            ended = os::uptime();
        }
        if let Some(owner) = owner {
            lock(&self.blocked).of(owner).blocked += ended.saturating_sub(began);
        }
    }

    fn leave(&self) {
        self.hand_over();
    }

    fn cancel(&self, owner: Rank, fetch: FetchId) {
        // An engine that has gone has nothing to cancel.
        let _ = self.command(|engine| engine.cancel(owner, fetch));
    }
}
