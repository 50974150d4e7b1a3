//! The options of a request.

use super::*;

pub fn a_range_gives_exactly_its_bytes(job: &mut Job) {
    let len = MIB + 200 * KIB;
    job.all_offer("batch", len);
    for range in [0..1, 1..100, 4097..90_001, 3..len, len - 1..len, 5..5, len..len] {
        let span = range.start as u64..range.end as u64;
        let part = job.get(job.ask("batch").range(span.clone())).unwrap();
        job.check(&part, 1, range.clone());
        let own = job.get(Request::new(job.me, "batch").range(span)).unwrap();
        assert!(*own == job.content(len, 1)[range]);
        for part in [part, own] {
            assert_eq!((part.meta().size, part.as_ptr().addr() % 64), (len as u64, 0));
        }
    }
    job.check(&job.get(job.ask("batch").range(MIB as u64..)).unwrap(), 1, MIB..len);
    job.check(&job.get(job.ask("batch").range(..=9)).unwrap(), 1, 0..10);
}

pub fn a_range_past_the_end_is_an_error(job: &mut Job) {
    job.all_offer("batch", 1000);
    for owner in [job.owner, job.me] {
        let batch = || Request::new(owner, "batch");
        for (start, end) in [(0, 1001), (1001, 1001), (1, u64::MAX), (10, 5)] {
            fails(job.get(batch().range(start..end)), ErrorKind::OutOfRange);
        }
        fails(job.get(batch().range(1001..)), ErrorKind::OutOfRange);
    }
}

pub fn a_size_comes_without_the_bytes(job: &mut Job) {
    job.all_offer("batch", MIB);
    let before = job.fetched();
    assert_eq!(job.size_of(job.owner, "batch").unwrap(), MIB as u64);
    fails(job.size_of(job.owner, "missing"), ErrorKind::NotFound);
    assert_eq!(job.fetched(), before);
}

pub fn a_length_limit_refuses_more_bytes(job: &mut Job) {
    let lens = [100, 100 * KIB];
    job.all_offer_each(&lens);
    for (len, n) in lens.into_iter().zip(0..) {
        for owner in [job.owner, job.me] {
            fails(job.get(Request::new(owner, n).max_len(len as u64 - 1)), ErrorKind::TooLarge);
        }
        job.check(&job.get(job.ask(n).max_len(len as u64)).unwrap(), n, 0..len);
        job.check(&job.get(job.ask(n).range(10..20).max_len(10)).unwrap(), n, 10..20);
    }
}

pub fn many_keys_give_their_own_results_in_order(job: &mut Job) {
    let lens: Vec<_> = (0..1000).map(|n| if n % 100 == 0 { 70 * KIB } else { n }).collect();
    job.all_offer_each(&lens);
    let keys = (0..1010).rev().chain([3, 3]);
    let fetches = job.request_many(job.owner, keys.clone());
    assert_eq!(fetches.len(), 1012);
    for (fetch, n) in fetches.into_iter().zip(keys) {
        match lens.get(n as usize) {
            Some(&len) => job.check(&fetch.wait().unwrap(), n, 0..len),
            None => _ = fails(fetch.wait(), ErrorKind::NotFound),
        }
    }
    assert!(job.fetch_many(Vec::new()).is_empty());
}

pub fn the_callers_buffer_is_filled_and_comes_back(job: &mut Job) {
    let lens = [0, 100, 100 * KIB, MIB + 1];
    job.all_offer_each(&lens);
    for (len, n) in lens.into_iter().zip(0..) {
        let buffer = vec![0xAA; len + 3];
        let memory = buffer.as_ptr_range();
        let filled = job.fetch_into(job.ask(n), buffer).wait().unwrap();
        assert_eq!((filled.buffer.as_ptr_range(), filled.meta.size), (memory, len as u64));
        job.check(&filled.buffer[..filled.len], n, 0..len);
        assert_eq!(filled.buffer[len..], [0xAA; 3]);

        let own = job.fetch_into(Request::new(job.me, n), filled.buffer).wait().unwrap();
        assert!(own.buffer[..own.len] == job.content(len, n));
    }
    let filled = block_on(job.fetch_into(job.ask(3).range(7..107), [0; 100])).unwrap();
    job.check(&filled.buffer, 3, 7..107);
}

pub fn the_callers_buffer_comes_back_with_an_error(job: &mut Job) {
    job.all_offer_each(&[101, 100 * KIB]);
    for (request, kind) in [
        (job.ask(0), ErrorKind::TooLarge),
        (job.ask(1), ErrorKind::TooLarge),
        (Request::new(job.me, 0), ErrorKind::TooLarge),
        (job.ask("missing"), ErrorKind::NotFound),
        (job.ask(0).range(100..102), ErrorKind::OutOfRange),
        (job.ask(0).min_version(9).deadline(MOMENT), ErrorKind::Timeout),
        (Request::new(job.ranks, 0), ErrorKind::UnknownRank),
    ] {
        let unfilled = job.fetch_into(request, vec![7; 100]).wait().unwrap_err();
        assert_eq!((unfilled.error.kind(), unfilled.buffer), (kind, Some(vec![7; 100])));
    }
}

