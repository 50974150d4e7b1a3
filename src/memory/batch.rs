//! Immutable, shared bytes: what is published and what a fetch gives.

use std::ops::{Bound, Deref, RangeBounds};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fmt, io, slice};

use bytes::Bytes;

use super::arena::{Arena, Block, Seen};
use super::deferred::Deferred;
use super::mapping::{FileMode, Mapping};
use super::pool::Pooled;
use super::quota::Quota;
use super::shared::SealedFile;
use super::{ALIGN, BatchMut, headroom, view};
use crate::error::{Error, Result};
use crate::fork::Unshared;

/// What the owner says about the batch that some bytes came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    /// The size of the whole batch, even if only a range was fetched.
    pub size: u64,
    /// The version that it was published with, or 0.
    pub version: u64,
    /// Identifies one publish among all of its owner's.
    pub generation: u64,
}

/// Whatever keeps a batch's bytes alive.
pub(super) enum Storage {
    Heap(#[expect(dead_code, reason = "held for its destructor")] Vec<u8>),
    Mapped(Mapping),
    /// In an arena.
    Seen(Seen),
    /// The same, in a handle that only the library has.
    Unseen(Arc<Block>),
    /// No bytes, but a descriptor to send.
    File(Arc<Unshared<OwnedFd>>),
    Shared(SealedFile),
    /// A private mapping of a memfd.
    View(Mapping, #[expect(dead_code, reason = "held for its destructor")] Quota),
    Guarded(Batch, Arc<dyn Send + Sync>),
    Pooled(#[expect(dead_code, reason = "held for its destructor")] Pooled),
    Foreign(#[expect(dead_code, reason = "held for its destructor")] Box<dyn Send + Sync>),
}

/// Immutable bytes that are cheap to clone and slice, and may outlive their transport.
///
/// A fetched batch starts at a multiple of 64 bytes. The one exception is a rank's own whole
/// batch, which is the very memory that it published.
#[derive(Clone)]
pub struct Batch {
    start: NonNull<u8>,
    len: usize,
    meta: Meta,
    storage: Arc<Deferred<Storage>>,
}

// SAFETY: the bytes never change, and their storage is `Send + Sync`.
unsafe impl Send for Batch {}
// SAFETY: as above.
unsafe impl Sync for Batch {}

impl Batch {
    /// # Safety
    /// `storage` must keep `len` initialised bytes at `start` valid and unchanged.
    pub(super) unsafe fn new(start: NonNull<u8>, len: usize, storage: Storage) -> Self {
        let meta = Meta { size: len as u64, ..Meta::default() };
        Self { start, len, meta, storage: Arc::new(Deferred::new(storage)) }
    }

    /// Wraps the bytes of `owner` without copying them. `owner` is dropped, on any thread, when
    /// no clone or reader needs them.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        let bytes = NonNull::from((*owner).as_ref());
        // SAFETY: the slice borrows from `owner`, which now neither moves nor is touched again.
        unsafe { Self::new(bytes.cast(), bytes.len(), Storage::Foreign(Box::new(owner))) }
    }

    /// Maps the whole of `file`, without copying it. Unless a NIC has locked them, pages that are
    /// not cached are read as they are served, and the rank serves nobody else meanwhile. On
    /// verbs, the kernel copies the pages as it locks them.
    ///
    /// # Safety
    /// No process may change or shorten the file while the batch, a clone or a reader uses it.
    pub unsafe fn map_file(file: &std::fs::File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        let len = metadata.len() as usize;
        let mapping = Mapping::file(file.as_fd(), 0..len, FileMode::Read)?;
        // Nothing writes to it, but verbs' registration cache takes only writable memory.
        mapping.allow_writes();
        // SAFETY: the mapping covers the file, which the caller keeps unchanged.
        Ok(unsafe { Self::new(mapping.start(), len, Storage::Mapped(mapping)) })
    }

    /// An aligned copy of `bytes`.
    pub fn copy_from(bytes: &[u8]) -> Result<Self> {
        if bytes.len() >= super::batch_mut::MAPPED_FROM {
            let mut copy = BatchMut::zeroed(bytes.len())?;
            copy.copy_from_slice(bytes);
            return Ok(copy.freeze());
        }
        let mut heap = headroom::vector(bytes.len() + ALIGN)?;
        let padding = heap.as_ptr().align_offset(ALIGN);
        heap.resize(padding, 0);
        heap.extend_from_slice(bytes);
        let start = NonNull::from(&mut heap[padding..]).cast();
        // SAFETY: a vector's contents stay in place when it moves, and nothing writes them again.
        Ok(unsafe { Self::new(start, bytes.len(), Storage::Heap(heap)) })
    }

    /// The same bytes in memory that nothing else sees, to change in place. The batch comes back
    /// with an error.
    ///
    /// A fetched batch that has no clone or slice is not copied, and pages that are shared on this
    /// host are copied only as they are written. Anything else is copied once.
    pub fn into_mut(mut self) -> Result<BatchMut, (Error, Self)> {
        if !(self.is_aligned() && self.make_writable()) {
            self = match self.private_copy(&self) {
                Ok(copy) => copy,
                Err(error) => return Err((error, self)),
            };
        }
        // SAFETY: either way it is aligned and writable, and has no other handle.
        Ok(unsafe { BatchMut::from_unique(self) })
    }

    /// Says whether this is the only handle, to memory that no other process sees a write to.
    fn make_writable(&mut self) -> bool {
        match Arc::get_mut(&mut self.storage).map(|storage| &mut **storage) {
            Some(Storage::Heap(_) | Storage::Pooled(_)) => true,
            Some(Storage::Seen(Seen(block))) => Arc::get_mut(block).is_some(),
            Some(Storage::Mapped(mapping) | Storage::View(mapping, _)) => mapping.allow_writes(),
            Some(Storage::Guarded(inner, _)) => inner.make_writable(),
            Some(
                Storage::Shared(_) | Storage::Foreign(_) | Storage::Unseen(_) | Storage::File(_),
            )
            | None => false,
        }
    }

    /// An aligned, writable copy of `part` of this batch, with the same guards.
    fn private_copy(&self, part: &[u8]) -> Result<Self> {
        let mapped = match &**self.storage {
            Storage::Guarded(inner, guard) => {
                return Ok(inner.private_copy(part)?.guarded_by(guard.clone()));
            }
            Storage::Shared(shared) if part.len() >= super::batch_mut::MAPPED_FROM => {
                let start = part.as_ptr().addr() - shared.mapping.start().addr().get();
                let map = |file: BorrowedFd<'_>| {
                    view::map(file, start..start + part.len(), Quota::take(part.len())?)
                };
                shared.with_file(map).and_then(io::Result::ok)
            }
            _ => None,
        };
        let mapped =
            mapped.and_then(|mut it| (it.is_aligned() && it.make_writable()).then_some(it));
        mapped.map_or_else(|| Self::copy_from(part), Ok)
    }

    /// Lends the sealed memfd that holds exactly this batch, if there is one.
    pub(crate) fn with_file<R>(&self, work: impl FnOnce(BorrowedFd<'_>) -> R) -> Option<R> {
        match &**self.storage {
            Storage::Shared(shared) if shared.holds_exactly(self.start, self.len) => {
                shared.with_file(work)
            }
            Storage::Guarded(inner, _) if (inner.start, inner.len) == (self.start, self.len) => {
                inner.with_file(work)
            }
            Storage::File(file) => Some(work(file.as_fd())),
            _ => None,
        }
    }

    /// Lends the sealed memfd that has these bytes among its own, if there is one, and their offset.
    pub(crate) fn with_pages<R>(&self, work: impl FnOnce(BorrowedFd<'_>, u64) -> R) -> Option<R> {
        let Storage::Shared(shared) = self.unguarded() else { return None };
        let offset = self.start.addr().get() - shared.mapping.start().addr().get();
        shared.with_file(|file| work(file, offset as u64))
    }

    fn unguarded(&self) -> &Storage {
        match &**self.storage {
            Storage::Guarded(inner, _) => inner.unguarded(),
            storage => storage,
        }
    }

    /// An empty batch for which [`with_file`](Self::with_file) lends `file`.
    pub(super) fn of_file(file: Arc<Unshared<OwnedFd>>) -> Self {
        Self { storage: Arc::new(Deferred::new(Storage::File(file))), ..Self::default() }
    }

    /// The offset of these bytes in `arena`, if they are there, and the block that has them.
    pub(crate) fn place_in(&self, arena: &Arc<Arena>) -> Option<(u64, Arc<Block>)> {
        let (Storage::Seen(Seen(block)) | Storage::Unseen(block)) = self.unguarded() else {
            return None;
        };
        let skipped = self.start.addr().get() - block.start.addr().get();
        block.is_in(arena).then(|| (block.offset() + skipped as u64, block.clone()))
    }

    /// The same bytes in a handle that a fork need not copy. The program may get it only through
    /// [`shown`](Self::shown).
    pub(crate) fn hidden(self) -> Self {
        let Storage::Seen(Seen(block)) = &**self.storage else { return self };
        Self { storage: Arc::new(Deferred::new(Storage::Unseen(block.clone()))), ..self }
    }

    pub(super) fn shown(self) -> Self {
        let Storage::Unseen(block) = &**self.storage else { return self };
        Self { storage: Arc::new(Deferred::new(Storage::Seen(Seen::new(block.clone())))), ..self }
    }

    /// The size, version and generation of the batch that these bytes came from.
    pub fn meta(&self) -> Meta {
        self.meta
    }

    /// Sets what [`meta`](Self::meta) returns. For backends.
    #[must_use]
    pub fn with_meta(mut self, meta: Meta) -> Self {
        self.meta = meta;
        self
    }

    /// Ties `guard` to these bytes: it is dropped with the last clone or slice of the result.
    #[must_use]
    pub fn with_guard(self, guard: impl Send + Sync + 'static) -> Self {
        self.guarded_by(Arc::new(guard))
    }

    fn guarded_by(self, guard: Arc<dyn Send + Sync>) -> Self {
        let (start, len, meta) = (self.start, self.len, self.meta);
        // SAFETY: the new storage contains the old one.
        unsafe { Self::new(start, len, Storage::Guarded(self, guard)) }.with_meta(meta)
    }

    /// A part of the bytes, sharing their memory.
    ///
    /// # Panics
    /// If the range is out of bounds, as slicing does.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range: (Bound<_>, Bound<_>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        let part = NonNull::from(&self[range]);
        Self { start: part.cast(), len: part.len(), ..self.clone() }
    }

    /// The slice that `part` borrows, or `None` if it is other memory.
    pub(crate) fn slice_of(&self, part: &[u8]) -> Option<Self> {
        let start = part.as_ptr().addr().checked_sub(self.start.addr().get())?;
        (start + part.len() <= self.len).then(|| self.slice(start..start + part.len()))
    }

    /// Whether holding it keeps only a short allocation of our own alive.
    pub(crate) fn is_light(&self) -> bool {
        match &**self.storage {
            Storage::Unseen(block) => block.len < super::batch_mut::MAPPED_FROM,
            storage => matches!(storage, Storage::Heap(_)),
        }
    }

    /// The pointer that it was made with, which may reach past its length.
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// # Safety
    /// As for [`new`](Self::new).
    pub(super) unsafe fn set_len(&mut self, len: usize) {
        self.len = len;
    }

    /// Whether every other handle has gone, weak ones too, and all their reads happened before.
    pub(super) fn may_overwrite(&mut self) -> bool {
        Arc::get_mut(&mut self.storage).is_some()
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.start.addr().get().is_multiple_of(ALIGN)
    }

    pub(crate) fn downgrade(&self) -> WeakBatch {
        WeakBatch { start: self.start, len: self.len, storage: Arc::downgrade(&self.storage) }
    }

    pub(super) fn is_unique(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
    }

    /// Frees the pages but keeps the range mapped, where the storage allows it.
    ///
    /// # Safety
    /// No other handle may exist, and only a NIC may look at the bytes afterwards.
    pub(super) unsafe fn discard(&self) {
        let mapping = match &**self.storage {
            Storage::Mapped(mapping) => mapping,
            Storage::Shared(shared) => {
                shared.close();
                &shared.mapping
            }
            Storage::View(mapping, _) => mapping,
            _ => return,
        };
        // SAFETY: passed on from the caller.
        unsafe { mapping.discard() }
    }
}

/// A handle that does not keep the bytes alive.
pub(crate) struct WeakBatch {
    start: NonNull<u8>,
    len: usize,
    storage: Weak<Deferred<Storage>>,
}

// SAFETY: the pointer is used only through a `Batch`, which is `Send + Sync`.
unsafe impl Send for WeakBatch {}
// SAFETY: as above.
unsafe impl Sync for WeakBatch {}

impl WeakBatch {
    pub fn is_alive(&self) -> bool {
        self.storage.strong_count() > 0
    }

    pub fn upgrade(&self) -> Option<Batch> {
        let storage = self.storage.upgrade()?;
        Some(Batch { start: self.start, len: self.len, meta: Meta::default(), storage })
    }
}

impl Deref for Batch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `storage` keeps these bytes valid and unchanged.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Batch {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Default for Batch {
    fn default() -> Self {
        let aligned = NonNull::without_provenance(ALIGN.try_into().expect("not zero"));
        // SAFETY: an empty slice needs no memory.
        unsafe { Self::new(aligned, 0, Storage::Heap(Vec::new())) }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len).field("meta", &self.meta).finish()
    }
}

impl From<BatchMut> for Batch {
    fn from(batch: BatchMut) -> Self {
        batch.freeze()
    }
}

impl From<Vec<u8>> for Batch {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

impl From<Bytes> for Batch {
    fn from(bytes: Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

impl From<Batch> for Bytes {
    fn from(batch: Batch) -> Self {
        Self::from_owner(batch)
    }
}
