//! Decides who polls the engine: the polling thread, or a caller who waits for a fetch.
//!
//! A caller that polls for itself gets its result with no switch between threads. One caller at a
//! time may do so, which is called its *turn*. The polling thread *stands by* during a turn and for
//! a moment after it: it sleeps on its doorbell alone, and leaves the NICs to the callers. Anyone
//! who needs progress but will not poll *hands over*, which ends the standing by.
//!
//! A blocked caller's turn lasts for many steps of the engine. An async task's lasts for one.
//!
//! `tests/handover` compiles this file a second time, to check it under loom. There, everything
//! that is imported from `super` or `crate` is a stand-in, so take no atomics from `std` directly.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use super::spin::{Spinner, nap};
use super::sync::atomic::Ordering::{Relaxed, SeqCst};
use super::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use super::thread;
use crate::error::Result;
use crate::nic::Sleep;
use crate::os::{self, Doorbell};

/// The polling thread stands by this long after a turn, since another often follows.
const STAND_BY: Duration = Duration::from_micros(500);
/// With the kernel's timer slack and the wake-up, a request then waits for under half a millisecond.
const SHORT_NAP: Duration = Duration::from_micros(400);
/// The longest that a poll waits for commands to take the lock first. They might never stop coming.
const COURTESY: Duration = Duration::from_micros(50);

// Two values of `Handover::stand_by_until` that are later than any real time.
/// A caller has its turn.
const IN_TURN: u64 = u64::MAX - 1;
/// A caller has its turn, and must hand over when that ends.
const IN_LAST_TURN: u64 = u64::MAX;

/// What the hand-over needs of an engine. `Engine` explains the methods that it shares.
pub(super) trait Pollable {
    type Copying;

    fn next_copy(&mut self) -> Option<Self::Copying>;
    fn finish_copy(&mut self, copying: Self::Copying);
    fn step(&mut self) -> Result<bool>;
    fn flush(&mut self) -> Result<()>;
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Sleep;
    fn now(&self) -> Duration;
    fn due_at(&self) -> Duration;
    fn is_moving_bytes(&self) -> bool;
    /// How many fetches and barriers have yet to end.
    fn unfinished(&self) -> usize;
}

/// An engine and its [`Watch`], behind one lock.
pub(super) trait EngineLock {
    type Engine: Pollable + ?Sized;

    /// Runs `work` under the lock, or fails without running it if the engine is gone.
    fn locked<R>(&self, work: impl FnOnce(&mut Self::Engine, &mut Watch) -> Result<R>)
    -> Result<R>;

    /// Runs a bulk copy, without the lock.
    fn copy(&self, copying: &mut <Self::Engine as Pollable>::Copying) -> Result<()>;
}

/// When the polling thread will wake by itself, if it has armed the NICs and may be asleep on them.
/// Whoever spoils that sleep takes the time out and rings the doorbell, so it rings only once.
#[derive(Default)]
pub(super) struct Watch(Option<Duration>);

/// How a run of polls ended.
struct Polled {
    at: Duration,
    /// When a NIC last had anything.
    active_at: Duration,
    is_moving_bytes: bool,
}

/// Counts a thread as waiting for the lock, until it is dropped.
struct Contender<'a>(&'a AtomicUsize);

impl<'a> Contender<'a> {
    #[inline]
    fn new(contenders: &'a AtomicUsize) -> Self {
        contenders.fetch_add(1, Relaxed);
        Self(contenders)
    }
}

impl Drop for Contender<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Handover {
    /// The polling thread stands by until this many nanoseconds of uptime. The turn is kept in the
    /// same word, so that no hand-over can fall between the end of a turn and the time after it.
    /// Whoever sets it to zero rings the doorbell.
    stand_by_until: AtomicU64,
    /// Callers who sleep until someone else resolves their fetch.
    sleepers: AtomicUsize,
    /// Commands that wait for the lock. A thread that polls in a loop would otherwise starve them.
    contenders: AtomicUsize,
    /// The last command left at most one fetch unfinished, and no bytes moving. It is only a hint,
    /// which spares the tasks of a busy transport the lock.
    is_quiet: AtomicBool,
    is_interrupted: AtomicBool,
    is_stopping: AtomicBool,
    /// Wakes the polling thread, which then reads all of the above again.
    doorbell: Doorbell,
    spinner: Spinner,
}

impl Handover {
    pub fn new() -> Result<Self> {
        Ok(Self {
            stand_by_until: AtomicU64::new(0),
            sleepers: AtomicUsize::new(0),
            contenders: AtomicUsize::new(0),
            is_quiet: AtomicBool::new(false),
            is_interrupted: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            doorbell: Doorbell::new()?,
            spinner: Spinner::default(),
        })
    }

