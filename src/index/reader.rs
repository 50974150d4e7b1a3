//! The reader's side: finds what a request asks for, and copies it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::table::{self, Changed, Entry, Found};
use super::{earlier_tag, newest_tag};
use crate::key::Key;
use crate::memory::{Batch, Destination, Meta, Pool, Watcher};
use crate::request::Request;

/// How often it looks while the owner writes an entry, which takes far less time than all of these.
const MOST_LOOKS: usize = 64;
/// How often it copies a batch that the owner replaces meanwhile.
const MOST_COPIES: usize = 3;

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
        let mut looks = (0..MOST_LOOKS).map(|_| self.look(request));
        looks.find_map(|look| look.inspect_err(|_| std::hint::spin_loop()).ok())?
    }

    pub fn has(&self, request: &Request) -> bool {
        self.find(request).is_some()
    }

    /// The result and the number of bytes, which go to `destination` if there is one. With `None` the
    /// owner must be asked, as for every error, and the destination may have been written.
    #[inline]
    pub fn fetch(
        &self,
        request: &Request,
        mut destination: Option<&mut Destination>,
        pool: &Arc<Pool>,
    ) -> Option<(Batch, usize)> {
        for _ in 0..MOST_COPIES {
            let found = self.find(request).filter(|_| self.0.is_owner_there() == Some(true))?;
            let Entry { offset, size, version, generation, .. } = found.entry;
            let len = request.selection.len_in(size).ok()?;
            request.options.check_len(len).ok()?;
            let (len, extent) = (len as usize, request.selection.extent().within(size).ok()?);
            let pieces = request.selection.pieces().map(Arc::as_ref);
            let copy = |from: &[u8]| pool.copy(from, pieces, destination.as_deref_mut(), || true);
            let copied =
                self.0.peek(offset + extent.start, (extent.end - extent.start) as _, copy)?;
            if found.is_current() {
                let batch = copied.ok()?.with_meta(Meta { size, version, generation });
                destination.into_iter().for_each(|it| it.set_filled(len));
                return Some((batch, len));
            }
        }
        None
    }
}
