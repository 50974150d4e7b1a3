//! Carries out what relaying needs: buffers for parts, and the copies to and from an attempt's.

use std::sync::Arc;

use super::delivery::{Arrived, Bytes};
use super::state::State;
use super::task::{Task, Work};
use crate::error::Result;
use crate::fetch::FetchId;
use crate::key::Rank;
use crate::memory::{Batch, BatchMut, Deferred, Exposed, Landed, Landing, Pool, Tap};
use crate::protocol::Action;
use crate::protocol::action::{Path, Relaying, RequestOf};
use crate::protocol::wire::{PartName, RequestId};

/// The slow work of relaying.
pub(super) enum Chore {
    /// Gets the buffer for the fetch of a part.
    Allocate(FetchId, RequestId),
    /// Gets shared pages for an attempt. The second number is theirs.
    AllocatePages(RequestId, RequestId),
    Place {
        attempt: RequestId,
        to: Tap,
        offset: usize,
        bytes: Batch,
    },
    Cut {
        request: RequestOf,
        name: PartName,
        from: Tap,
    },
    Expose(RequestOf, Batch),
}

pub(crate) enum ChoreDone {
    Allocated(FetchId, RequestId, Result<Landing>),
    AllocatedPages(RequestId, RequestId, Option<Landing>),
    Placed(RequestId, usize),
    /// `None` if there was no memory.
    Exposed(RequestOf, Option<Exposed>),
    /// The buffer went before the part was copied out of it.
    Missed(RequestOf, PartName),
}

impl Chore {
    pub fn run(self, pool: &Arc<Pool>, len: usize) -> Option<ChoreDone> {
        Some(match self {
            Self::Allocate(fetch, attempt) => {
                ChoreDone::Allocated(fetch, attempt, Landing::allocate(pool, len))
            }
            Self::AllocatePages(attempt, pages) => {
                let log = |error: &_| log::info!("ranks on this host will copy a batch: {error}");
                let landing = Landing::in_shared_pages(pool, len).inspect_err(log).ok();
                ChoreDone::AllocatedPages(attempt, pages, landing)
            }
            Self::Place { attempt, to, offset, bytes } => {
                to.write(offset, &bytes).then_some(ChoreDone::Placed(attempt, offset))?
            }
            Self::Cut { request, name, from } => {
                let (start, is_copied) = (name.range.as_ref()?.start, std::cell::Cell::new(false));
                let part = Exposed::filled(pool, len, |part| is_copied.set(from.read(start, part)));
                match part {
                    Ok(_) if !is_copied.get() => ChoreDone::Missed(request, name),
                    part => ChoreDone::Exposed(request, part.ok()),
                }
            }
            Self::Expose(request, bytes) => {
                // A part of a finished result would keep all of that, for as long as its guest likes.
                let is_copied =
                    pool.registrars().cost().is_some() || bytes.with_pages(|_, _| ()).is_some();
                let part = match is_copied {
                    true => Exposed::filled(pool, len, |part| part.copy_from_slice(&bytes)),
                    false => Exposed::new(bytes, pool),
                };
                ChoreDone::Exposed(request, part.ok())
            }
        })
    }
}

impl State {
    fn begin_chore(&mut self, peer: Rank, len: usize, chore: Chore) {
        let (pool, work) = (self.fetches.pool.clone(), Work::Relay(Box::new(chore)));
        self.fetches.tasks.push(Task { peer, len, pool, work });
    }

    fn place(&mut self, owner: Rank, attempt: RequestId, offset: usize, bytes: Batch) {
        if let Some(to) = self.fetches.buffers.get_mut(&attempt).map(Landing::tap) {
            self.begin_chore(owner, bytes.len(), Chore::Place { attempt, to, offset, bytes });
        }
    }

    fn on_wanted(&mut self, request: RequestOf, name: PartName) {
        let Self { cx, owner, requester, .. } = self;
        requester.on_wanted(cx, request, name, |it| owner.waiting_guest(it).is_some());
    }

