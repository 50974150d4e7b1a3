//! Hashes that nobody wants, and the program's own code that blocks, hold up no other fetch.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{Batch, ErrorKind, Fetch, Request};

use crate::on_paths;
use crate::support::*;

on_paths!(
    destructors_and_wakers_that_block_hold_up_no_checksum_or_waker,
    cancelled_checksums_are_not_computed,
    a_deadline_ends_a_fetch_that_waits_to_be_checked,
    every_task_that_polls_a_fetch_is_woken,
);

/// Several times as many as start at once.
const BLOCKERS: usize = 40;
static BLOCKED: AtomicUsize = AtomicUsize::new(0);

fn block_for_ever() {
    BLOCKED.fetch_add(1, SeqCst);
    loop {
        std::thread::park();
    }
}

struct Blocking(Vec<u8>);

impl AsRef<[u8]> for Blocking {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        block_for_ever();
    }
}

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// Leaves a waker that calls `action` with a fetch that has not ended.
pub fn on_wake(fetch: &Fetch, action: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(OnWake(action)));
    assert!(fetch.poll_ready(&mut Context::from_waker(&waker)).is_pending());
}

fn woken(fetch: &Fetch) -> mpsc::Receiver<()> {
    let (report, woken) = mpsc::channel();
    let report = Mutex::new(report);
    on_wake(fetch, move || report.lock().unwrap().send(()).unwrap());
    woken
}

fn destructors_and_wakers_that_block_hold_up_no_checksum_or_waker(path: Path) {
    let [owner, reader] = path.job("");
    owner.run(|owner| {
        for key in 0..BLOCKERS as u64 {
            owner.publish(key, Batch::from_owner(Blocking(vec![0; 100]))).unwrap();
        }
    });
    reader.run(|reader| {
        let hold = |key| reader.fetch(Request::new(0, key).hold()).wait().unwrap();
        reader.keep(Vec::from_iter((0..BLOCKERS as u64).map(hold)));
    });
    // The reader's releases, which the polling thread handles, end the last uses.
    owner.run(|owner| owner.clear());
    reader.run(|reader| drop(reader.take::<Vec<Batch>>()));
    owner.run(|owner| {
        for _ in 0..BLOCKERS {
            owner.fetches.push(owner.fetch(Request::new(0, "later").min_version(1)));
            on_wake(owner.fetches.last().unwrap(), block_for_ever);
        }
        owner.publish_version("later", 1, Vec::new()).unwrap();
        assert!(eventually(|| BLOCKED.load(SeqCst) == 2 * BLOCKERS), "{BLOCKED:?} have run");

        let late = Request::new(1, "never").min_version(1).deadline(Duration::from_millis(200));
        let late = owner.fetch(late);
        woken(&late).recv_timeout(HUNG).unwrap();
    });
    for len in [100, BIG] {
        owner.put(len, len, 10);
        reader.run_with(len, |reader, len| {
            reader.check(&reader.fetch(Request::new(0, len).checksum()).wait().unwrap(), len, 10);
        });
    }
}

fn cancelled_checksums_are_not_computed(path: Path) {
    fn start(reader: &mut Local, count: u64) {
        let request = |start| Request::new(0, 1).range(start..).checksum();
        reader.fetches = reader.fetch_many((1..=count).map(request).collect());
    }
    let cpu_time = |rank: &Process| rank.run(|_| os::cpu_time().as_micros() as u64);
    let [owner, reader] = path.job("");
    owner.put(1, 4 * BIG, 10);
    let one_hash = owner.run(|owner| {
        let before = os::cpu_time();
        owner.fetch(Request::new(0, 1).range(64..).checksum()).wait().unwrap();
        // This rank hashed the bytes as owner and as reader.
        (os::cpu_time() - before).as_micros() as u64 / 2
    });
    reader.meet(&owner);
    let before = cpu_time(&owner);
    reader.run_with(5000, start);
    reader.run(|reader| reader.fetches.clear());
    reader.meet(&owner);
    owner.until_clean();
    owner.until_asleep();
    let hashes = (cpu_time(&owner) - before) / one_hash;
    assert!(hashes < 1000, "the owner worked as long as {hashes} hashes take");
}

fn a_deadline_ends_a_fetch_that_waits_to_be_checked(path: Path) {
    const LEN: usize = 256 << 20;
    let [rank] = path.job("");
    rank.run(|rank| {
        rank.publish(1, pattern::bytes(LEN, 1)).unwrap();
        let checked = Request::new(0, 1).checksum();
        // The owner's side remembers the checksum, so all that is left to do is the reader's.
        rank.fetch(checked.clone()).wait().unwrap();
        let ahead = rank.fetch_many(vec![checked.clone(); 2000]);
        let late = rank.fetch_into(checked.deadline(Duration::from_millis(50)), vec![0; LEN]);
        let unfilled = late.wait().err().unwrap();
        assert_eq!(unfilled.error.kind(), ErrorKind::Timeout);
        assert_has(unfilled.error.message(), "still checking");
        assert!(unfilled.buffer.is_some() && !ahead[1999].is_ready());
    });
    rank.until_clean();
    rank.until_asleep();
}

fn every_task_that_polls_a_fetch_is_woken(path: Path) {
    let [rank] = path.job("");
    rank.run(|rank| {
        let fetch = rank.fetch(Request::new(0, 1).min_version(1));
        let tasks = [(); 5].map(|()| woken(&fetch));
        rank.put(1, 10, 1);
        tasks.iter().for_each(|task| task.recv_timeout(HUNG).unwrap());
    });
}
