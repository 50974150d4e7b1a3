//! The readers of the same bytes, and which of them feeds which.
//!
//! Each reader has one source: the owner, or another reader. It gets the one with which it would
//! finish soonest, which makes a chain. Readers on one host all take the one that
//! crosses the network, and feed nobody.

mod pace;

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use self::pace::{Mark, Trial, Trials};
use crate::log_later;
use crate::protocol::action::RequestOf;
use crate::protocol::wire::{Direction, Join, Progress, Standing};

/// The whole of one link.
pub(super) const LINK: u64 = 1 << 20;
/// A slow reader counts as taking this part of its share, and as having as little to give.
const SLOW_SHARE: u64 = 8;
/// A reader is silent after this many moments without a report.
const SILENT: u32 = 3;
/// After so many relays have failed it, a reader stays with the owner.
const MOST_STRANDINGS: u32 = 3;

/// What the owner's pace and settings mean for a line.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// In awake time.
    pub now: Duration,
    /// Readers report at least this often.
    pub moment: Duration,
    /// The owner's link, of which a reader takes up to [`LINK`].
    pub capacity: u64,
}

struct Reader {
    join: Join,
    owners: u32,
    /// `None` for the owner.
    source: Option<RequestOf>,
    turn: u32,
    trial: Option<Trial>,
    have: u64,
    heard_at: Duration,
    mark: Mark,
    strandings: u32,
    is_slow: bool,
    is_silent: bool,
    /// A reader on another host could not fetch from it.
    is_unreachable: bool,
    trials: Trials,
    /// From when its pace can be judged. `None` until it has had a follower.
    settled_at: Option<Duration>,
    /// It stays until its followers have taken what they had asked for.
    has_ended: bool,
    holds_pages: bool,
}

impl Reader {
    /// The part of a link that it takes from its source, and can give to a follower.
    fn share(&self) -> u64 {
        let share = LINK / u64::from(self.owners.clamp(1, 1 << 16));
        if self.is_slow || self.is_silent { share / SLOW_SHARE } else { share }
    }
}

pub(super) struct Line {
    len: u64,
    /// The length of a read.
    chunk: u64,
    readers: FxHashMap<RequestOf, Reader>,
    /// The best rate from the owner, in bytes a second, since the first reader last changed.
    best_rate: u64,
    has_pages: bool,
    /// Those whose direction is to be sent.
    pub news: Vec<RequestOf>,
}