pub fn a_request_waits_for_its_version_or_a_later_one(job: &mut Job) {
    let len = 100 * KIB;
    let [any, fifth] = [0, 5].map(|version| job.fetch(job.ask("model").min_version(version)));
    let own = job.fetch(Request::new(job.me, "model").min_version(5));
    assert!(!any.wait_timeout(MOMENT));
    job.together(|| job.offer("model", len, 4));
    job.check(&any.wait().unwrap(), 4, 0..len);

    job.together(|| job.clear());
    assert!(!fifth.wait_timeout(MOMENT) && !own.is_ready());
    job.together(|| job.offer("model", len, 6));
    job.check(&fifth.wait().unwrap(), 6, 0..len);
    assert_eq!(own.wait().unwrap().meta().version, 6);
    job.check(&job.get(job.ask("model").min_version(6).range(3..9)).unwrap(), 6, 3..9);
}

pub fn waits_and_holds_outlast_the_timeout_and_the_lease(job: &mut Job) {
    let len = 500 * KIB;
    job.all_offer("streamed", len);
    let mut stream = job.stream_with(job.ask("streamed"), 50 * KIB);
    stream.meta().unwrap();
    job.together(|| job.remove("streamed"));
    let fetch = job.fetch(job.ask("late").min_version(1));
    let long = job.config.timeout.max(job.config.lease).mul_f32(1.2);
    assert!(!fetch.wait_timeout(long), "the wait ended with {:?}", fetch.wait());
    job.together(|| job.offer("late", len, 1));
    job.check(&fetch.wait().unwrap(), 1, 0..len);
    job.check(&read_all(&mut stream).unwrap(), 1, 0..len);
}

pub fn checksums_pass_for_batches_ranges_and_buffers(job: &mut Job) {
    let lens = [0, 100, 100 * KIB, MIB + 1];
    job.all_offer_each(&lens);
    for (len, n) in lens.into_iter().zip(0..) {
        let request = job.ask(n).checksum();
        job.check(&job.get(request.clone()).unwrap(), n, 0..len);
        job.check(&job.get(request.clone().range(len as u64 / 3..)).unwrap(), n, len / 3..len);
        job.check(&job.fetch_into(request, vec![0; len]).wait().unwrap().buffer, n, 0..len);
        assert_eq!(job.get(Request::new(job.me, n).checksum()).unwrap().len(), len);
    }
    // A hash that the owner remembers must go with its generation.
    job.together(|| job.offer(2, lens[2], 9));
    job.check(&job.get(job.ask(2).checksum()).unwrap(), 9, 0..lens[2]);
}

pub fn a_generation_that_is_gone_gives_changed(job: &mut Job) {
    job.all_offer("batch", 100);
    let same = |batch: Batch| job.ask("batch").generation(batch.meta().generation);
    let first = same(job.get(job.ask("batch")).unwrap());
    job.check(&job.get(first.clone()).unwrap(), 1, 0..100);
    job.together(|| job.offer("batch", 100, 1));
    fails(job.get(first), ErrorKind::Changed);
    let second = same(job.get(job.ask("batch")).unwrap());
    job.together(|| job.remove("batch"));
    fails(job.get(second), ErrorKind::Changed);
}

pub fn a_hold_keeps_its_generation_until_it_is_dropped(job: &mut Job) {
    for len in [0, 100, MIB] {
        job.all_offer("batch", len);
        let [(hold, held), (own_hold, own_held)] = [job.owner, job.me].map(|owner| {
            let hold = job.get(Request::new(owner, "batch").hold()).unwrap();
            assert_eq!((hold.len(), hold.meta().size), (0, len as u64));
            let held = Request::new(owner, "batch").generation(hold.meta().generation);
            (hold, held)
        });
        job.together(|| job.offer("batch", 50, 2));
        job.check(&job.get(held.clone()).unwrap(), 1, 0..len);
        job.check(&job.get(job.ask("batch")).unwrap(), 2, 0..50);
        job.together(|| job.clear());
        job.check(&job.get(held.clone().range(len as u64 / 2..)).unwrap(), 1, len / 2..len);
        assert!(*job.get(own_held.clone()).unwrap() == job.content(len, 1));

        drop((hold, own_hold));
        job.together(|| job.settle());
        for gone in [held, own_held] {
            let error = || job.get(gone.clone()).err().map(|error| error.kind());
            eventually("the error after the hold", error, Some(ErrorKind::Changed));
        }
        job.meet();
    }
}
