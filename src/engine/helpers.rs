//! Threads for slow work and the user's code. They start when needed, and end when idle.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{lock, os};

/// Enough that a few long jobs do not delay a waker.
const MAX_THREADS: usize = 8;
const IDLE_LIFE: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Helpers {
    state: Mutex<State>,
    has_job: Condvar,
}

impl Helpers {
    pub fn run(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        state.jobs.push_back(Box::new(job));
        let needs_thread = state.jobs.len() > state.idle && state.threads < MAX_THREADS;
        state.threads += usize::from(needs_thread);
        drop(state);
        self.has_job.notify_one();
        let this = self.clone();
        if needs_thread && os::spawn("bt-helper", move || this.serve(IDLE_LIFE)).is_err() {
            // Holding up the caller is better than never running the job.
            self.serve(Duration::ZERO);
        }
    }

    fn serve(&self, patience: Duration) {
        let mut state = lock(&self.state);
        loop {
            state.idle += 1;
            let is_idle = |state: &mut State| state.jobs.is_empty() && !state.is_closed;
            let woken = self.has_job.wait_timeout_while(state, patience, is_idle);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else { break };
            drop(state);
            // The panic hook has reported it, and a fetch that the job carried fails when dropped.
            let _ = catch_unwind(AssertUnwindSafe(job));
            state = lock(&self.state);
        }
        state.threads -= 1;
    }

    /// Threads end as soon as they have no job.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.has_job.notify_all();
    }
}
