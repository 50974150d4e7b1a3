//! A rank in miniature: the shipped hand-over and slot, around an engine that only takes replies.

use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::thread::{self, JoinHandle};

use crate::error::{Error, Result};
use crate::handover::{EngineLock, Handover, Pollable, Watch};
use crate::memory::Batch;
use crate::nic::Sleep;
use crate::slot::Slot;
use crate::sync::{Condvar, Mutex};
use crate::{lock, os, spin};

/// When the engine's own timer is next due, which is never reached.
const NEXT_TICK: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Engine {
    copies: Vec<usize>,
    /// By number. `None` unless in flight.
    fetches: Vec<Option<Rc<Slot>>>,
    /// Fetches that the next step resolves with no reply, as it does at a deadline.
    pub due: Vec<usize>,
    pub is_moving_bytes: bool,
}

impl Pollable for Engine {
    /// The number of the fetch whose bytes it moves.
    type Copying = usize;

    fn next_copy(&mut self) -> Option<usize> {
        self.copies.pop()
    }

    fn finish_copy(&mut self, number: usize) {
        self.fetches[number].take().inspect(|slot| slot.set(Ok(Batch)));
    }

    fn step(&mut self) -> Result<bool> {
        let replies = os::with_devices(|devices| {
            devices.is_armed = false;
            std::mem::take(&mut devices.replies)
        });
        // The second fetch's bytes need a bulk copy.
        self.copies.extend(replies.iter().filter(|&&number| number == 1));
        for number in self.due.drain(..).chain(replies.iter().copied().filter(|&it| it != 1)) {
            self.fetches[number].take().inspect(|slot| slot.set(Ok(Batch)));
        }
        Ok(!replies.is_empty())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Sleep {
        descriptors.push(os::NIC);
        os::with_devices(|devices| {
            devices.is_armed = devices.replies.is_empty();
            if devices.is_armed { Sleep::UntilReadable } else { Sleep::No }
        })
    }

    fn now(&self) -> Duration {
        os::uptime()
    }

    fn due_at(&self) -> Duration {
        if self.due.is_empty() { NEXT_TICK } else { self.now() }
    }

    fn is_moving_bytes(&self) -> bool {
        self.is_moving_bytes
    }

    fn unfinished(&self) -> usize {
        self.fetches.iter().flatten().count()
    }
}

/// A flag that a thread can sleep on, and the waker that raises it.
#[derive(Default)]
pub struct Signal(Mutex<bool>, Condvar);

impl Signal {
    pub fn raise(&self) {
        *lock(&self.0) = true;
        self.1.notify_all();
    }

    pub fn wait(&self) {
        drop(self.1.wait_while(lock(&self.0), |is_raised| !*is_raised));
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}

pub struct Rank {
    pub handover: Handover,
    /// The engine is `None` once closed.
    guarded: Mutex<(Option<Engine>, Watch)>,
    pub slots: Vec<Rc<Slot>>,
    pub interrupted: Signal,
    polling_thread: std::cell::Cell<Option<JoinHandle<()>>>,
}

impl EngineLock for Rank {
    type Engine = Engine;

    fn locked<R>(&self, work: impl FnOnce(&mut Engine, &mut Watch) -> Result<R>) -> Result<R> {
        let (engine, watch) = &mut *lock(&self.guarded);
        work(engine.as_mut().ok_or(Error("closed"))?, watch)
    }

    fn copy(&self, _: &mut usize) -> Result<()> {
        Ok(())
    }
}

impl Rank {
    /// Starts the polling thread, with the first `fetches` of two in flight.
    pub fn start(fetches: usize) -> Rc<Self> {
        os::boot();
        let slots = Vec::from_iter((0..2).map(|_| Rc::new(Slot::new())));
        let fetches = (0..2).map(|it| (it < fetches).then(|| slots[it].clone())).collect();
        let engine = Engine { fetches, ..Engine::default() };
        let rank = Rc::new(Self {
            handover: Handover::new().unwrap(),
            guarded: Mutex::new((Some(engine), Watch::default())),
            slots,
            interrupted: Signal::default(),
            polling_thread: None.into(),
        });
        rank.polling_thread.set(Some(rank.spawn(|rank| {
            spin::IS_POLLING_THREAD.with(|it| it.set(true));
            rank.handover.poll_until_stopped(rank, || rank.interrupted.raise()).unwrap();
        })));
        rank
    }

    pub fn spawn(self: &Rc<Self>, work: impl FnOnce(&Self) + 'static) -> JoinHandle<()> {
        let rank = self.clone();
        thread::spawn(move || work(&rank))
    }

    pub fn command(&self, command: impl FnOnce(&mut Engine)) {
        self.handover.command(self, command).unwrap();
    }

    /// As `Fetch::wait`.
    pub fn wait(&self, fetch: usize) -> Result<Batch> {
        let slot = &self.slots[fetch];
        self.handover.wait(self, || slot.is_ready(), || slot.is_ready(), || slot.sleep(None));
        slot.take_result()
    }

    /// As a `wait` whose fetch ends in the first step. `meanwhile` runs during its turn.
    pub fn take_a_turn(&self, meanwhile: impl Fn()) {
        let is_done = || {
            meanwhile();
            true
        };
        self.handover.wait(self, || true, is_done, || unreachable!());
    }

    /// As `Fetch::poll_ready`. It gives the signal to wait for, if the fetch has not ended.
    pub fn poll_ready(&self, fetch: usize) -> Option<Arc<Signal>> {
        let (slot, woken) = (&self.slots[fetch], Arc::new(Signal::default()));
        slot.add_waker(&Waker::from(woken.clone()), false);
        if !slot.is_ready() {
            self.handover.hand_over();
        }
        (!slot.is_ready()).then_some(woken)
    }

    /// As `Driver::step`.
    pub fn step_for_task(&self, fetch: usize) -> bool {
        self.handover.step_for_task(self, &mut None, || self.slots[fetch].is_ready())
    }

    /// As `.await`.
    pub fn await_fetch(&self, fetch: usize) -> Result<Batch> {
        while !self.slots[fetch].is_ready() && self.step_for_task(fetch) {}
        self.poll_ready(fetch).inspect(|woken| woken.wait());
        self.slots[fetch].take_result()
    }

    /// Starts a fetch, whose number is `fetch`.
    pub fn submit(&self, fetch: usize) {
        self.command(|engine| engine.fetches[fetch] = Some(self.slots[fetch].clone()));
    }

    /// Waits for a fetch without making a call that could move it.
    pub fn expect_unaided(&self, fetch: usize) {
        self.slots[fetch].sleep(None);
        assert_eq!(self.slots[fetch].take_result(), Ok(Batch));
    }

    /// As `Runtime::close`.
    pub fn close(&self) {
        self.handover.stop();
        self.polling_thread.take().unwrap().join().unwrap();
        self.command(|engine| {
            let unfinished = engine.fetches.iter_mut().filter_map(Option::take);
            unfinished.for_each(|slot| slot.set(Err(Error("closed"))));
        });
        lock(&self.guarded).0 = None;
    }
}