impl Line {
    pub fn new(len: u64, chunk: u64) -> Self {
        Self {
            len,
            chunk,
            readers: FxHashMap::default(),
            best_rate: 0,
            has_pages: false,
            news: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.readers.len()
    }

    /// Whether a reader that has finished may still have pages for its neighbours.
    pub fn has_pages(&self) -> bool {
        self.has_pages
    }

    pub fn direction(&self, name: RequestOf) -> Option<Direction> {
        let reader = self.readers.get(&name).filter(|it| !it.has_ended)?;
        let source = self.source_of(reader);
        Some(Direction {
            id: name.1,
            turn: reader.turn,
            trial: reader.trial.map_or(0, |it| it.len),
            ahead: source.map_or(0, |it| it.have),
            is_neighbour: self.is_fed_locally(reader),
            relay: source.map(|it| it.join.card.clone()),
        })
    }

    fn source_of(&self, reader: &Reader) -> Option<&Reader> {
        reader.source.map(|source| &self.readers[&source])
    }

    fn sources(&self) -> FxHashSet<RequestOf> {
        self.readers.values().filter_map(|it| it.source).collect()
    }

    fn is_fed_locally(&self, reader: &Reader) -> bool {
        self.source_of(reader).is_some_and(|source| source.join.host == reader.join.host)
    }

    fn reader(&mut self, name: RequestOf) -> &mut Reader {
        self.readers.get_mut(&name).expect("it is in the line")
    }

    pub fn join(&mut self, terms: Terms, name: RequestOf, join: Join, progress: &Progress) {
        let have = progress.have.min(self.len);
        let reader = Reader {
            join,
            owners: progress.owners,
            source: None,
            turn: 0,
            trial: None,
            have,
            heard_at: terms.now,
            mark: Mark { at: terms.now, have, source_have: 0 },
            strandings: 0,
            is_slow: false,
            is_silent: false,
            is_unreachable: false,
            trials: Trials::default(),
            settled_at: None,
            has_ended: false,
            holds_pages: false,
        };
        self.readers.insert(name, reader);
        self.place(terms, name, None);
    }

    pub fn on_progress(&mut self, terms: Terms, name: RequestOf, progress: &Progress) {
        let len = self.len;
        let Some(reader) = self.readers.get_mut(&name).filter(|it| !it.has_ended) else { return };
        reader.have = reader.have.max(progress.have.min(len));
        reader.heard_at = terms.now;
        let was_silent = std::mem::take(&mut reader.is_silent);
        let takes_less = std::mem::replace(&mut reader.owners, progress.owners) < progress.owners;
        match progress.standing {
            Standing::Ended | Standing::Holds => {
                self.end(terms, name, progress.standing == Standing::Holds);
            }
            // Its follower has taken its place.
            _ if was_silent => self.place(terms, name, None),
            _ if progress.turn != reader.turn => self.news.push(name),
            Standing::AwaitsPages => self.news.push(name),
            Standing::Stranded => self.on_stranded(terms, name),
            Standing::Fetching if reader.trial.is_some() && progress.rate > 0 => {
                self.end_trial(terms, name, Some(progress.rate));
            }
            Standing::Fetching => {}
        }
        if takes_less {
            self.fill_owner(terms);
        }
    }

    /// Has the owner itself feed as many followers as its link has room for.
    fn fill_owner(&mut self, terms: Terms) {
        let remote =
            self.readers.iter().filter(|(_, it)| !it.has_ended && !self.is_fed_locally(it));
        let (direct, mut followers): (Vec<_>, Vec<_>) =
            remote.map(|(&name, it)| (it.share(), name, it.source)).partition(|it| it.2.is_none());
        followers.sort_unstable();
        let mut load: u64 = direct.iter().map(|it| it.0).sum();
        for (share, name, _) in followers {
            load += share;
            if load > terms.capacity {
                return;
            }
            self.direct(terms, name, None);
        }
    }

    fn end(&mut self, terms: Terms, name: RequestOf, holds_pages: bool) {
        let (len, reader) = (self.len, self.reader(name));
        (reader.has_ended, reader.holds_pages) = (true, holds_pages);
        let (is_whole, source) = (reader.have == len, reader.source.take());
        self.has_pages |= holds_pages;
        if source.is_none() {
            self.best_rate = 0;
        }
        if !is_whole {
            self.move_followers(terms, name, source, true);
        }
    }

    fn on_stranded(&mut self, terms: Terms, name: RequestOf) {
        let Some(source) = self.readers[&name].source else {
            return self.direct(terms, name, None);
        };
        let is_local = self.is_fed_locally(&self.readers[&name]);
        let relay = self.reader(source);
        relay.holds_pages &= !is_local;
        let (has_ended, upstream) = (relay.has_ended, relay.source);
        self.reader(name).strandings += u32::from(!has_ended);
        // A reader that fails with one relay after another is itself at fault.
        if has_ended || is_local || self.readers[&name].strandings > 1 {
            return self.place(terms, name, upstream);
        }
        self.reader(source).is_unreachable = true;
        self.set_aside(terms, source);
    }

    /// The followers of `name` that are on other hosts, or all of them. Those furthest on come first.
    fn followers(&self, name: RequestOf, with_neighbours: bool) -> Vec<RequestOf> {
        let all = self.readers.iter().filter(|(_, it)| it.source == Some(name));
        let all = all.filter(|(_, it)| with_neighbours || !self.is_fed_locally(it));
        let mut all = Vec::from_iter(all.map(|(&name, it)| (Reverse(it.have), name)));
        all.sort_unstable();
        all.into_iter().map(|(_, name)| name).collect()
    }

    fn move_followers(
        &mut self,
        terms: Terms,
        name: RequestOf,
        upstream: Option<RequestOf>,
        with_neighbours: bool,
    ) {
        for follower in self.followers(name, with_neighbours) {
            self.place(terms, follower, upstream);
        }
    }

    /// Closes the chain around a reader that holds it up, and finds that reader another source.
    fn set_aside(&mut self, terms: Terms, name: RequestOf) {
        let upstream = self.readers[&name].source;
        if upstream.is_none() {
            self.best_rate = 0;
        }
        self.move_followers(terms, name, upstream, false);
        self.place(terms, name, None);
    }

    /// Gives a reader the best source but the relay that it has. `upstream` is known to be ahead of it.
    fn place(&mut self, terms: Terms, name: RequestOf, upstream: Option<RequestOf>) {
        let reader = &self.readers[&name];
        let mut loads = FxHashMap::<Option<RequestOf>, u64>::default();
        for (_, it) in self.readers.iter().filter(|(other, it)| **other != name && !it.has_ended) {
            // One that is about to be moved leaves room.
            let is_leaving = it.is_unreachable && it.source == upstream;
            if !self.is_fed_locally(it) && !is_leaving {
                // One whose relay has ended is about to come back to the owner.
                let source = it.source.filter(|source| !self.readers[source].has_ended);
                *loads.entry(source).or_default() += it.share();
            }
        }
        // How many times slower than its own link the reader would be.
        let cost = |source, capacity: u64| {
            let load = loads.get(&source).copied().unwrap_or(0) + reader.share();
            (load * LINK / capacity).max(LINK)
        };
        let relays = self.readers.iter().filter_map(|(&relay, it)| {
            let is_other = relay.0 != name.0 && Some(relay) != reader.source;
            let is_there = if it.has_ended { it.holds_pages } else { !it.is_silent };
            if !is_other || !is_there || self.is_fed_locally(it) {
                return None;
            }
            // Reports are a little old, so one that seems just behind may be level.
            let have = if Some(relay) == upstream { self.len } else { it.have };
            let behind = reader.have.saturating_sub(have + self.len / 32);
            let cost = match it.join.host == reader.join.host {
                true if behind == 0 => 0,
                true => LINK,
                false if it.has_ended || it.is_unreachable => return None,
                false => cost(Some(relay), it.share()),
            };
            // The reader would first wait for it to catch up.
            let wait = cost.saturating_mul(behind) / (self.len - reader.have).max(1);
            Some((cost.saturating_add(wait), Reverse(have), Some(relay)))
        });
        let owner = (cost(None, terms.capacity), Reverse(u64::MAX), None);
        let mut choices = Vec::from_iter(relays.filter(|it| *it < owner));
        choices.sort_unstable();
        let leads_back = |source: Option<RequestOf>| {
            std::iter::successors(source, |it| self.readers[it].source).any(|it| it == name)
        };
        let source = choices.into_iter().map(|it| it.2).find(|&it| !leads_back(it)).flatten();
        self.direct(terms, name, source.filter(|_| reader.strandings < MOST_STRANDINGS));
    }

    fn direct(&mut self, terms: Terms, name: RequestOf, source: Option<RequestOf>) {
        source.into_iter().for_each(|relay| self.settle(terms, relay));
        let source_have = source.map_or(0, |it| self.readers[&it].have);
        let relay = source.map(|it| self.readers[&it].join.card.rank);
        let reader = self.reader(name);
        if let (Some(relay), rank) = (relay, reader.join.card.rank) {
            log_later!(
                Debug,
                "rank {rank} is to read from rank {relay}, from byte {}",
                reader.have
            );
        }
        (reader.source, reader.trial, reader.turn) = (source, None, reader.turn + 1);
        reader.mark = Mark { at: terms.now, have: reader.have, source_have };
        self.news.push(name);
    }

    /// Moves the readers that hold others up, and forgets those that have gone. `has_pin` says who
    /// is still reading, and `is_published` whether new readers may come.
    pub fn review(
        &mut self,
        terms: Terms,
        has_pin: impl Fn(RequestOf) -> bool,
        is_published: bool,
    ) -> Vec<RequestOf> {
        let mut names = Vec::from_iter(self.readers.keys().copied());
        names.sort_unstable();
        let relays = self.sources();
        for &name in &names {
            let reader = self.reader(name);
            if reader.has_ended {
                continue;
            } else if !has_pin(name) {
                self.end(terms, name, false);
            } else if terms.now - reader.heard_at <= SILENT * terms.moment {
                // One that reads from the owner and feeds nobody has nowhere better to go.
                if reader.source.is_some() || relays.contains(&name) {
                    self.judge(terms, name);
                }
            } else if !std::mem::replace(&mut reader.is_silent, true) {
                let upstream = reader.source;
                self.move_followers(terms, name, upstream, true);
            }
        }
        let sources = self.sources();
        let is_spent = |name: &RequestOf, it: &mut Reader| {
            it.has_ended && !(it.holds_pages && is_published) && !sources.contains(name)
        };
        self.readers.extract_if(is_spent).map(|(name, _)| name).collect()
    }
}
