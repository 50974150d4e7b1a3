//! Work that is too slow for the polling thread: registering, hashing, copying and unmapping.

use std::ops::Range;
use std::sync::Arc;

use super::Context;
use super::wire::{RequestId, Token};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Resolver;
use crate::memory::{Batch, Deferred, Exposed, Landed, Landing, Meta, Pool, Target};
use crate::store::{Generation, checksum};

pub(crate) enum Chore {
    /// Gets the buffer that an attempt reads into.
    Prepare { id: RequestId, pool: Arc<Pool>, len: usize, target: Option<Deferred<Target>> },
    /// Hashes what an owner is about to offer.
    Hash { token: Token, id: RequestId, generation: Arc<Generation>, range: Range<usize> },
    /// Checks or copies bytes that have arrived.
    Deliver(Delivery),
    /// Frees the pages of memory that must stay mapped.
    Discard(Arc<Deferred<Exposed>>),
}

/// What a chore gives back to the protocol.
pub(crate) enum Done {
    Prepared { id: RequestId, landing: Result<Landing, (Error, Option<Deferred<Target>>)> },
    Hashed(Hashed),
    Delivered(Outcome),
    Nothing,
}

pub(crate) struct Hashed {
    pub(super) token: Token,
    pub(super) id: RequestId,
    pub(super) generation: Arc<Generation>,
    pub(super) checksum: u64,
}

impl Chore {
    pub fn run(self) -> Done {
        match self {
            Self::Prepare { id, pool, len, target } => {
                let landing = match target {
                    Some(target) => Landing::in_target(&pool, target.into_inner(), len)
                        .map_err(|(error, target)| (error, Some(Deferred::new(target)))),
                    None => Landing::allocate(&pool, len).map_err(|error| (error, None)),
                };
                Done::Prepared { id, landing }
            }
            Self::Hash { token, id, generation, range } => {
                Done::Hashed(Hashed { token, id, checksum: generation.checksum(range), generation })
            }
            Self::Deliver(delivery) => Done::Delivered(delivery.run()),
            Self::Discard(memory) => {
                memory.discard();
                Done::Nothing
            }
        }
    }
}

/// How bytes reached this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    Fabric,
    Shared,
    Copied,
}

/// Bytes that have arrived, on their way to the caller.
pub(crate) struct Delivery {
    pub(super) resolver: Resolver,
    pub(super) bytes: Landed,
    pub(super) meta: Meta,
    pub(super) path: Path,
    pub(super) checksum: Option<u64>,
    /// The bytes are a view that starts off the alignment that results promise.
    pub(super) realign: bool,
}

/// A fetch's result, yet to be counted and handed over.
pub(crate) struct Outcome {
    resolver: Resolver,
    result: Result<Batch>,
    path: Path,
    len: u64,
}

impl Delivery {
    /// Resolves the fetch now if that is quick, and otherwise through a chore.
    pub(super) fn start(self, cx: &mut Context) {
        let copies = self.realign || self.resolver.has_target();
        let is_slow = match &self.bytes {
            Landed::Batch(batch) => copies && batch.len() > 64 << 10,
            Landed::Caller(_) => false,
        };
        match is_slow || self.checksum.is_some() {
            true => cx.chores.push(Chore::Deliver(self)),
            false => self.run().finish(cx),
        }
    }

    fn run(self) -> Outcome {
        let Self { resolver, bytes, meta, mut path, realign, checksum: expected } = self;
        let verify = |bytes: &[u8]| match expected.is_none_or(|sum| sum == checksum(bytes)) {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Checksum,
                "the bytes do not match the owner's checksum: they were damaged on the way, or \
                 the owner's memory changed after it was published",
            )),
        };
        let (len, result) = match bytes {
            Landed::Caller(target) => {
                let mut target = target.into_inner();
                let len = target.filled;
                let verified = verify(&target.bytes()[..len]);
                resolver.return_target(target);
                (len, verified.map(|()| Batch::default()))
            }
            Landed::Batch(batch) => {
                if path == Path::Shared && (realign || resolver.has_target()) {
                    path = Path::Copied;
                }
                let hand_over = |batch: Batch| match realign && !resolver.has_target() {
                    true => Batch::copy_from(&batch),
                    false => resolver.fill_target(batch),
                };
                (batch.len(), verify(&batch).and_then(|()| hand_over(batch)))
            }
        };
        let result = result.map(|batch| batch.with_meta(meta));
        Outcome { resolver, result, path, len: len as u64 }
    }
}

impl Outcome {
    pub fn finish(self, cx: &mut Context) {
        let counters = cx.ledger.of(self.resolver.owner());
        if self.result.is_ok() {
            counters.fetches += 1;
            *match self.path {
                Path::Fabric => &mut counters.fabric_bytes,
                Path::Shared => &mut counters.shared_bytes,
                Path::Copied => &mut counters.copied_bytes,
            } += self.len;
        } else {
            counters.errors += 1;
        }
        self.resolver.set(self.result);
    }
}
