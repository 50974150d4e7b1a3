//! The tree in which a job's ranks pass on barriers and shutdown. Rank 0 is its root.

use crate::key::Rank;

const FAN_OUT: u32 = 4;

pub(super) fn parent(rank: Rank) -> Option<Rank> {
    rank.0.checked_sub(1).map(|rank| Rank(rank / FAN_OUT))
}

pub(super) fn children(rank: Rank, ranks: u32) -> impl Iterator<Item = Rank> {
    let first = rank.0 * FAN_OUT + 1;
    (first..(first + FAN_OUT).min(ranks)).map(Rank)
}
