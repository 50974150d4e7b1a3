//! A program drops, forgets, panics or closes with reads in flight.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use batch_transport::ErrorKind;

use crate::on_paths;
use crate::support::*;

on_paths!(
    futures_dropped_mid_read_leave_canaries_intact,
    dropping_the_transport_mid_read_is_safe_and_bounded,
    panicking_mid_read_is_safe_and_bounded,
    forgetting_a_fetch_mid_read_is_safe_and_bounded,
    shutting_down_mid_read_is_safe_and_bounded,
    exiting_mid_read_is_clean,
    an_owner_dropped_mid_read_gives_an_error_or_the_right_bytes,
);

const CANARY: u8 = 0xc5;

fn is_intact(canary: &[u8]) -> bool {
    canary.chunks(4096).all(|page| page == &[CANARY; 4096][..page.len()])
}

fn futures_dropped_mid_read_leave_canaries_intact(path: Path) {
    const LEN: usize = 96 << 10;
    const AT_ONCE: usize = 32;
    let [owner, reader] = path.job("chunk=32KiB window=96");
    owner.put(1, LEN as u64, 10);
    owner.run(|owner| owner.publish(2, vec![CANARY; LEN]).unwrap());
    let most_held = reader.run(|reader| {
        let (mut own, mut pooled, mut most_held) = (VecDeque::new(), VecDeque::new(), 0);
        let ask = || reader.for_the_owner(0, 1);
        for round in 0..100 {
            let reads = reader.stats().total.reads;
            let into = || reader.fetch_into(ask(), vec![0; LEN]);
            let doomed = match round % 2 {
                0 => (reader.fetch_many(vec![ask(); AT_ONCE]), Vec::new()),
                _ => (Vec::new(), (0..AT_ONCE).map(|_| into()).collect()),
            };
            assert!(eventually(|| reader.stats().total.reads > reads));
            drop(doomed);
            most_held = most_held.max(reader.stats().total.held_bytes);

            // The allocator and the pool hand out whatever was freed too early.
            own.extend((0..AT_ONCE).map(|_| vec![CANARY; LEN]));
            let canaries = reader.request_many(0, [2; 4]);
            pooled.extend(canaries.into_iter().map(|fetch| fetch.wait().unwrap()));
            assert!(own.drain(..own.len() - AT_ONCE).all(|canary| is_intact(&canary)));
            assert!(pooled.drain(..pooled.len() - 4).all(|canary| is_intact(&canary)));
        }
        reader.check_path(LEN as u64);
        most_held
    });
    assert!(
        most_held > 0 || path != Path::Fabric || !path.owner_serves_reads(),
        "no fetch was dropped mid-read"
    );
    reader.until_clean();
    owner.until_clean();
}

/// Has a reader `end` its transport while one long read is half done. The rest of the read must
/// land in none of the memory that the reader allocates afterwards, and the owner must recover.
fn ends_safely(path: Path, end: fn(&mut Local)) {
    let [owner, reader] = path.job("chunk=1GiB lease=2 timeout=600");
    owner.put(1, BIG, 10);
    // Outside a job, so that its shutdown does not wait for the stopped owner.
    let leaver = path.rank(2, "timeout=600");
    leaver.connect(&owner);
    path.stall_mid_read(&owner, &leaver, 1);
    leaver.run_with(end, |leaver, end| {
        let began = Instant::now();
        end(leaver);
        assert!(began.elapsed() < Duration::from_secs(10), "it took {:?}", began.elapsed());
        leaver.keep([(); 2].map(|()| vec![CANARY; BIG as usize]));
    });
    owner.resume();
    reader.expect(&owner, 1, BIG, 10);
    owner.until(0, |stats, _| stats.total.pins == 0);
    assert!(leaver.run(|leaver| leaver.take::<[Vec<u8>; 2]>().iter().all(|it| is_intact(it))));
    assert!(leaver.exit().success());
}

fn dropping_the_transport_mid_read_is_safe_and_bounded(path: Path) {
    ends_safely(path, |rank| {
        rank.transport = None;
        is_closed_or_whole(rank);
    });
}

fn shutting_down_mid_read_is_safe_and_bounded(path: Path) {
    ends_safely(path, |rank| {
        rank.shutdown().unwrap();
        is_closed_or_whole(rank);
    });
}

/// One-sided reads may have finished the fetch.
fn is_closed_or_whole(rank: &mut Local) {
    match rank.finish() {
        Ok(batch) => batch_transport::testing::pattern::verify(&batch, 10, 0).unwrap(),
        Err(error) => assert_error(&error, &[ErrorKind::Closing], 0, 1),
    }
}

fn panicking_mid_read_is_safe_and_bounded(path: Path) {
    ends_safely(path, |rank| {
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let _owned = std::mem::take(rank);
            panic!("the program fails");
        }));
        assert!(unwound.is_err());
    });
}

fn forgetting_a_fetch_mid_read_is_safe_and_bounded(path: Path) {
    ends_safely(path, |rank| {
        std::mem::forget(rank.fetches.pop());
        rank.transport = None;
    });
}

fn exiting_mid_read_is_clean(path: Path) {
    let [owner, reader] = path.job("chunk=1GiB");
    owner.put(1, BIG, 10);
    path.stall_mid_read(&owner, &reader, 1);
    owner.resume();
    assert!(reader.exit().success());
    assert!(owner.exit().success());
}

fn an_owner_dropped_mid_read_gives_an_error_or_the_right_bytes(path: Path) {
    let [owner, reader] = path.job("timeout=2");
    owner.put(1, BIG, 10);
    path.pause_mid_read(&owner, &reader, 1);
    owner.run(|owner| {
        let began = Instant::now();
        owner.transport = None;
        assert!(began.elapsed() < Duration::from_secs(10));
        owner.keep([(); 2].map(|()| vec![CANARY; BIG as usize]));
    });
    reader.resume();
    reader.run(|reader| match reader.finish() {
        Ok(batch) => reader.check(&batch, BIG, 10),
        Err(error) => assert_error(&error, &[ErrorKind::PeerLost, ErrorKind::Timeout], 0, 1),
    });
    assert!(owner.exit().success());
}