    /// Runs a command and sends what it queued. Wakes the polling thread if that would now sleep
    /// for too long.
    #[inline(always)]
    pub fn command<L: EngineLock, R>(
        &self,
        lock: &L,
        command: impl FnOnce(&mut L::Engine) -> R,
    ) -> Result<R> {
        let contender = Contender::new(&self.contenders);
        lock.locked(|engine, watch| {
            drop(contender);
            let result = command(engine);
            engine.flush()?;
            self.is_quiet.store(engine.unfinished() <= 1 && !engine.is_moving_bytes(), Relaxed);
            if watch.0.take_if(|wakes_at| engine.due_at() < *wakes_at).is_some() {
                self.doorbell.ring();
            }
            Ok(result)
        })
    }

    /// Blocks a caller, and returns for how long. If no other has the turn, it polls until
    /// `is_done`, or until that stops paying. Unless its fetch `is_ready` then, it calls `sleep`.
    #[inline(always)]
    pub fn wait(
        &self,
        lock: &impl EngineLock,
        is_ready: impl Fn() -> bool,
        is_done: impl Fn() -> bool,
        sleep: impl FnOnce(),
    ) -> Duration {
        let began = os::uptime();
        let mut ended = began;
        if self.begin_turn() {
            // An engine that has gone has resolved every fetch that it had.
            let polled = self.poll(lock, began, true, |_| is_done()).ok();
            ended = polled.as_ref().map_or(began, |polled| polled.at);
            self.end_turn(ended, polled.is_some_and(|polled| polled.is_moving_bytes));
        }
        if !is_ready() {
            // Either this hand-over sees a turn, or the end of that turn sees this sleeper.
            self.sleepers.fetch_add(1, SeqCst);
            self.hand_over();
            sleep();
            self.sleepers.fetch_sub(1, SeqCst);
            ended = os::uptime();
        }
        ended.saturating_sub(began)
    }

    /// Takes a turn of one step for a task that awaits a fetch, and says whether another would pay.
    /// If not, the task must hand over. `began` keeps the time of the first step for this fetch.
    ///
    /// Only a fetch that is alone gets steps. With several, the polling thread serves them better,
    /// and the others would be left waiting while it stood by after the last step.
    pub fn step_for_task(
        &self,
        lock: &impl EngineLock,
        began: &mut Option<Duration>,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        if !self.is_quiet.load(Relaxed) || !self.begin_turn() {
            return false;
        }
        let stepped = self.step(lock, true, |engine, _| {
            let has_others = engine.unfinished() > usize::from(!is_ready());
            (engine.now(), has_others || engine.is_moving_bytes())
        });
        let (now, is_busy) = stepped.unwrap_or((Duration::ZERO, true));
        // The spin counts from the first step, so that peers' traffic cannot prolong it.
        let goes_on = !is_busy
            && !is_ready()
            && self.spinner.begin(*began.get_or_insert(now)).goes_on(now, false);
        self.end_turn(now, is_busy);
        goes_on
    }

    /// Has the polling thread take over: at once, or when the current turn ends.
    ///
    /// A turn that begins later makes it stand by again, unless there are sleepers. Tasks do not
    /// count as those, or one long wait for a version would slow every blocking fetch beside it.
    pub fn hand_over(&self) {
        let before = self.stand_by_until.fetch_update(SeqCst, SeqCst, |until| match until {
            0 | IN_LAST_TURN => None,
            IN_TURN => Some(IN_LAST_TURN),
            _ => Some(0),
        });
        if before.is_ok_and(|until| until != IN_TURN) {
            self.doorbell.ring();
        }
    }

    /// Fails if another caller has the turn.
    #[inline]
    fn begin_turn(&self) -> bool {
        let take = |until| (until < IN_TURN).then_some(IN_TURN);
        self.stand_by_until.fetch_update(SeqCst, SeqCst, take).is_ok()
    }

    #[inline]
    fn end_turn(&self, now: Duration, leaves_work: bool) {
        let turn = self.stand_by_until.swap((now + STAND_BY).as_nanos() as u64, SeqCst);
        if leaves_work || turn == IN_LAST_TURN || self.sleepers.load(SeqCst) > 0 {
            self.hand_over();
        }
    }

    fn should_stand_by(&self, now: Duration) -> bool {
        (now.as_nanos() as u64) < self.stand_by_until.load(SeqCst)
    }

