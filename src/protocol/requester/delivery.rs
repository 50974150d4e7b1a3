//! The last step of a fetch: checking and copying bytes that have arrived.
//!
//! The owner has no more part in it, but the fetch can still be cancelled or pass its deadline.

use std::time::Duration;

use super::job::Job;
use super::{FetchId, Requester, reject};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Resolver;
use crate::memory::{Batch, BatchMut, Deferred, Landed, Meta, Target};
use crate::protocol::chore::{Order, Work};
use crate::protocol::{Chore, Context};
use crate::store::{BLOCK, checksum};

/// Longer copies are left to a helper thread.
const QUICK_COPY: usize = 64 << 10;

/// How bytes reached this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    Fabric,
    Shared,
    Copied,
}

/// Bytes on their way to the caller.
pub(crate) struct Arrived {
    pub(super) bytes: Landed,
    /// The caller's buffer, if the bytes have yet to be copied there.
    pub(super) target: Option<Deferred<Target>>,
    pub(super) meta: Meta,
    pub(super) path: Path,
    pub(super) checksum: Option<u64>,
    /// The bytes are a view that starts off the alignment that results promise.
    pub(super) realign: bool,
}

/// A fetch's result, yet to be counted and handed over.
pub(crate) struct Delivered {
    result: Result<Batch>,
    target: Option<Deferred<Target>>,
    path: Path,
    len: usize,
}

/// A fetch whose bytes are with a chore.
pub(super) struct Delivering {
    resolver: Resolver,
    /// When it must end, and the time that the request allowed.
    deadline: Option<(Duration, Duration)>,
    /// An error here waits for the chore to give back the caller's buffer.
    order: Result<Order<Arrived>>,
}

fn called_off() -> Error {
    Error::new(ErrorKind::Failed, "the fetch was called off")
}

fn copy(from: &[u8], to: &mut [u8], is_wanted: impl Fn() -> bool) -> Result<()> {
    from.chunks(BLOCK).zip(to[..from.len()].chunks_mut(BLOCK)).try_for_each(|(from, to)| {
        is_wanted().then(|| to.copy_from_slice(from)).ok_or_else(called_off)
    })
}

impl Arrived {
    fn len(&self) -> usize {
        match &self.bytes {
            Landed::Batch(batch) => batch.len(),
            Landed::Caller(target) => target.filled,
        }
    }

    fn copies(&self) -> bool {
        self.realign || self.target.is_some()
    }

    fn into_target(self) -> Option<Deferred<Target>> {
        match self.bytes {
            Landed::Caller(target) => Some(target),
            Landed::Batch(_) => self.target,
        }
    }

    #[inline]
    pub fn deliver(mut self, is_wanted: impl Fn() -> bool) -> Delivered {
        let path =
            if self.path == Path::Shared && self.copies() { Path::Copied } else { self.path };
        let (len, meta) = (self.len(), self.meta);
        let verified = self.verify(&is_wanted);
        let (result, target) = match (self.bytes, self.target) {
            (Landed::Caller(target), _) => (verified.map(|()| Batch::default()), Some(target)),
            (Landed::Batch(batch), Some(mut target)) => {
                target.filled = len;
                let copied = verified.and_then(|()| copy(&batch, target.bytes(), is_wanted));
                (copied.map(|()| Batch::default()), Some(target))
            }
            (Landed::Batch(batch), None) if self.realign => {
                let aligned = verified.and_then(|()| {
                    let mut aligned = BatchMut::zeroed(len)?;
                    copy(&batch, &mut aligned, is_wanted).map(|()| aligned.freeze())
                });
                (aligned, None)
            }
            (Landed::Batch(batch), None) => (verified.map(|()| batch), None),
        };
        Delivered { result: result.map(|batch| batch.with_meta(meta)), target, path, len }
    }

    #[inline]
    fn verify(&mut self, is_wanted: impl Fn() -> bool) -> Result<()> {
        let Some(expected) = self.checksum else { return Ok(()) };
        let len = self.len();
        let bytes = match &mut self.bytes {
            Landed::Batch(batch) => &batch[..],
            Landed::Caller(target) => &target.bytes()[..len],
        };
        match checksum(bytes, is_wanted).ok_or_else(called_off)? == expected {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Checksum,
                "the bytes do not match the owner's checksum: they were damaged on the way, or \
                 the owner's memory changed after it was published",
            )),
        }
    }
}

impl Delivered {
    #[inline]
    fn hand_over(self, cx: &mut Context, resolver: &Resolver) {
        if let Some(target) = self.target {
            resolver.return_target(target.into_inner());
        }
        let batch = match self.result {
            Ok(batch) => batch,
            Err(error) => return reject(cx, resolver, error),
        };
        let counters = cx.ledger.of(resolver.owner());
        counters.fetches += 1;
        *match self.path {
            Path::Fabric => &mut counters.fabric_bytes,
            Path::Shared => &mut counters.shared_bytes,
            Path::Copied => &mut counters.copied_bytes,
        } += self.len as u64;
        resolver.set(Ok(batch));
    }
}

impl Requester {
    /// Resolves the fetch now if that is quick, and otherwise through a chore.
    #[inline]
    pub(super) fn deliver(&mut self, cx: &mut Context, fetch: FetchId, mut arrived: Arrived) {
        let Some(Job { resolver: Some(resolver), deadline, options, .. }) = self.take_job(fetch)
        else {
            return;
        };
        arrived.target = resolver.take_target().map(Deferred::new);
        let len = arrived.len();
        if arrived.checksum.is_none() && (len <= QUICK_COPY || !arrived.copies()) {
            return arrived.deliver(|| true).hand_over(cx, &resolver);
        }
        let (order, arrived) = Order::new(arrived);
        let work = Work::Deliver { fetch, arrived };
        cx.chores.push(Chore { peer: resolver.owner(), len, work });
        self.deadlines.extend(deadline.map(|deadline| (deadline, fetch)));
        let deadline = deadline.zip(options.deadline);
        self.delivering.insert(fetch, Delivering { resolver, deadline, order: Ok(order) });
    }

    pub(super) fn take_delivering(&mut self, fetch: FetchId) -> Option<Delivering> {
        let delivering = self.delivering.remove(&fetch)?;
        if let Some((deadline, _)) = delivering.deadline {
            self.deadlines.remove(&(deadline, fetch));
        }
        Some(delivering)
    }

    pub fn on_delivered(&mut self, cx: &mut Context, fetch: FetchId, mut delivered: Delivered) {
        if let Some(Delivering { resolver, order, .. }) = self.take_delivering(fetch) {
            if let Err(error) = order {
                delivered.result = Err(error);
            }
            delivered.hand_over(cx, &resolver);
        }
    }

    pub(super) fn fail_delivery(&mut self, cx: &mut Context, fetch: FetchId, error: Error) {
        let Some(Delivering { resolver, order, .. }) = self.take_delivering(fetch) else { return };
        match order.ok().and_then(Order::recall).and_then(Arrived::into_target) {
            Some(target) => resolver.return_target(target.into_inner()),
            None if resolver.has_target() && !self.is_closing => {
                let waiting = Delivering { resolver, deadline: None, order: Err(error) };
                return drop(self.delivering.insert(fetch, waiting));
            }
            None => {}
        }
        reject(cx, &resolver, error);
    }
}

impl Delivering {
    /// The time that the request allowed.
    pub fn allowed(&self) -> Option<Duration> {
        self.deadline.map(|(_, allowed)| allowed)
    }

    pub fn into_resolver(self) -> Resolver {
        self.resolver
    }
}
