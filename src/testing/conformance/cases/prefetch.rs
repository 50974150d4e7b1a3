//! Prefetching under a budget, and placement.

use super::*;

const LEN: usize = 100 * KIB;

fn prefetch(job: &Job, batches: u64, budget: usize) -> Prefetch {
    job.prefetch((0..batches).map(|n| job.ask(n)), budget as u64)
}

pub fn a_prefetch_gives_results_and_errors_in_order(job: &mut Job) {
    let lens: Vec<_> = (0..300).map(|n| if n % 50 == 1 { LEN } else { n }).collect();
    job.all_offer_each(&lens);
    let request = |n| match n {
        10 => job.ask("missing"),
        11 => Request::new(job.ranks, n),
        12 => job.ask(n).range(..13),
        13 => job.ask(n).max_len(12),
        _ => job.ask(n),
    };
    for (budget, awaited) in [(0, false), (2 * LEN as u64, true), (u64::MAX, false)] {
        let mut results = job.prefetch((0..300).map(request), budget);
        assert_eq!(results.len(), 300);
        let mut next = || if awaited { next_async(&mut results) } else { results.next() };
        for (&len, n) in lens.iter().zip(0..) {
            use ErrorKind::{NotFound, OutOfRange, TooLarge, UnknownRank};
            let result = next().unwrap();
            match n {
                10..14 => {
                    fails(result, [NotFound, UnknownRank, OutOfRange, TooLarge][n as usize - 10]);
                }
                _ => job.check(&result.unwrap(), n, 0..len),
            }
        }
        assert!(next().is_none());
    }
}

pub fn a_prefetch_fills_its_budget_by_itself_and_no_more(job: &mut Job) {
    job.all_offer_each(&[LEN; 6]);
    let before = job.fetched();
    let mut batches = prefetch(job, 6, 3 * LEN - 1);
    fetches_exactly(job, before + 2 * LEN as u64);
    let part = batches.next().unwrap().unwrap().slice(..10);
    fetches_exactly(job, before + 2 * LEN as u64);
    drop(part);
    fetches_exactly(job, before + 3 * LEN as u64);
}

pub fn a_batch_over_the_prefetch_budget_goes_alone(job: &mut Job) {
    let lens = [LEN, 4 * LEN, LEN];
    job.all_offer_each(&lens);
    let mut fetched = job.fetched();
    let mut batches = prefetch(job, 3, 3 * LEN);
    for (len, n) in lens.into_iter().zip(0..) {
        fetched += len as u64;
        fetches_exactly(job, fetched);
        job.check(&batches.next().unwrap().unwrap(), n, 0..len);
    }
}

pub fn a_consumer_may_keep_every_prefetched_batch(job: &mut Job) {
    job.all_offer_each(&[LEN; 5]);
    let kept: Vec<_> = prefetch(job, 5, 2 * LEN).collect::<Result<_>>().unwrap();
    assert_eq!(kept.len(), 5);
    kept.iter().zip(0..).for_each(|(batch, n)| job.check(batch, n, 0..LEN));
}

pub fn a_prefetch_plans_again_for_a_batch_that_grew(job: &mut Job) {
    job.all_offer_each(&[2 * LEN, LEN, LEN]);
    let mut batches = prefetch(job, 3, 2 * LEN);
    assert!(batches.wait_timeout(PATIENCE));
    job.together(|| job.settle());
    job.together(|| job.offer(1, 2 * LEN, 7));
    job.check(&batches.next().unwrap().unwrap(), 0, 0..2 * LEN);
    let grown = batches.next().unwrap().unwrap();
    job.check(&grown, 7, 0..2 * LEN);

    // It now takes the whole budget, so the last batch has to wait for it.
    job.together(|| job.settle());
    let before = job.fetched();
    drop(grown);
    fetches_exactly(job, before + LEN as u64);
    job.check(&batches.next().unwrap().unwrap(), 2, 0..LEN);
}

pub fn a_prefetch_waits_for_versions(job: &mut Job) {
    let mut batches = job.prefetch([job.ask("late").min_version(1).range(5..)], LEN as u64);
    assert!(!batches.wait_timeout(MOMENT));
    job.together(|| job.offer("late", LEN, 1));
    job.check(&batches.next().unwrap().unwrap(), 1, 5..LEN);
}

pub fn a_prefetch_gets_a_version_that_is_removed_at_once(job: &mut Job) {
    let mut batches =
        job.prefetch([job.ask("brief").min_version(1).deadline(PATIENCE)], LEN as u64);
    // The answer to a later request shows that the owner has this one.
    fails(job.get(job.ask("missing")), ErrorKind::NotFound);
    job.together(|| {
        job.offer("brief", LEN, 1);
        job.remove("brief");
    });
    job.check(&batches.next().unwrap().unwrap(), 1, 0..LEN);
}

pub fn every_rank_finds_a_placed_key_at_its_owner(job: &mut Job) {
    let mut placement = job.placement().unwrap();
    placement.extend((0..4).map(|key| (key, 1)));
    let mine = (0..40).filter(|&key| placement.owner(key) == job.me);
    job.together(|| mine.for_each(|key| job.offer(key, 100, key)));
    for key in 0..40 {
        let owner = if key < 4 { Rank(1) } else { placement.owner(key) };
        let batch = job.get(placement.request(key)).unwrap();
        assert_eq!(*batch, pattern::bytes(100, seed(owner, key)));
    }
}
