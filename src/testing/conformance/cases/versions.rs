//! Exact versions, kept versions, and barriers. A removed key's version is remembered, so each case
//! has keys of its own.

use super::*;
use crate::Publication;

const LEN: usize = 100 * KIB;

fn offer(job: &Job, key: &str, version: u64, keep: u32) {
    job.publish_with(Publication::new(key, job.content(LEN, version)).version(version).keep(keep))
        .unwrap();
}

/// A name that no earlier run of the case on these ranks has used.
fn fresh_key(job: &Job, case: &str) -> String {
    let fetches = job.gather(job.stats().total.fetches.to_string().as_bytes()).swap_remove(0);
    format!("{case} {}", String::from_utf8_lossy(&fetches))
}

/// Asserts which versions of the owner's key can be fetched, and that the others below have gone.
#[track_caller]
fn has_only(job: &Job, key: &str, versions: &[u64]) {
    for version in 0..=versions.iter().copied().max().unwrap_or(0) {
        let result = job.get(job.ask(key).version(version));
        match versions.contains(&version) {
            true => job.check(&result.unwrap(), version, 0..LEN),
            false => _ = fails(result, ErrorKind::Changed),
        }
    }
}

pub fn an_exact_version_is_waited_for_and_gives_changed_once_it_has_gone(job: &mut Job) {
    let key = &*fresh_key(job, "exact");
    let [second, third] = [2, 3].map(|version| job.fetch(job.ask(key).version(version)));
    job.together(|| offer(job, key, 1, 1));
    assert!(!second.wait_timeout(MOMENT));
    job.together(|| {
        offer(job, key, 2, 1);
        offer(job, key, 4, 1);
    });
    job.check(&second.wait().unwrap(), 2, 0..LEN);
    fails(third.wait(), ErrorKind::Changed);
    has_only(job, key, &[4]);
    job.together(|| job.remove(key));
    fails(job.get(job.ask(key).version(4)), ErrorKind::Changed);
    fails(job.stream(job.ask(key).version(4)).next_piece(), ErrorKind::Changed);
    assert!(!job.fetch(job.ask(key).version(5)).wait_timeout(MOMENT));
}

pub fn a_publish_keeps_as_many_versions_as_it_says(job: &mut Job) {
    let key = &*fresh_key(job, "kept");
    job.together(|| [1, 2, 4, 5].map(|version| offer(job, key, version, 3)));
    has_only(job, key, &[2, 4, 5]);
    assert_eq!((job.stats().batches, job.stats().stored_bytes), (3, 3 * LEN as u64));
    for newest in [job.ask(key), job.ask(key).min_version(2)] {
        job.check(&job.get(newest).unwrap(), 5, 0..LEN);
    }
    job.check(&read_all(&mut job.stream_with(job.ask(key).version(2), 999)).unwrap(), 2, 0..LEN);

    job.together(|| offer(job, key, 6, 2));
    has_only(job, key, &[5, 6]);
    let none = Publication::new(key, vec![1]).version(7).keep(0);
    fails(job.publish_with(none), ErrorKind::InvalidInput);
    has_only(job, key, &[5, 6]);
    job.together(|| job.remove(key));
    fails(job.get(job.ask(key).version(5)), ErrorKind::Changed);
    assert_eq!((job.stats().batches, job.stats().stored_bytes), (0, 0));
}

pub fn a_lower_version_replaces_those_from_it_up(job: &mut Job) {
    let key = &*fresh_key(job, "lower");
    job.together(|| [1, 3, 5, 3].map(|version| offer(job, key, version, 9)));
    has_only(job, key, &[1, 3]);
    job.check(&job.get(job.ask(key)).unwrap(), 3, 0..LEN);
    let fifth = job.fetch(job.ask(key).version(5));
    assert!(!fifth.wait_timeout(MOMENT));
    job.together(|| offer(job, key, 5, 1));
    job.check(&fifth.wait().unwrap(), 5, 0..LEN);
}

pub fn ranks_that_all_fetch_from_each_other_need_only_keep_two(job: &mut Job) {
    let key = &*fresh_key(job, "rounds");
    for round in 0..300 {
        let own = Publication::new(key, job.content(100, round));
        job.publish_with(own.version(round).keep(2)).unwrap();
        for rank in (0..job.ranks).map(Rank) {
            let batch = job.get(Request::new(rank, key).version(round)).unwrap();
            assert_eq!(*batch, pattern::bytes(100, seed(rank, round)));
        }
    }
}

pub fn keys_lists_what_is_published(job: &mut Job) {
    assert_eq!(job.keys(), []);
    for key in [Key::from("b"), 10.into(), "a".into(), 9.into(), "gone".into()] {
        job.offer(key, 1, 1);
    }
    offer(job, "a", 2, 2);
    job.remove("gone");
    assert_eq!(job.keys(), [9.into(), 10.into(), "a".into(), "b".into()]);
}

pub fn a_barrier_waits_for_every_rank(job: &mut Job) {
    for late in (0..job.ranks).map(Rank) {
        let early = (job.me != late).then(|| [job.barrier(), job.barrier()]);
        job.together(|| assert!(early.iter().flatten().all(|it| !it.wait_timeout(MOMENT))));
        let [first, second] = early.unwrap_or_else(|| [job.barrier(), job.barrier()]);
        drop(first);
        block_on(second).unwrap();
    }
    for round in 0..100 {
        job.offer("step", 100, round);
        job.barrier().wait().unwrap();
        job.check(&job.get(job.ask("step")).unwrap(), round, 0..100);
        job.barrier().wait().unwrap();
    }
}

pub fn a_barrier_outlasts_the_timeout_and_names_a_lost_rank(job: &mut Job) {
    let last = Rank(job.ranks - 1);
    if job.me == last {
        thread::sleep(job.config.timeout.mul_f32(1.2));
    }
    job.barrier().wait().unwrap();
    let second = (job.me != last).then(|| job.barrier());
    job.meet();
    let Some(second) = second else { return job.drop_transport() };
    for barrier in [second, job.barrier()] {
        assert_eq!(fails(barrier.wait(), ErrorKind::PeerLost).peer(), Some(last));
    }
}

pub fn a_barrier_names_a_rank_that_shuts_down_instead(job: &mut Job) {
    job.barrier().wait().unwrap();
    job.meet();
    if job.me != Rank(1) {
        assert_eq!(fails(job.barrier().wait(), ErrorKind::Closing).peer(), Some(Rank(1)));
    }
    job.shutdown().unwrap();
    fails(job.barrier().wait(), ErrorKind::Closing);
}
