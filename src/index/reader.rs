//! The reader's side: finds what a request asks for, and copies it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::table::{self, Changed, Entry, Found};
use super::{earlier_tag, newest_tag};
use crate::key::Key;
use crate::memory::{Batch, Destination, Meta, Pieces, Pool, SHORT_BELOW, Watcher};
use crate::request::Request;

/// How often it looks while the owner writes an entry, which takes far less time than all of these.
const MOST_LOOKS: usize = 64;
/// How often it copies a batch that the owner replaces meanwhile.
const MOST_COPIES: usize = 3;
/// More take longer than a copy of the longest batch.
const MOST_PIECES: usize = 16 << 10;

/// One owner's index. Threads may share it.
pub(crate) struct Reader(Watcher);

impl Reader {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        Watcher::new(file).map(Self)
    }

    /// Whether the owner has exited, or closed its transport.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_owner_there() == Some(false)
    }

    #[inline]
    fn look_up(&self, key: &Key, tag: u64) -> Result<Option<Found<'_>>, Changed> {
        let has_key = |entry: &Entry| match (key, entry.name_len) {
            (Key::Int(key), None) => entry.key == *key,
            (Key::Name(name), Some(len)) => {
                self.0.peek(entry.key, len.into(), |stored| **name == *stored) == Some(true)
            }
            _ => false,
        };
        table::find(self.0.root(), |offset, count| self.0.cells(offset, count), tag, has_key)
    }

    #[inline]
    fn look(&self, Request { key, options, .. }: &Request) -> Result<Option<Found<'_>>, Changed> {
        let is_wanted = |it: &Found<'_>| options.allows(it.entry.version, it.entry.generation);
        let tag = newest_tag(key);
        match (self.look_up(key, tag)?.filter(is_wanted), options.version) {
            (None, Some(version)) => {
                Ok(self.look_up(key, earlier_tag(tag, version))?.filter(is_wanted))
            }
            (newest, _) => Ok(newest),
        }
    }

    #[inline]
    fn find(&self, request: &Request) -> Option<Found<'_>> {
        // Only the owner can pin a batch, or hash the memory that was published.
        (!request.options.hold && !request.options.checksum).then_some(())?;
        // Pieces may overlap, so a short batch does not bound the work.
        let is_brief = |it: &Arc<Pieces>| it.count() <= MOST_PIECES && it.len < SHORT_BELOW as u64;
        request.selection.pieces().is_none_or(is_brief).then_some(())?;
        let mut looks = (0..MOST_LOOKS).map(|_| self.look(request));
        looks.find_map(|look| look.inspect_err(|_| std::hint::spin_loop()).ok())?
    }

    pub fn has(&self, request: &Request) -> bool {
        self.find(request).is_some()
    }

    /// The result and the number of bytes, which go to `destination` if there is one. With `None` the
    /// owner must be asked, as for every error and for over `most` bytes.
    #[inline]
    pub fn fetch(
        &self,
        request: &Request,
        most: usize,
        mut destination: Option<&mut Destination>,
        pool: &Arc<Pool>,
    ) -> Option<(Batch, usize)> {
        let Request { selection, options, .. } = request;
        let pieces = selection.pieces().map(Arc::as_ref);
        // A copy that is thrown away must spoil only what the next one, of any generation, overwrites.
        let has_one_len = options.exact_len.is_some()
            || options.generation.is_some()
            || selection.extent().end.is_some();
        for _ in 0..MOST_COPIES {
            let found = self.find(request).filter(|_| self.0.is_owner_there() == Some(true))?;
            let Entry { offset, size, version, generation, .. } = found.entry;
            let len = selection.len_in(size).ok().filter(|&len| len <= most as u64)?;
            options.check_len(len).ok()?;
            let (len, extent) = (len as usize, selection.extent().within(size).ok()?);
            let direct = destination.as_deref_mut().filter(|_| has_one_len);
            let copy = |from: &[u8]| pool.copy(from, pieces, direct, || true);
            let copied =
                self.0.peek(offset + extent.start, (extent.end - extent.start) as _, copy)?;
            if !found.is_current() {
                continue;
            }
            let mut batch = copied.ok()?;
            if let Some(destination) = destination {
                if !has_one_len {
                    batch = pool.copy(&batch, None, Some(destination), || true).ok()?;
                }
                destination.set_filled(len);
            }
            return Some((batch.with_meta(Meta { size, version, generation }), len));
        }
        None
    }
}
