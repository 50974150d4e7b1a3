//! The owner's side: which batches are listed, and the table's size.

use std::sync::Arc;

use super::table::{Entry, Table};
use super::{earlier_tag, newest_tag};
use crate::key::Key;
use crate::memory::{Arena, Batch, Block, Cells, Deferred, Meta, SHORT_BELOW};

const FEWEST_CELLS: usize = 64;
/// Twice as many cells take 32 MiB, and growing to that holds up serving for milliseconds.
const MOST_ENTRIES: usize = 256 << 10;

/// A batch's bytes and name in the arena. It must outlive its entry.
pub(crate) struct Listing {
    entry: Entry,
    _blocks: Deferred<(Arc<Block>, Option<Block>)>,
}

/// How a generation is found.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// By its key.
    Newest,
    /// By its key and its version.
    Earlier,
}

impl Listing {
    /// Copies a short batch to the arena, unless it is there. `None` if readers must ask for it.
    pub fn new(arena: &Arc<Arena>, key: &Key, batch: &Batch) -> Option<Self> {
        (arena.is_shared() && batch.len() < SHORT_BELOW).then_some(())?;
        let copy = || arena.copy_of(batch).map(|copy| (copy.offset(), Arc::new(copy)));
        let (offset, bytes) = batch.place_in(arena).or_else(copy)?;
        let (stored_key, name_len, name) = match key {
            Key::Int(key) => (*key, None, None),
            Key::Name(name) => {
                let copy = arena.store(name)?;
                (copy.offset(), Some(name.len().try_into().ok()?), Some(copy))
            }
        };
        let (tag, key) = (newest_tag(key), stored_key);
        let entry = Entry { tag, key, name_len, offset, ..Entry::default() };
        Some(Self { entry, _blocks: Deferred::new((bytes, name)) })
    }

    fn entry(&self, Meta { size, version, generation }: Meta, role: Role) -> Entry {
        let tag = match role {
            Role::Newest => self.entry.tag,
            Role::Earlier => earlier_tag(self.entry.tag, version),
        };
        Entry { tag, size, version, generation, ..self.entry }
    }
}

/// A generation, if it has a listing.
pub(crate) type Listed<'a> = Option<(&'a Listing, Meta)>;

/// Adding to it may quietly fail, which only makes readers ask. Removing never does.
pub(crate) struct Index {
    arena: Arc<Arena>,
    cells: Option<Deferred<Cells>>,
    len: usize,
}

impl Index {
    pub fn new(arena: Arc<Arena>) -> Self {
        Self { arena, cells: None, len: 0 }
    }

    /// What a reader needs.
    pub fn attachment(&self) -> Option<Batch> {
        self.arena.attachment()
    }

    fn table(&self) -> Table<'_> {
        Table(self.cells.as_ref().map_or(&[], |cells| cells.all()))
    }

    fn position(&self, listed: Listed<'_>, role: Role) -> Option<usize> {
        let (listing, meta) = listed?;
        self.table().position(listing.entry(meta, role).tag, meta.generation)
    }

    fn resize(&mut self, count: usize) -> Option<()> {
        let cells = self.arena.cells(count.max(FEWEST_CELLS))?;
        let table = Table(cells.all());
        self.table().entries().for_each(|entry| table.insert(entry));
        table.install(self.arena.root(), cells.offset());
        self.cells = Some(Deferred::new(cells));
        Some(())
    }

    pub fn add(&mut self, listed: Listed<'_>, role: Role) {
        let Some((listing, meta)) = listed else { return };
        if self.len >= MOST_ENTRIES {
            return self.arena.refuse("its index is full").unwrap_or_default();
        }
        let count = self.table().0.len();
        if 2 * self.len < count || self.resize(2 * count).is_some() {
            self.table().insert(listing.entry(meta, role));
            self.len += 1;
        }
    }

    /// Does nothing unless the generation has an entry in that role.
    pub fn remove(&mut self, listed: Listed<'_>, role: Role) {
        if let Some(at) = self.position(listed, role) {
            self.table().remove(at);
            self.len -= 1;
        }
    }

    /// Makes `new` the newest of its key, with no moment at which readers miss.
    pub fn replace(&mut self, old: Listed<'_>, new: Listed<'_>) {
        match (self.position(old, Role::Newest), new) {
            (Some(at), Some((new, meta))) => {
                self.table().replace(at, new.entry(meta, Role::Newest))
            }
            _ => {
                self.remove(old, Role::Newest);
                self.add(new, Role::Newest);
            }
        }
    }

    pub fn clear(&mut self) {
        Table(&[]).install(self.arena.root(), 0);
        (self.cells, self.len) = (None, 0);
    }

    pub fn shrink(&mut self) {
        if self.table().0.len() > FEWEST_CELLS.max(16 * self.len) {
            self.resize((4 * self.len).next_power_of_two());
        }
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.clear();
    }
}
