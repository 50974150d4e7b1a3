//! Gives a forked child its own copy of the blocks that the program can see.
//!
//! The parent goes on reusing the file's pages, so the child must not keep them. The copy is made
//! before the fork, since the parent does not wait for the child afterwards.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::{Arena, State};
use crate::fork::ForkSafe;
use crate::memory::mapping::Mapping;

static ARENAS: ForkSafe<Vec<Weak<Arena>>> = ForkSafe::new(Vec::new());
/// During a fork, each arena with its seen blocks one after another, if it has any and there
/// was memory.
static SAVED: ForkSafe<Vec<(Arc<Arena>, Option<Mapping>)>> = ForkSafe::new(Vec::new());

pub(super) fn watch(arena: &Arc<Arena>) {
    crate::memory::watch_forks();
    let mut arenas = ARENAS.lock();
    arenas.retain(|it| it.strong_count() > 0);
    arenas.push(Arc::downgrade(arena));
}

/// Calls `copy` with each seen block, its place in `saved`, and its length.
fn pair_up(state: &State, saved: &Mapping, copy: impl Fn(NonNull<u8>, NonNull<u8>, usize)) {
    let mut at = 0;
    for (&offset, &(len, _)) in &state.seen {
        assert!(at + len <= saved.len());
        // SAFETY: just checked.
        copy(state.address(offset), unsafe { saved.start().add(at) }, len);
        at += len;
    }
}

fn save(state: &State) -> Option<Mapping> {
    if state.seen.is_empty() {
        return None;
    }
    let saved = Mapping::unchecked(state.seen.values().map(|(len, _)| len).sum()).ok()?;
    // SAFETY: both have that length. A thread that is still writing the block will not exist in the child.
    pair_up(state, &saved, |block, place, len| unsafe { block.copy_to_nonoverlapping(place, len) });
    Some(saved)
}

pub(in crate::memory) fn before_fork() {
    let arenas = Vec::from_iter(ARENAS.lock().iter().filter_map(Weak::upgrade));
    let own = arenas.into_iter().filter(|arena| arena.origin.is_here());
    *SAVED.lock() = own.map(|arena| (arena.clone(), save(&arena.state.lock()))).collect();
}

pub(in crate::memory) fn in_parent() {
    SAVED.lock().clear();
}

pub(in crate::memory) fn in_child() {
    for (arena, saved) in std::mem::take(&mut *SAVED.lock()) {
        let state = arena.state.lock();
        // SAFETY: this process uses only the seen blocks, and they are put back. If they cannot be, a
        // fault is better than wrong bytes.
        state.segments.iter().for_each(|segment| unsafe { segment.forbid() });
        if let Some(saved) = saved
            && state.segments.iter().all(Mapping::allow_writes)
        {
            // SAFETY: both have that length, and the child has no other thread.
            pair_up(&state, &saved, |block, place, len| unsafe {
                block.copy_from_nonoverlapping(place, len);
            });
        }
    }
}
