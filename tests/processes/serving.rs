//! Healthy ranks: sizes, busy programs, slow callbacks, long queues and shutdown.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use batch_transport::{Batch, Request};

use crate::on_paths;
use crate::support::*;

on_paths!(
    sizes_around_the_owners_chunk_length_arrive_in_that_many_reads,
    a_rank_that_shuts_down_serves_the_rest_of_its_job,
    a_rank_outside_a_job_shuts_down_after_its_readers,
    shutdown_does_not_wait_for_a_killed_rank_for_ever,
    bytes_move_while_both_programs_compute,
    a_blocking_or_panicking_waker_does_not_hold_up_polling,
    a_blocking_or_panicking_destructor_does_not_hold_up_polling,
    wakers_that_misbehave_together_spare_the_others,
    threads_that_never_stop_calling_do_not_stop_the_serving,
    excess_requests_queue,
);

fn sizes_around_the_owners_chunk_length_arrive_in_that_many_reads(path: Path) {
    let chunks = [100_003, MIB];
    let ranks = [0, 1].map(|rank| path.rank(rank, &format!("chunk={}", chunks[rank as usize])));
    for (owner, reader) in [(&ranks[0], &ranks[1]), (&ranks[1], &ranks[0])] {
        reader.connect(owner);
        let chunk = chunks[owner.rank as usize];
        for len in [0, 1, chunk - 1, chunk, chunk + 1, 5 * chunk + 7] {
            owner.put(len, len, len + 1);
            let before = reader.stats(|stats| stats.total.reads);
            reader.expect(owner, len, len, len + 1);
            let is_listed = path == Path::Host && len < LONG;
            let reads = if len <= 1 || is_listed { 0 } else { len.div_ceil(chunk) };
            assert_eq!(reader.stats(|stats| stats.total.reads) - before, reads, "{len} bytes");
        }
    }
}

/// Calls `shutdown` on a thread of its own, and returns once it has begun.
fn begin_shutdown(rank: &mut Local) {
    let transport = Arc::clone(rank);
    let wait = transport.fetch(Request::new(transport.rank(), "never").min_version(1));
    rank.keep(thread::spawn(move || transport.shutdown().unwrap()));
    assert_eq!(wait.wait().unwrap_err().kind(), batch_transport::ErrorKind::Closing);
}

fn finish_shutdown(rank: &mut Local) {
    rank.take::<thread::JoinHandle<()>>().join().unwrap();
}

fn a_rank_that_shuts_down_serves_the_rest_of_its_job(path: Path) {
    let [early, reading, late] = path.job("");
    early.put(1, BIG, 10);
    path.pause_mid_read(&early, &reading, 1);
    early.run(begin_shutdown);
    reading.resume();
    reading.finish_fetch(BIG, 10);
    reading.run(begin_shutdown);
    late.expect(&early, 1, BIG, 10);
    late.run(|late| late.shutdown().unwrap());
    early.run(finish_shutdown);
    reading.run(finish_shutdown);
}

fn a_rank_outside_a_job_shuts_down_after_its_readers(path: Path) {
    let [owner, reader] = [0, 1].map(|rank| path.rank(rank, ""));
    reader.connect(&owner);
    owner.put(1, BIG, 10);
    path.pause_mid_read(&owner, &reader, 1);
    owner.run(begin_shutdown);
    reader.resume();
    reader.finish_fetch(BIG, 10);
    owner.run(finish_shutdown);
}

fn shutdown_does_not_wait_for_a_killed_rank_for_ever(path: Path) {
    let [root, first, second] = path.job("timeout=1");
    first.meet(&root);
    root.kill();
    first.run(begin_shutdown);
    second.run(|second| second.shutdown().unwrap());
    first.run(finish_shutdown);
}

/// Leaves a waker that calls `action` with the latest fetch, which must not have ended.
fn on_wake(rank: &Local, action: impl Fn() + Send + Sync + 'static) {
    crate::callbacks::on_wake(rank.fetches.last().unwrap(), action);
}

fn bytes_move_while_both_programs_compute(path: Path) {
    static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);
    fn compute() {
        while !HAS_ARRIVED.load(SeqCst) {
            spin_loop();
        }
    }
    let [owner, reader] = path.job("");
    owner.put(1, BIG, 10);
    owner.stop();
    reader.start_fetch(&owner, 1);
    reader.run(|reader| on_wake(reader, || HAS_ARRIVED.store(true, SeqCst)));
    let _until_killed = owner.spawn((), |_, ()| compute());
    let computing = reader.spawn((), |_, ()| compute());
    owner.resume();
    computing.finish();
    assert!(reader.run(|reader| reader.fetches[0].is_ready()));
    reader.finish_fetch(BIG, 10);
}

