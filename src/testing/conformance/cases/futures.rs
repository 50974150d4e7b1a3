//! Waiting for a fetch, and not waiting.

use std::time::Instant;

use super::*;

pub fn a_fetch_can_be_awaited_without_a_runtime(job: &mut Job) {
    job.all_offer("now", MIB);
    let mut later = job.fetch(job.ask("later").min_version(1));
    // The waker that counts is the last one given.
    assert!(Pin::new(&mut later).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    job.meet();
    block_on(async {
        job.check(&job.fetch(job.ask("now")).await.unwrap(), 1, 0..MIB);
        job.offer("later", 100, 1);
        job.check(&later.await.unwrap(), 1, 0..100);
        fails(job.fetch(job.ask("missing")).await, ErrorKind::NotFound);
    });
}

pub fn a_wait_that_times_out_leaves_the_fetch_going(job: &mut Job) {
    let fetch = job.fetch(job.ask("later").min_version(1));
    let start = Instant::now();
    assert!(!fetch.wait_timeout(Duration::ZERO) && !fetch.wait_timeout(MOMENT));
    assert!(start.elapsed() >= MOMENT && !fetch.is_ready());
    job.together(|| job.offer("later", 100 * KIB, 1));
    assert!(fetch.wait_timeout(Duration::MAX) && fetch.is_ready());
    job.check(&fetch.wait().unwrap(), 1, 0..100 * KIB);
}

pub fn a_deadline_ends_a_fetch(job: &mut Job) {
    for owner in [job.owner, job.me] {
        let start = Instant::now();
        let request = Request::new(owner, "never").min_version(0).deadline(MOMENT);
        let error = fails(job.get(request), ErrorKind::Timeout);
        assert!(start.elapsed() >= MOMENT && start.elapsed() < PATIENCE / 2);
        assert_eq!((error.peer(), error.key()), (Some(owner), Some(&"never".into())));
    }
    job.all_offer("now", 100);
    job.check(&job.get(job.ask("now").deadline(Duration::MAX)).unwrap(), 1, 0..100);
}

pub fn dropped_fetches_release_their_pins_and_spoil_nothing(job: &mut Job) {
    let len = 200 * KIB;
    job.all_offer_each(&[len, len]);
    let mut kept = Vec::new();
    for round in 0..60 {
        let fetch = job.fetch(job.ask(0));
        _ = fetch.wait_timeout(Duration::from_micros(round * 10));
        drop((fetch, job.fetch(job.ask("never").min_version(0))));
        if round % 6 == 0 {
            // The buffer of a dropped fetch is the first choice for this one.
            kept.push(job.get(job.ask(1)).unwrap());
        }
    }
    job.together(|| job.settle());
    kept.iter().for_each(|batch| job.check(batch, 1, 0..len));
}

pub fn forgotten_fetches_finish_and_release_their_pins(job: &mut Job) {
    let (before, len) = (job.fetched(), 100 * KIB);
    job.all_offer("batch", len);
    std::mem::forget(job.fetch(job.ask("batch")));
    std::mem::forget(job.fetch_into(job.ask("batch"), vec![0; len]));
    eventually("the bytes fetched", || job.fetched() - before, 2 * len as u64);
    job.together(|| job.settle());
}

pub fn bytes_move_while_both_sides_compute(job: &mut Job) {
    let len = 2 * MIB + 1;
    job.all_offer("batch", len);
    // Asking whether it is ready is a call too, so each try asks once, after a longer time.
    for millis in [50, 200, 1000, 5000] {
        let fetch = job.fetch(job.ask("batch"));
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(millis) {
            std::hint::spin_loop();
        }
        let ready = job.gather(&[fetch.is_ready().into()]);
        job.check(&fetch.wait().unwrap(), 1, 0..len);
        if ready.iter().all(|ready| ready == &[1]) {
            return;
        }
        job.meet();
    }
    panic!("a fetch moved only when the program called the transport");
}

pub fn many_threads_fetch_from_every_rank_at_once(job: &mut Job) {
    let lens = [10, 3000, 70 * KIB, 150 * KIB];
    job.all_offer_each(&lens);
    let job = &*job;
    let fetch_all = |len, n| {
        for rank in (0..job.ranks).cycle().take(job.ranks.max(12) as usize) {
            let batch = job.request(rank, n).wait().unwrap();
            assert_eq!(batch.len(), len);
            pattern::verify(&batch, seed(Rank(rank), n), 0).unwrap();
        }
    };
    thread::scope(|scope| {
        lens.into_iter().zip(0..).for_each(|(len, n)| _ = scope.spawn(move || fetch_all(len, n)));
    });
}
