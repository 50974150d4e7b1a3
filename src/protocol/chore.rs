//! Work that is too slow for the polling thread: registering, hashing, copying and unmapping.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::requester::{Arrived, Delivered, FetchId};
use super::wire::{RequestId, Token};
use crate::error::{Error, Result};
use crate::key::Rank;
use crate::lock;
use crate::memory::{Deferred, Exposed, Landing, Pool, Target};
use crate::store::{BLOCK, Generation};

/// The protocol's handle on a chore's input. Dropping it calls the chore off: one that has not
/// begun does nothing, and one that has stops at its next block.
pub(crate) struct Order<T>(Arc<Mutex<Option<T>>>);

/// The chore's handle on its input.
pub(crate) struct Input<T>(Weak<Mutex<Option<T>>>);

impl<T> Order<T> {
    pub fn new(input: T) -> (Self, Input<T>) {
        let shared = Arc::new(Mutex::new(Some(input)));
        let input = Input(Arc::downgrade(&shared));
        (Self(shared), input)
    }

    /// Calls the chore off, and gives the input back unless the chore has it.
    pub fn recall(self) -> Option<T> {
        lock(&self.0).take()
    }
}

impl<T> Input<T> {
    fn take(&self) -> Option<T> {
        lock(&*self.0.upgrade()?).take()
    }

    fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }
}

pub(crate) struct Chore {
    /// Whom it is for. Peers take turns, so that one cannot keep the helpers from the others.
    pub peer: Rank,
    /// How many bytes it works on.
    pub len: usize,
    pub work: Work,
}

pub(crate) enum Work {
    /// Gets the buffer that an attempt reads into: the caller's, or else a new one.
    Prepare { id: RequestId, pool: Arc<Pool>, target: Input<Option<Deferred<Target>>> },
    /// Hashes what an owner is about to offer.
    Hash { token: Token, id: RequestId, generation: Input<Arc<Generation>>, range: Range<usize> },
    /// Checks or copies bytes that have arrived.
    Deliver { fetch: FetchId, arrived: Input<Arrived> },
    /// Frees the pages of memory that must stay mapped.
    Discard(Arc<Deferred<Exposed>>),
}

/// A buffer to read into, or why there is none and the caller's buffer if there was one.
pub(crate) type Prepared = Result<Landing, (Error, Option<Deferred<Target>>)>;

/// What a chore gives back to the protocol.
pub(crate) enum Done {
    Prepared(RequestId, Prepared),
    Hashed(Hashed),
    Delivered(FetchId, Delivered),
}

pub(crate) struct Hashed {
    pub(super) token: Token,
    pub(super) id: RequestId,
    /// The number of the generation that was hashed.
    pub(super) generation: u64,
    pub(super) checksum: u64,
}

/// Slow if a rail registers the buffer.
pub(super) fn prepare(pool: &Arc<Pool>, target: Option<Deferred<Target>>, len: usize) -> Prepared {
    match target {
        Some(target) => Landing::in_target(pool, target.into_inner(), len)
            .map_err(|(error, target)| (error, Some(Deferred::new(target)))),
        None => Landing::allocate(pool, len).map_err(|error| (error, None)),
    }
}

impl Chore {
    /// Whether short chores should not have to wait for it.
    pub fn is_long(&self) -> bool {
        self.len > BLOCK
    }

    /// Whether it serves a peer's fetch, and not one of this rank's.
    pub fn is_for_reader(&self) -> bool {
        matches!(self.work, Work::Hash { .. } | Work::Discard(_))
    }

    pub fn run(self) -> Option<Done> {
        match self.work {
            Work::Prepare { id, pool, target } => {
                Some(Done::Prepared(id, prepare(&pool, target.take()?, self.len)))
            }
            Work::Hash { token, id, generation: input, range } => {
                let generation = input.take()?;
                let checksum = generation.checksum(range, || input.is_wanted())?;
                let generation = generation.meta().generation;
                Some(Done::Hashed(Hashed { token, id, generation, checksum }))
            }
            Work::Deliver { fetch, arrived } => {
                Some(Done::Delivered(fetch, arrived.take()?.deliver(|| arrived.is_wanted())))
            }
            Work::Discard(memory) => {
                memory.discard();
                None
            }
        }
    }
}
