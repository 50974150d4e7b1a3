//! Finds the readers that hold a line up.
//!
//! A follower is compared with its relay. The first reader has none, so it is compared with what
//! others get from the owner in brief *trials*.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Line, Terms};
use crate::protocol::action::RequestOf;

/// A reader is slow if it gains less than this part of what it could.
const SLOW: u64 = 3;
/// A trial that has given no rate after this many moments is lost.
const TRIAL_LIFE: u32 = 4;
const SETTLING: u32 = 6;
/// The trials that must show the owner's link to be full. One reader may just be slower still.
const PROOFS: u32 = 2;

/// Where a reader and its source stood when its pace was last judged.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub at: Duration,
    pub have: u64,
    pub source_have: u64,
}

/// The trials that a first reader has been compared with.
#[derive(Default)]
pub(super) struct Trials {
    count: u32,
    proofs: u32,
    next_at: Duration,
}

/// A follower's turn at reading from the owner.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub len: u64,
    /// The first reader, and its rate just before.
    first: (RequestOf, u64),
}

fn rate(gain: u64, time: Duration) -> u64 {
    (gain as f64 / time.as_secs_f64()) as u64
}

impl Line {
    /// A reader has a follower. If it has come far without one, its long reads must end first. They
    /// do so out of order, which looks like no gain.
    pub(super) fn settle(&mut self, terms: Terms, name: RequestOf) {
        let (len, reader) = (self.len, self.reader(name));
        let moments = if reader.have > len / 16 { SETTLING } else { 0 };
        reader.settled_at.get_or_insert(terms.now + moments * terms.moment);
    }

    /// Compares a reader's gain with its relay's, or else with the best that the owner has given.
    pub(super) fn judge(&mut self, terms: Terms, name: RequestOf) {
        let reader = &self.readers[&name];
        let Mark { at, have, source_have } = reader.mark;
        let (gain, time) = (reader.have - have, terms.now - at);
        let enough = (self.len / 8).max(4 * self.chunk);
        let (source_have, possible) = match self.source_of(reader) {
            _ if reader.trial.is_some() && time > TRIAL_LIFE * terms.moment => {
                return self.end_trial(terms, name, None);
            }
            None if reader.settled_at > Some(terms.now) => {
                let reader = self.reader(name);
                return reader.mark = Mark { at: terms.now, have: reader.have, source_have };
            }
            _ if reader.trial.is_some() || time < terms.moment => return,
            Some(relay) if relay.has_ended || self.is_fed_locally(reader) => return,
            // One that is level with its relay could have gained no more.
            Some(relay) => (relay.have, relay.have.saturating_sub(have.max(source_have))),
            None if self.followers(name, false).is_empty() => return,
            None => {
                self.begin_trial(terms, name, rate(gain, time));
                let possible = (self.best_rate as f64 * time.as_secs_f64()) as u64;
                if gain >= enough {
                    self.best_rate = self.best_rate.max(rate(gain, time));
                }
                (0, possible.max(gain))
            }
        };
        if possible < enough || time < 2 * terms.moment {
            return;
        }
        let reader = self.reader(name);
        reader.mark = Mark { at: terms.now, have: reader.have, source_have };
        let was_slow = std::mem::replace(&mut reader.is_slow, gain * SLOW < possible);
        // One that gains nothing at all may be cut off from just this relay.
        if reader.is_slow && (gain == 0 && !was_slow || !self.followers(name, false).is_empty()) {
            self.set_aside(terms, name);
        }
    }

    /// Begins a trial if one is due. Each comes later than the last, and further down the chain.
    fn begin_trial(&mut self, terms: Terms, first: RequestOf, its_rate: u64) {
        let Trials { count, proofs, next_at } = self.readers[&first].trials;
        if proofs >= PROOFS || terms.now < next_at {
            return;
        }
        let remote =
            self.readers.iter().filter(|(_, it)| !self.is_fed_locally(it) && !it.is_silent);
        let next = FxHashMap::from_iter(remote.filter_map(|(&name, it)| Some((it.source?, name))));
        let chain = std::iter::successors(next.get(&first), |it| next.get(it));
        let Some(&name) = chain.take(1 << count.min(16)).last() else { return };
        let next_at = terms.now + terms.moment * (2 << count.min(16));
        self.reader(first).trials = Trials { count: count + 1, proofs, next_at };
        let (len, trial) = (self.len, (self.len / 64).max(self.chunk));
        let reader = self.reader(name);
        if reader.have < len - len / 4 {
            reader.trial = Some(Trial { len: trial, first: (first, its_rate) });
            (reader.mark.at, reader.turn) = (terms.now, reader.turn + 1);
            self.news.push(name);
        }
    }

    pub(super) fn end_trial(&mut self, terms: Terms, name: RequestOf, rate: Option<u64>) {
        let reader = self.reader(name);
        reader.mark = Mark { at: terms.now, have: reader.have, ..reader.mark };
        let Some((trial, rate)) = reader.trial.take().zip(rate) else { return };
        self.best_rate = self.best_rate.max(rate);
        if let Some(first) = self.readers.get_mut(&trial.first.0) {
            // On a full link, the two had to share.
            if rate < trial.first.1 - trial.first.1 / 4 {
                first.trials.proofs += 1;
                first.trials.next_at += 4 * terms.moment;
            }
        }
    }
}