    /// Steps the engine at least once. It goes on until `is_done`, which is told the time, or until
    /// the spinner says that sleeping is better.
    ///
    /// The step is inlined here, since each return after a system call costs about 10 ns.
    fn poll(
        &self,
        lock: &impl EngineLock,
        active_at: Duration,
        is_caller: bool,
        is_done: impl Fn(Duration) -> bool,
    ) -> Result<Polled> {
        let mut spin = self.spinner.begin(active_at);
        loop {
            let (at, is_moving_bytes) = self.step(lock, is_caller, |engine, was_active| {
                if was_active {
                    spin.active_at = engine.now();
                }
                (engine.now(), engine.is_moving_bytes())
            })?;
            if is_done(at) || !spin.goes_on(at, is_moving_bytes) {
                return Ok(Polled { at, active_at: spin.active_at, is_moving_bytes });
            }
        }
    }

    /// Steps the engine once, and does one bulk copy if there is any. Then, under the lock,
    /// `inspect` is told whether a NIC had anything.
    #[inline(always)]
    fn step<L: EngineLock, R>(
        &self,
        lock: &L,
        is_caller: bool,
        mut inspect: impl FnMut(&L::Engine, bool) -> R,
    ) -> Result<R> {
        if self.contenders.load(Relaxed) > 0 {
            self.let_commands_in();
        }
        // A step may disarm a NIC, whose descriptor would then never wake the polling thread.
        let disarm = |watch: &mut Watch| {
            if watch.0.take().is_some() && is_caller {
                self.doorbell.ring();
            }
        };
        let stepped = lock.locked(|engine, watch| {
            disarm(watch);
            let was_active = engine.step()?;
            Ok(match was_active.then(|| engine.next_copy()).flatten() {
                None => Ok(inspect(engine, was_active)),
                Some(copying) => Err(copying),
            })
        })?;
        stepped.or_else(|mut copying| {
            lock.copy(&mut copying)?;
            lock.locked(|engine, watch| {
                disarm(watch);
                engine.finish_copy(copying);
                engine.flush().map(|()| inspect(engine, true))
            })
        })
    }

    #[cold]
    fn let_commands_in(&self) {
        let until = os::uptime() + COURTESY;
        while self.contenders.load(Relaxed) > 0 && os::uptime() < until {
            thread::yield_now();
        }
    }

    /// The life of the polling thread. It ends at [`stop`](Self::stop), or with the engine.
    pub fn poll_until_stopped(
        &self,
        lock: &impl EngineLock,
        on_interrupt: impl Fn(),
    ) -> Result<()> {
        let mut active_at = Duration::ZERO;
        while !self.is_stopping.load(SeqCst) {
            if self.is_interrupted.swap(false, SeqCst) {
                on_interrupt();
            }
            if !self.should_stand_by(os::uptime()) {
                let is_done = |now| {
                    self.is_stopping.load(SeqCst)
                        || self.is_interrupted.load(Relaxed)
                        || self.should_stand_by(now)
                };
                active_at = self.poll(lock, active_at, false, is_done)?.active_at;
            }
            if self.sleep(lock, active_at)? {
                // Over tcp, an owner gets no completion for the reads that it serves. Being woken
                // by the NIC is the only sign of them.
                active_at = os::uptime();
            }
        }
        Ok(())
    }

    /// Sleeps until there may be work, and says whether a NIC ended the sleep.
    fn sleep(&self, lock: &impl EngineLock, active_at: Duration) -> Result<bool> {
        let doorbell = self.doorbell.as_raw_fd();
        let mut descriptors = vec![doorbell];
        // Standing by takes no lock, which would slow the caller who polls.
        let timeout = if self.should_stand_by(os::uptime()) {
            STAND_BY * 2
        } else {
            lock.locked(|engine, watch| {
                let now = os::uptime();
                let idle = now.saturating_sub(active_at);
                let wakes_at = match engine.arm(&mut descriptors) {
                    Sleep::UntilReadable => engine.due_at(),
                    Sleep::Nap => engine.due_at().min(now + nap(idle)),
                    Sleep::ShortNap => engine.due_at().min(now + nap(idle).min(SHORT_NAP)),
                    Sleep::No => now,
                };
                watch.0 = Some(wakes_at);
                Ok(wakes_at.saturating_sub(now))
            })?
        };
        let readable = os::wait_readable(&descriptors, timeout);
        if readable.contains(&doorbell) {
            self.doorbell.silence();
        }
        Ok(readable.iter().any(|&descriptor| descriptor != doorbell))
    }

    /// Has the polling thread run its `on_interrupt` soon.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, SeqCst);
        self.doorbell.ring();
    }

    /// Has the polling thread end soon.
    pub fn stop(&self) {
        self.stop_without_waking();
        self.doorbell.ring();
    }

    /// Has the polling thread end when it next wakes.
    pub fn stop_without_waking(&self) {
        self.is_stopping.store(true, SeqCst);
    }
}
