//! An all-gather between the threads of one process.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Bootstrap, Gather, Options, absent, failure};
use crate::error::{Error, Result};
use crate::key::Rank;
use crate::lock;

#[derive(Default)]
struct State {
    arrived: Vec<(u32, Vec<u8>)>,
    /// Finished rounds. The next cannot finish until everyone has taken `result`.
    rounds: u64,
    result: Vec<Vec<u8>>,
    /// Why no further round can finish.
    failure: Option<Error>,
}

/// One rank from [`Bootstrap::in_process`]. Unlike a [`Bootstrap`] it can move to another thread,
/// where `into` makes it one.
pub struct ThreadBootstrap {
    rank: u32,
    ranks: u32,
    meeting: Arc<(Mutex<State>, Condvar)>,
}

impl Bootstrap<'static> {
    /// The ranks of a job whose members are threads of this process, in order. Each must open on
    /// a thread of its own, since `open` waits for the others. Dropping one fails them.
    ///
    /// ```
    /// use batch_transport::{Bootstrap, Config, open};
    ///
    /// let config = || Config { backend: "local".into(), ..Config::default() };
    /// let threads: Vec<_> = Bootstrap::in_process(2)
    ///     .into_iter()
    ///     .map(|rank| std::thread::spawn(move || open(config(), Bootstrap::from(rank))))
    ///     .collect();
    /// let transports: Vec<_> = threads.into_iter().map(|it| it.join().unwrap().unwrap()).collect();
    /// assert_eq!(transports[1].info().rank, 1);
    /// ```
    pub fn in_process(ranks: u32) -> Vec<ThreadBootstrap> {
        let meeting = Arc::default();
        (0..ranks)
            .map(|rank| ThreadBootstrap { rank, ranks, meeting: Arc::clone(&meeting) })
            .collect()
    }
}

impl ThreadBootstrap {
    /// This rank's number.
    pub fn rank(&self) -> Rank {
        Rank(self.rank)
    }
}

impl From<ThreadBootstrap> for Bootstrap<'_> {
    fn from(thread: ThreadBootstrap) -> Self {
        Self::with(thread.rank(), thread.ranks, thread)
    }
}

impl Gather for ThreadBootstrap {
    fn gather(&mut self, mine: &[u8], timeout: Duration, _: &Options) -> Result<Vec<Vec<u8>>> {
        let (state, changed) = &*self.meeting;
        let mut state = lock(state);
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        let round = state.rounds;
        state.arrived.push((self.rank, mine.to_vec()));
        if state.arrived.len() == self.ranks as usize {
            state.arrived.sort_unstable();
            state.result = state.arrived.drain(..).map(|(_, bytes)| bytes).collect();
            state.rounds += 1;
            changed.notify_all();
        }
        let waiting = |state: &mut State| state.rounds == round && state.failure.is_none();
        let (mut state, _) = changed
            .wait_timeout_while(state, timeout, waiting)
            .unwrap_or_else(PoisonError::into_inner);
        if state.rounds > round {
            return Ok(state.result.clone());
        }
        let State { arrived, failure, .. } = &mut *state;
        let is_missing = |rank: &u32| arrived.iter().all(|(other, _)| other != rank);
        let missing = || (0..self.ranks).filter(is_missing).collect::<Vec<_>>();
        changed.notify_all();
        Err(failure.get_or_insert_with(|| absent(&missing(), timeout)).clone())
    }
}

impl Drop for ThreadBootstrap {
    fn drop(&mut self) {
        let left = || failure("its bootstrap was dropped before it joined").with_peer(self.rank());
        lock(&self.meeting.0).failure.get_or_insert_with(left);
        self.meeting.1.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    #[test]
    fn every_thread_gets_every_round_in_rank_order() {
        thread::scope(|scope| {
            for rank in Bootstrap::in_process(5) {
                scope.spawn(move || {
                    let mut bootstrap = Bootstrap::from(rank);
                    for round in 0..20 {
                        let mine = [round, bootstrap.rank().0 as u8];
                        let all = bootstrap.exchange(Ok(&mine), LONG).unwrap().unwrap();
                        assert_eq!(all, (0..5).map(|rank| [round, rank]).collect::<Vec<_>>());
                    }
                });
            }
        });
    }

    #[test]
    fn a_dropped_or_missing_rank_is_named() {
        let mut ranks = Bootstrap::in_process(2);
        let mut first = ranks.remove(0);
        let waiter = thread::spawn(move || first.gather(b"", LONG, &Options::default()));
        drop(ranks);
        assert_eq!(waiter.join().unwrap().unwrap_err().peer(), Some(Rank(1)));

        let mut ranks = Bootstrap::in_process(3);
        let error =
            ranks[1].gather(b"", Duration::from_millis(10), &Options::default()).unwrap_err();
        assert!(
            error.to_string().starts_with("rank 0: it did not join within 10ms, nor did rank 2")
        );
    }
}
