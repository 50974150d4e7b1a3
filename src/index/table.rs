//! A hash table that one process writes, and others read with no lock.
//!
//! Each cell has a count, which is odd while the cell is being written. A reader notes the counts of
//! the root and of its entry, copies the batch, and keeps the copy if neither has changed. The writer
//! changes one of them before it reuses anything that they lead to. A reader may miss an entry that
//! is there, and then asks the owner.
//!
//! `tests/index_model.rs` compiles this file a second time, with loom's types as `super::sync`.

use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicU64, fence};

/// The count, and then the fields.
type Cell = [AtomicU64; 8];
type Fields = [u64; 7];

/// One generation of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// A hash of what it is found by. It is 0 only in an empty cell.
    pub tag: u64,
    /// An integer key, or the offset of a name.
    pub key: u64,
    /// `None` for an integer.
    pub name_len: Option<u8>,
    pub offset: u64,
    pub size: u64,
    pub version: u64,
    pub generation: u64,
}

impl From<Entry> for Fields {
    fn from(it: Entry) -> Self {
        let name_len = it.name_len.map_or(0, |len| u64::from(len) + 1);
        [it.tag, it.key, name_len, it.offset, it.size, it.version, it.generation]
    }
}

impl From<Fields> for Entry {
    #[inline]
    fn from([tag, key, name_len, offset, size, version, generation]: Fields) -> Self {
        let name_len = name_len.checked_sub(1).map(|len| len as u8);
        Self { tag, key, name_len, offset, size, version, generation }
    }
}

#[inline]
fn fields(cell: &Cell) -> Fields {
    std::array::from_fn(|at| cell[at + 1].load(Relaxed))
}

fn write(cell: &Cell, fields: impl Into<Fields>) {
    let count = cell[0].load(Relaxed);
    cell[0].store(count + 1, Relaxed);
    fence(Release);
    cell[1..].iter().zip(fields.into()).for_each(|(word, field)| word.store(field, Relaxed));
    cell[0].store(count + 2, Release);
}

/// A cell's count, as a reader found it.
#[derive(Clone, Copy)]
struct Stamp<'a>(&'a AtomicU64, u64);

impl Stamp<'_> {
    #[inline]
    fn holds(self) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) == self.1
    }
}

/// The cell or the table changed while it was read, or the writer stopped in the middle.
pub(crate) struct Changed;

#[inline]
fn read(cell: &Cell) -> Result<(Stamp<'_>, Fields), Changed> {
    let stamp = Stamp(&cell[0], cell[0].load(Relaxed));
    fence(Acquire);
    let fields = fields(cell);
    (stamp.1.is_multiple_of(2) && stamp.holds()).then_some((stamp, fields)).ok_or(Changed)
}

/// Where an entry with this tag may be, in order. `len` is a power of two.
#[inline]
fn places(tag: u64, len: usize) -> impl Iterator<Item = usize> {
    (0..len).map(move |step| (tag as usize).wrapping_add(step) & (len - 1))
}

/// An entry that was in the table a moment ago.
pub(crate) struct Found<'a> {
    pub entry: Entry,
    stamps: [Stamp<'a>; 2],
}

impl Found<'_> {
    /// Whether all that has been read of the entry's batch and name was theirs.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.stamps.iter().all(|stamp| stamp.holds())
    }
}

/// Finds the first entry with `tag` that `is_it`. `cells` gives so many cells at an offset, and like
/// `is_it` must be safe for any arguments.
#[inline]
pub(crate) fn find<'a>(
    root: &'a Cell,
    cells: impl FnOnce(u64, u64) -> Option<&'a [Cell]>,
    tag: u64,
    is_it: impl Fn(&Entry) -> bool,
) -> Result<Option<Found<'a>>, Changed> {
    let (of_root, [offset, len, ..]) = read(root)?;
    let Some(cells) = cells(offset, len) else { return Ok(None) };
    for at in places(tag, cells.len()) {
        let (of_cell, fields) = read(&cells[at])?;
        let found = Found { entry: fields.into(), stamps: [of_root, of_cell] };
        let is_wanted = found.entry.tag == tag && is_it(&found.entry);
        match found.entry.tag {
            _ if !found.is_current() => return Err(Changed),
            _ if is_wanted => return Ok(Some(found)),
            0 => break,
            _ => {}
        }
    }
    Ok(None)
}

/// The writer's side. The number of cells is 0 or a power of two, and one always stays empty.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a>(pub &'a [Cell]);

impl Table<'_> {
    fn entry(self, at: usize) -> Entry {
        fields(&self.0[at]).into()
    }

    pub fn entries(self) -> impl Iterator<Item = Entry> {
        (0..self.0.len()).map(move |at| self.entry(at)).filter(|entry| entry.tag != 0)
    }

    /// Sends readers to this table, which is at `offset`. The last one may then be reused.
    pub fn install(self, root: &Cell, offset: u64) {
        write(root, [offset, self.0.len() as u64, 0, 0, 0, 0, 0]);
    }

    pub fn insert(self, entry: Entry) {
        let mut places = places(entry.tag, self.0.len());
        write(&self.0[places.find(|&at| self.entry(at).tag == 0).expect("one is empty")], entry);
    }

    pub fn position(self, tag: u64, generation: u64) -> Option<usize> {
        let mut taken = places(tag, self.0.len()).take_while(|&at| self.entry(at).tag != 0);
        taken.find(|&at| (self.entry(at).tag, self.entry(at).generation) == (tag, generation))
    }

    /// `entry` has the same tag as the one that it replaces.
    pub fn replace(self, at: usize, entry: Entry) {
        write(&self.0[at], entry);
    }

    /// Later entries move up, so that no search ends too soon at the hole.
    pub fn remove(self, mut hole: usize) {
        let (len, mask) = (self.0.len(), self.0.len() - 1);
        for at in places(hole as u64 + 1, len).take_while(|&at| self.entry(at).tag != 0) {
            let entry = self.entry(at);
            if at.wrapping_sub(entry.tag as usize) & mask >= at.wrapping_sub(hole) & mask {
                write(&self.0[std::mem::replace(&mut hole, at)], entry);
            }
        }
        write(&self.0[hole], Entry::default());
    }
}
