//! Which parts of an arena are free, and where its segments lie.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The length of the first two segments. Each later one is as long as all before it.
const SHORTEST: usize = 4 << 20;
/// They have 2 TiB together.
pub(super) const SEGMENTS: usize = 20;

pub(super) fn segment_of(offset: usize) -> usize {
    (offset / SHORTEST).checked_ilog2().map_or(0, |log| log as usize + 1)
}

/// The part of the file that one mapping has. No block reaches across two.
pub(super) fn extent(segment: usize) -> Range<usize> {
    let end = SHORTEST << segment;
    if segment == 0 { 0..end } else { end / 2..end }
}

/// Free ranges, of which no two in one segment touch.
#[derive(Default)]
pub(super) struct Space {
    /// From start to end.
    by_start: BTreeMap<usize, usize>,
    /// The length and the start.
    by_len: BTreeSet<(usize, usize)>,
}

impl Space {
    fn insert(&mut self, range: Range<usize>) {
        self.by_start.insert(range.start, range.end);
        self.by_len.insert((range.len(), range.start));
    }

    /// Takes the free range that begins at `start`, and gives its end.
    pub fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.by_start.remove(&start)?;
        self.by_len.remove(&(end - start, start));
        Some(end)
    }

    /// Takes from the shortest range that is long enough, which is most often one just freed.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let end = self.remove(start)?;
        if start + len < end {
            self.insert(start + len..end);
        }
        Some(start)
    }

    pub fn give(&mut self, Range { mut start, mut end }: Range<usize>) {
        let segment = extent(segment_of(start));
        if let Some((&before, &its_end)) = self.by_start.range(segment.start..start).next_back()
            && its_end == start
        {
            self.remove(before);
            start = before;
        }
        if end < segment.end {
            end = self.remove(end).unwrap_or(end);
        }
        self.insert(start..end);
    }

    /// The free parts of `range`, from the last.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let earlier = self.by_start.range(..range.end).rev();
        let parts = earlier.map(move |(&start, &end)| start.max(range.start)..end.min(range.end));
        parts.take_while(|part| !part.is_empty())
    }

    pub fn is_free(&self, range: Range<usize>) -> bool {
        self.within(range.clone()).next() == Some(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_taken_never_overlaps_or_leaves_its_segment_and_all_comes_back() {
        let (mut space, mut rng) = (Space::default(), fastrand::Rng::with_seed(1));
        let mut taken = Vec::<Range<usize>>::new();
        (0..3).for_each(|segment| space.give(extent(segment)));
        for _ in 0..20_000 {
            let len = rng.usize(1..1 << 20);
            match space.take(len) {
                Some(start) => {
                    assert!(taken.iter().all(|it| it.end <= start || start + len <= it.start));
                    assert_eq!(segment_of(start), segment_of(start + len - 1));
                    assert_eq!(space.within(start..start + len).count(), 0);
                    taken.push(start..start + len);
                }
                None => space.give(taken.swap_remove(rng.usize(..taken.len()))),
            }
        }
        taken.into_iter().for_each(|range| space.give(range));
        assert!((0..3).all(|segment| space.is_free(extent(segment))) && space.by_len.len() == 3);
    }
}