    pub(super) fn relay(&mut self, action: Relaying) {
        let Self { cx, owner, requester, fetches, .. } = self;
        match action {
            Relaying::Join { token, attempt, has_company } => {
                requester.join(cx, token, attempt, has_company);
            }
            Relaying::Moved(attempt) => requester.on_moved(cx, attempt),
            Relaying::Ended { attempt, is_whole } => requester.on_ended(cx, attempt, is_whole),
            Relaying::Wanted { request, name } => self.on_wanted(request, name),
            Relaying::Give { request, pages } => {
                owner.give_part(cx, request, pages.map(|pages| (pages, None)));
            }
            Relaying::Expose { request, bytes } => {
                if let Some(guest) = owner.waiting_guest(request) {
                    self.begin_chore(guest, bytes.len(), Chore::Expose(request, bytes));
                }
            }
            Relaying::Cut { request, attempt, name } => {
                let from = fetches.buffers.get_mut(&attempt).map(Landing::tap);
                match owner.waiting_guest(request).zip(from) {
                    Some((guest, from)) => {
                        self.begin_chore(guest, name.len(), Chore::Cut { request, name, from });
                    }
                    None => owner.give_part(cx, request, None),
                }
            }
            Relaying::CutLast(attempt) => {
                for (request, range) in requester.take_last_parts(attempt) {
                    let from = fetches.buffers.get_mut(&attempt).expect("it is undelivered").tap();
                    let part = BatchMut::zeroed(range.len()).ok();
                    match part
                        .and_then(|mut it| from.read(range.start, &mut it).then(|| it.freeze()))
                    {
                        Some(bytes) => cx
                            .actions
                            .push_back(Action::relaying(Relaying::Expose { request, bytes })),
                        None => owner.give_part(cx, request, None),
                    }
                }
            }
            Relaying::Place { owner, attempt, offset, bytes } => {
                self.place(owner, attempt, offset, bytes);
            }
            Relaying::NeedPages { owner, attempt, pages, len } => {
                self.begin_chore(owner, len, Chore::AllocatePages(attempt, pages));
            }
            Relaying::UsePages { owner, attempt, pages, prefix } => {
                let pages = fetches.buffers.remove(&pages).expect("they were ready");
                let old = fetches.buffers.insert(attempt, pages).map(Landing::unpooled);
                let Some(Landed::Batch(old)) = old.and_then(Landing::finish) else {
                    unreachable!("it is the library's buffer, and no read is in flight")
                };
                if prefix > 0 {
                    self.place(owner, attempt, 0, old.slice(..prefix));
                }
            }
            Relaying::Brought { fetch, len, again, hold } => {
                fetches.note_relayed(fetch, len, again, hold)
            }
            Relaying::DeliverPages { fetch, pages, meta, checksums } => {
                let (bytes, path) = (Bytes::Final(pages), Path::Shared);
                fetches.deliver(cx, fetch, Arrived { bytes, meta, path, checksums });
            }
        }
    }

    pub(super) fn finish_chore(&mut self, done: ChoreDone) {
        let Self { cx, owner, requester, fetches, .. } = self;
        match done {
            ChoreDone::Allocated(fetch, attempt, landing) => {
                let result = landing.map(|landing| _ = fetches.buffers.insert(attempt, landing));
                if !requester.on_part_buffer(cx, (fetch, attempt), result) {
                    fetches.buffers.remove(&attempt);
                }
            }
            ChoreDone::AllocatedPages(attempt, pages, landing) => {
                if requester.on_pages(cx, attempt, landing.is_some()) {
                    fetches.buffers.extend(landing.map(|landing| (pages, landing)));
                }
            }
            ChoreDone::Placed(attempt, offset) => requester.on_placed(cx, attempt, offset),
            ChoreDone::Exposed(request, part) => {
                let part = part.map(|it| (it.batch().clone(), Some(Arc::new(Deferred::new(it)))));
                owner.give_part(cx, request, part);
            }
            ChoreDone::Missed(request, name) => self.on_wanted(request, name),
        }
    }

    pub(super) fn provide_part_buffer(&mut self, fetch: FetchId, attempt: RequestId, len: usize) {
        let pool = &self.fetches.pool;
        let landing = match Landing::reuse(pool, len) {
            Some(warm) => Ok(warm),
            None if !pool.registrars().register_landings() => Landing::allocate(pool, len),
            None => return self.begin_chore(self.cx.rank, len, Chore::Allocate(fetch, attempt)),
        };
        self.finish_chore(ChoreDone::Allocated(fetch, attempt, landing));
    }

    pub(super) fn deliver_part(&mut self, fetch: FetchId, attempt: RequestId) {
        let landed = self.fetches.buffers.remove(&attempt).and_then(Landing::finish);
        let Some(Landed::Batch(part)) = landed else {
            unreachable!("a part lands in the library's buffer, and its reads have ended")
        };
        self.requester.on_part(&mut self.cx, fetch, Ok(part));
    }
}
