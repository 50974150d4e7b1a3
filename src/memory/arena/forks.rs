//! Gives a forked child its own copy of the blocks that the program can see.
//!
//! The parent goes on reusing the file's pages, so the child must not keep them. The copy is made
//! before the fork, since the parent does not wait for the child afterwards.

use std::sync::{Arc, Weak};

use super::Arena;
use super::space::{extent, segment_of};
use crate::fork::ForkSafe;
use crate::memory::mapping::Mapping;

static ARENAS: ForkSafe<Vec<Weak<Arena>>> = ForkSafe::new(Vec::new());
/// During a fork, each arena with the private twins of its segments.
static TWINS: ForkSafe<Vec<(Arc<Arena>, Twins)>> = ForkSafe::new(Vec::new());

/// `None` for a segment of which the program sees nothing, or for which there was no memory.
type Twins = Vec<Option<Mapping>>;

pub(super) fn watch(arena: &Arc<Arena>) {
    crate::memory::watch_forks();
    let mut arenas = ARENAS.lock();
    arenas.retain(|it| it.strong_count() > 0);
    arenas.push(Arc::downgrade(arena));
}

fn twins_of(arena: &Arena) -> Twins {
    let state = arena.state.lock();
    let mut twins = Vec::from_iter(state.segments.iter().map(|_| None));
    for (&offset, &(len, _)) in &state.seen {
        let (segment, at) = state.locate(offset);
        let twin = twins[segment_of(offset)]
            .get_or_insert_with(|| Mapping::sparse(extent(segment_of(offset)).len()).ok());
        if let Some(twin) = twin {
            // SAFETY: both mappings have the block's range. A thread that is still writing it will
            // not exist in the child.
            unsafe { twin.start().add(at).copy_from_nonoverlapping(segment.start().add(at), len) };
        }
    }
    twins.into_iter().map(Option::flatten).collect()
}

pub(in crate::memory) fn before_fork() {
    let arenas = Vec::from_iter(ARENAS.lock().iter().filter_map(Weak::upgrade));
    let own = arenas.into_iter().filter(|arena| arena.origin.is_here());
    *TWINS.lock() = own.map(|arena| (arena.clone(), twins_of(&arena))).collect();
}

pub(in crate::memory) fn in_parent() {
    TWINS.lock().clear();
}

pub(in crate::memory) fn in_child() {
    for (arena, twins) in std::mem::take(&mut *TWINS.lock()) {
        for (segment, twin) in arena.state.lock().segments.iter().zip(twins) {
            // SAFETY: the twin is as long, and has every byte that this process may still use.
            unsafe { segment.replace_with(twin) };
        }
    }
}
