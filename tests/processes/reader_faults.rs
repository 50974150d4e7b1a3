//! A reader is paused, slow or killed while its batch changes.

use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{ErrorKind, Request, Stream};

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_reader_paused_within_its_lease_finishes_a_replaced_batch,
    a_reader_paused_past_its_lease_gets_the_replacement_whole,
    a_reader_paused_past_its_lease_is_told_of_a_removal,
    a_slow_consumer_keeps_a_removed_batch_for_many_leases,
    one_stuck_reader_starves_nobody,
);

fn paused_reader(path: Path, settings: &str) -> [Process; 2] {
    let [owner, reader] = path.job(settings);
    owner.put(1, BIG, 10);
    path.pause_mid_read(&owner, &reader, 1);
    [owner, reader]
}

/// Publishes batches that are likely to take the place of one just freed.
fn reuse_memory(owner: &Process) {
    (2..4).for_each(|key| owner.put(key, BIG, 90 + key));
}

fn a_reader_paused_within_its_lease_finishes_a_replaced_batch(path: Path) {
    let [owner, reader] = paused_reader(path, "lease=600");
    owner.put(1, BIG, 11);
    reuse_memory(&owner);
    reader.resume();
    reader.finish_fetch(BIG, 10);
    owner.until_clean();
}

fn a_reader_paused_past_its_lease_gets_the_replacement_whole(path: Path) {
    let [owner, reader] = paused_reader(path, "lease=2");
    owner.put(1, BIG, 11);
    owner.until(0, |stats, _| stats.total.pins == 0);
    reuse_memory(&owner);
    reader.resume();
    reader.finish_fetch(BIG, 11);
    owner.until_clean();
    reader.until_clean();
}

fn a_reader_paused_past_its_lease_is_told_of_a_removal(path: Path) {
    let [owner, reader] = paused_reader(path, "lease=2");
    assert!(owner.run(|owner| owner.remove(1)));
    owner.until(0, |stats, _| stats.total.pins == 0);
    reuse_memory(&owner);
    reader.resume();
    reader.run(|reader| assert_error(&reader.finish().unwrap_err(), &[ErrorKind::NotFound], 0, 1));
    reader.expect(&owner, 2, BIG, 92);
    owner.until_clean();
}

fn a_slow_consumer_keeps_a_removed_batch_for_many_leases(path: Path) {
    const PIECES: u64 = 20;
    let [owner, reader] = path.job("lease=600ms timeout=2");
    owner.put(1, PIECES * MIB, 10);
    reader.meet(&owner);
    reader.run(|reader| {
        let stream = reader.stream_with(Request::new(0, 1), MIB as usize);
        stream.meta().unwrap();
        reader.keep(stream);
    });
    assert!(owner.run(|owner| owner.remove(1)));
    reader.run(|reader| {
        let mut stream: Stream = reader.take();
        for piece in 0..PIECES {
            std::thread::sleep(Duration::from_millis(150));
            pattern::verify(&stream.next_piece().unwrap().unwrap(), 10, piece * MIB).unwrap();
        }
        assert!(stream.next_piece().unwrap().is_none());
        reader.check_path(PIECES * MIB);
    });
    owner.until_clean();
}

fn one_stuck_reader_starves_nobody(path: Path) {
    let [owner, stuck, reader] = path.job("timeout=600 lease=600");
    owner.put(1, BIG, 10);
    owner.put(2, 2 * KIB, 11);
    path.pause_mid_read(&owner, &stuck, 1);
    // The replies to these have nowhere to go.
    owner.stop();
    stuck.resume();
    stuck.run(|stuck| stuck.keep(stuck.request_many(0, [2; 1000])));
    stuck.stop();
    owner.resume();
    (0..3).for_each(|_| reader.expect(&owner, 1, BIG, 10));
    stuck.resume();
    stuck.finish_fetch(BIG, 10);
}

#[test]
fn host_shared_pages_outlive_their_owner() {
    let [owner, reader] = Path::Host.job("");
    owner.run(|owner| {
        let mut batch = owner.allocate(BIG as usize).unwrap();
        pattern::fill(&mut batch, 0, 0);
        owner.publish(1, batch).unwrap();
    });
    reader.run(|reader| reader.keep(reader.request(0, 1).wait().unwrap()));
    owner.put(1, BIG, 11);
    owner.kill();
    reader.run(|reader| {
        let view = reader.take();
        reader.check(&view, BIG, 0);
        assert_eq!(reader.stats().total.shared_bytes, BIG);
    });
}
