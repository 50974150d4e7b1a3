//! When to poll again at once, and when to sleep.
//!
//! Waking costs several round trips, so a thread spins for a while after any activity. But on a
//! core that a computing thread wants, a sleeper is scheduled sooner than a spinner, and costs
//! that thread nothing; so spinning stops when yielding shows that the core is taken.

use std::sync::Mutex;
use std::time::Duration;

use crate::{lock, os};

const SPIN: Duration = Duration::from_micros(250);
/// Longer than a chunk takes, so that a transfer never sleeps between two.
const SPIN_IN_TRANSFER: Duration = Duration::from_micros(1500);
/// Longer than a round trip, so that a small fetch on a core of its own never yields. It is also
/// the time between yields while nobody else wants the core.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// A yield this long let another thread run.
const SWITCH: Duration = Duration::from_micros(3);
/// A yield this long let another thread use up a time slice.
const SLICE: Duration = Duration::from_micros(900);
const SHORTEST_CALM: Duration = Duration::from_millis(2);
const LONGEST_CALM: Duration = Duration::from_millis(500);

/// What yielding has shown about the cores.
#[derive(Clone, Copy, Default)]
struct Crowding {
    /// How many yields in a row let another thread run, perhaps the one that we wait for.
    switches: u32,
    yielded_at: Duration,
    calm_until: Duration,
    calm: Duration,
}

#[derive(Default)]
pub(super) struct Spinner(Mutex<Crowding>);

impl Spinner {
    /// Starts a run of polls, when nothing has happened since `active_at`.
    pub fn begin(&self, active_at: Duration) -> Spin<'_> {
        Spin { spinner: self, crowding: *lock(&self.0), active_at }
    }
}

/// One thread's run of polls. It has its own copy of the crowding, so that a poll takes no lock.
pub(super) struct Spin<'a> {
    spinner: &'a Spinner,
    crowding: Crowding,
    pub active_at: Duration,
}

impl Spin<'_> {
    /// Says whether to poll again.
    #[inline]
    pub fn goes_on(&mut self, now: Duration, in_transfer: bool) -> bool {
        let Crowding { switches, yielded_at, calm_until, .. } = self.crowding;
        let idle = now.saturating_sub(self.active_at);
        if now < calm_until || idle > if in_transfer { SPIN_IN_TRANSFER } else { SPIN } {
            return false;
        }
        // On a shared core, a long wait is better slept through. One slow yield may be an interrupt.
        if switches >= 2 && idle > YIELD_AFTER && now < yielded_at + SHORTEST_CALM {
            return false;
        }
        if switches > 0 || now > self.active_at.max(yielded_at) + YIELD_AFTER {
            self.give_way();
        }
        true
    }

    #[cold]
    fn give_way(&mut self) {
        let (now, crowding) = (os::uptime(), &mut self.crowding);
        std::thread::yield_now();
        let took = os::uptime() - now;
        crowding.switches = if took > SWITCH { crowding.switches.saturating_add(1) } else { 0 };
        crowding.yielded_at = now;
        if took > SLICE {
            let is_lasting = now < crowding.calm_until + crowding.calm.max(took * 4);
            crowding.calm = if is_lasting { crowding.calm * 4 } else { Duration::ZERO };
            crowding.calm = crowding.calm.clamp(SHORTEST_CALM, LONGEST_CALM);
            crowding.calm_until = now + took + crowding.calm;
        }
        *lock(&self.spinner.0) = *crowding;
    }
}

/// How long to sleep on a NIC that cannot wake us: longer the longer it has been idle.
pub(super) fn nap(idle: Duration) -> Duration {
    (idle / 8).clamp(Duration::from_micros(50), Duration::from_millis(10))
}
