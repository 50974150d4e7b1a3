//! Checks the index's table under loom, with every stale load that the memory model allows.
//! `LOOM_MAX_PREEMPTIONS=3` searches further.
//!
//! A batch here is two words that equal its generation, and the owner overwrites it as soon as the
//! protocol lets it. Every moment at which the reader may run is also one at which the owner may have
//! been stopped or killed, since the reader never waits.

#[path = "../src/index/table.rs"]
mod table;

use loom::sync;
use loom::sync::Arc;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicU64, fence};
use table::{Entry, Table};

type Cell = [AtomicU64; 8];

const JUNK: u64 = 99;
/// Both have the same first place.
const FIRST: u64 = 4;
const SECOND: u64 = 8;

#[derive(Default)]
struct Arena {
    root: Cell,
    tables: [[Cell; 4]; 2],
    blocks: [[AtomicU64; 2]; 3],
    /// Stands for any way in which a reader hears that a call has returned.
    has_returned: AtomicU64,
}

impl Arena {
    fn table(&self, number: usize) -> Table<'_> {
        Table(&self.tables[number])
    }

    /// As the real arena does, it fences before it gives out memory.
    fn overwrite(words: &[AtomicU64], with: u64) {
        fence(Release);
        words.iter().for_each(|word| word.store(with, Relaxed));
    }

    fn prepare(&self, tag: u64, offset: u64, generation: u64) -> Entry {
        Self::overwrite(&self.blocks[offset as usize], generation);
        Entry { tag, offset, generation, ..Entry::default() }
    }

    /// The generation that a reader gets, or `None` if it would ask the owner.
    fn fetch(&self, tag: u64) -> Option<u64> {
        let cells = |number: u64, len: u64| self.tables.get(number as usize)?.get(..len as usize);
        let found = table::find(&self.root, cells, tag, |_| true).ok()??;
        let copy = self.blocks[found.entry.offset as usize].each_ref().map(|it| it.load(Relaxed));
        found.is_current().then(|| {
            assert_eq!(copy, [found.entry.generation; 2], "wrong bytes");
            found.entry.generation
        })
    }
}

/// The key `FIRST` starts at generation 1 in block 0, and `SECOND` at 2 in block 1. `check` gets what
/// a fetch of `tag` gave, and whether the owner had returned before it began.
fn model(owner: fn(&Arena), tag: u64, check: fn(Option<u64>, bool)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let arena = Arc::new(Arena::default());
        arena.table(0).install(&arena.root, 0);
        arena.table(0).insert(arena.prepare(FIRST, 0, 1));
        arena.table(0).insert(arena.prepare(SECOND, 1, 2));
        let theirs = arena.clone();
        let reader = loom::thread::spawn(move || {
            let has_returned = theirs.has_returned.load(Acquire) == 1;
            check(theirs.fetch(tag), has_returned);
        });
        owner(&arena);
        arena.has_returned.store(1, Release);
        reader.join().unwrap();
    });
}

#[test]
fn a_replaced_batch_is_whole_or_not_seen() {
    let owner = |arena: &Arena| {
        let table = arena.table(0);
        table.replace(table.position(FIRST, 1).unwrap(), arena.prepare(FIRST, 2, 3));
        Arena::overwrite(&arena.blocks[0], JUNK);
    };
    model(owner, FIRST, |got, has_returned| assert!(got == Some(3) || !has_returned));
}

fn remove_first(arena: &Arena) {
    arena.table(0).remove(arena.table(0).position(FIRST, 1).unwrap());
    Arena::overwrite(&arena.blocks[0], JUNK);
}

#[test]
fn a_removed_batch_is_whole_or_not_seen() {
    model(remove_first, FIRST, |got, has_returned| {
        assert!(got.is_none() || got == Some(1) && !has_returned);
    });
}

#[test]
fn an_entry_that_moves_up_keeps_its_batch() {
    model(remove_first, SECOND, |got, has_returned| {
        assert!(got == Some(2) || got.is_none() && !has_returned);
    });
}

#[test]
fn a_table_that_was_left_behind_is_not_believed() {
    let owner = |arena: &Arena| {
        let (old, new) = (arena.table(0), arena.table(1));
        old.entries().filter(|entry| entry.tag == SECOND).for_each(|entry| new.insert(entry));
        new.install(&arena.root, 1);
        Arena::overwrite(&arena.blocks[0], JUNK);
        // The old table's memory becomes a batch, which may look like an entry.
        Arena::overwrite(&arena.tables[0][0][4..5], JUNK);
    };
    model(owner, FIRST, |got, has_returned| {
        assert!(got.is_none() || got == Some(1) && !has_returned);
    });
}