/// Code of the program's that the library calls: it reports the call, then blocks or panics.
fn misbehaviour(rank: &mut Local, blocks: bool) -> impl Fn() + Send + Sync + use<> {
    let (report, called) = mpsc::channel::<()>();
    let (unblock, blocker) = mpsc::channel::<()>();
    let blocker = Mutex::new(blocker);
    std::mem::forget(unblock);
    rank.keep(called);
    move || {
        report.send(()).unwrap();
        assert!(blocks, "the program's callback fails");
        blocker.lock().unwrap().recv().unwrap();
    }
}

fn until_called(rank: &mut Local) {
    rank.take::<mpsc::Receiver<()>>().recv_timeout(HUNG).unwrap();
}

fn a_blocking_or_panicking_waker_does_not_hold_up_polling(path: Path) {
    let [owner, reader] = path.job("");
    owner.put(1, LONG, 10);
    reader.put(1, LONG, 11);
    for blocks in [false, true] {
        owner.stop();
        reader.start_fetch(&owner, 1);
        reader.run_with(blocks, |reader, blocks| {
            let action = misbehaviour(reader, blocks);
            on_wake(reader, action);
        });
        owner.resume();
        reader.run(until_called);
        // Only the reader's polling thread can answer this.
        owner.expect(&reader, 1, LONG, 11);
        reader.expect(&owner, 1, LONG, 10);
        reader.finish_fetch(LONG, 10);
    }
}

struct Buffer<F: Fn()>(Vec<u8>, F);

impl<F: Fn()> AsRef<[u8]> for Buffer<F> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<F: Fn()> Drop for Buffer<F> {
    fn drop(&mut self) {
        self.1();
    }
}

fn a_blocking_or_panicking_destructor_does_not_hold_up_polling(path: Path) {
    let [owner, reader] = path.job("");
    owner.put(2, LONG, 10);
    for blocks in [false, true] {
        owner.run_with(blocks, |owner, blocks| {
            let bytes = batch_transport::testing::pattern::bytes(LONG as usize, 0);
            let buffer = Buffer(bytes, misbehaviour(owner, blocks));
            owner.publish(1, Batch::from_owner(buffer)).unwrap();
        });
        // The reader's release, which the polling thread handles, ends the last use.
        pause_after_reply(&owner, &reader, 1);
        assert!(owner.run(|owner| owner.remove(1)));
        reader.resume();
        reader.finish_fetch(LONG, 0);
        owner.run(until_called);
        reader.expect(&owner, 2, LONG, 10);
        owner.until_clean();
    }
}

fn wakers_that_misbehave_together_spare_the_others(path: Path) {
    let [owner, reader] = path.job("");
    reader.meet(&owner);
    reader.run(|reader| {
        for blocks in [false, true, false, true, false] {
            reader.fetches.push(reader.fetch(Request::new(0, 1).min_version(1)));
            let action = misbehaviour(reader, blocks);
            on_wake(reader, action);
        }
        // This fails all of them in one step.
        reader.disconnect(0.into());
        (0..5).for_each(|_| until_called(reader));
    });
}

fn threads_that_never_stop_calling_do_not_stop_the_serving(path: Path) {
    let [owner, reader] = path.job("timeout=10");
    owner.put(1, MIB, 10);
    owner.run(|owner| {
        for transport in vec![Arc::clone(owner); 8] {
            thread::spawn(move || std::iter::repeat_with(|| transport.stats()).for_each(drop));
        }
    });
    (0..3).for_each(|_| reader.expect(&owner, 1, MIB, 10));
}

fn excess_requests_queue(path: Path) {
    const KEYS: u64 = 100;
    fn len(key: u64) -> u64 {
        if key == 0 { 100 * KIB } else { key }
    }
    let [owner, reader] = path.job("");
    owner.run(|owner| (0..KEYS).for_each(|key| owner.put(key, len(key), key)));
    owner.stop();
    reader.run(|reader| reader.fetches = reader.request_many(0, (0..30_000).map(|n| n % KEYS)));
    assert_eq!(reader.stats(|stats| stats.in_flight), 30_000);
    owner.resume();
    reader.run(|reader| {
        for (fetch, key) in std::mem::take(&mut reader.fetches).into_iter().zip((0..KEYS).cycle()) {
            reader.check(&fetch.wait().unwrap(), len(key), key);
        }
    });
    owner.until_clean();
}
