//! Requests that wait for a version, while their reader is stopped and the key comes and goes.

use std::time::Duration;

use batch_transport::{ErrorKind, Request};

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_waiter_gets_a_version_that_is_removed_at_once,
    a_waiter_that_slept_through_its_version_is_told_so,
    a_waiter_that_slept_through_nothing_goes_on_waiting,
    a_reader_whose_version_went_while_it_slept_does_not_wait_for_another,
    a_passed_deadline_says_whether_the_key_was_absent_or_too_old,
    replies_for_a_stopped_reader_are_bounded_and_counted,
);

/// Has `reader` wait for version 1 of each key below `count`, and stops it once the owner knows.
fn stop_waiting_reader(owner: &Process, reader: &Process, count: u64) {
    reader.run_with(count, |reader, count| {
        let requests = (0..count).map(|key| Request::new(0, key).min_version(1));
        reader.fetches = reader.fetch_many(requests.collect());
    });
    reader.meet(owner);
    reader.stop();
}

/// Returns when the owner has let a stopped reader's earlier requests lapse.
fn hold_until_lapse(owner: &Process, reader: &Process) {
    owner.put(u64::MAX, 1, 1);
    reader
        .run(|reader| reader.keep(reader.fetch(Request::new(0, u64::MAX).hold()).wait().unwrap()));
    reader.stop();
    owner.until(0, |stats, _| stats.total.pins == 0);
    // Each request is renewed in its own time, a quarter of the lease apart at most.
    std::thread::sleep(Duration::from_millis(500));
}

fn a_waiter_gets_a_version_that_is_removed_at_once(path: Path) {
    // More than the queues on the way hold.
    const KEYS: u64 = 800;
    fn len(key: u64) -> u64 {
        if key % 100 == 99 { 2 * MIB } else { 60_000 }
    }
    let [owner, reader] = path.job("lease=600 timeout=600");
    stop_waiting_reader(&owner, &reader, KEYS);
    owner.run(|owner| {
        for key in 0..KEYS {
            owner.put_allocated(key, len(key), 1);
            owner.remove(key);
        }
    });
    reader.resume();
    (0..KEYS).rev().for_each(|key| reader.finish_fetch(len(key), 1));
    owner.until_clean();
}

fn a_waiter_that_slept_through_its_version_is_told_so(path: Path) {
    let [owner, reader] = path.job("lease=1");
    stop_waiting_reader(&owner, &reader, 1);
    reader.resume();
    hold_until_lapse(&owner, &reader);
    owner.put(0, 100, 1);
    assert!(owner.run(|owner| owner.remove(0)));
    reader.resume();
    reader.run(|reader| assert_error(&reader.finish().unwrap_err(), &[ErrorKind::Changed], 0, 0));
}

fn a_waiter_that_slept_through_nothing_goes_on_waiting(path: Path) {
    let [owner, reader] = path.job("lease=1");
    stop_waiting_reader(&owner, &reader, 1);
    reader.resume();
    hold_until_lapse(&owner, &reader);
    for (key, version) in [(0, 0), (7, 5)] {
        owner.put(key, 100, version);
        assert!(owner.run_with(key, |owner, key| owner.remove(key)));
    }
    reader.resume();
    assert!(!reader.run(|reader| reader.fetches[0].wait_timeout(Duration::from_secs(1))));
    owner.put(0, 100, 1);
    reader.finish_fetch(100, 1);
}

fn a_reader_whose_version_went_while_it_slept_does_not_wait_for_another(path: Path) {
    let [owner, reader] = path.job("lease=1");
    owner.put(0, BIG, 1);
    reader.meet(&owner);
    owner.stop();
    reader.run(|reader| reader.fetches = vec![reader.fetch(Request::new(0, 0).min_version(1))]);
    reader.stop();
    owner.resume();
    owner.until(0, |stats, _| stats.total.pins == 1);
    assert!(owner.run(|owner| owner.remove(0)));
    owner.until(0, |stats, _| stats.total.pins == 0);
    reader.resume();
    reader.run(|reader| assert_error(&reader.finish().unwrap_err(), &[ErrorKind::Changed], 0, 0));
}

fn a_passed_deadline_says_whether_the_key_was_absent_or_too_old(path: Path) {
    fn start(reader: &mut Local, key: u64) {
        let request = Request::new(0, key).min_version(5).deadline(Duration::from_secs(2));
        reader.fetches.push(reader.fetch(request));
    }
    let message = |reader: &mut Local| {
        let error = reader.finish().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        error.to_string()
    };
    let [owner, reader] = path.job("lease=600");
    reader.meet(&owner);
    [1, 2].into_iter().for_each(|key| reader.run_with(key, start));
    reader.meet(&owner);
    owner.put(2, 10, 3);
    assert_has(&reader.run(message), "only version 3, which is too old: the request needs 5");
    assert_has(&reader.run(message), "had not published the key");

    owner.stop();
    reader.run_with(1, start);
    let silent = reader.run(message);
    assert_has(&silent, "had not answered");
    if let Some(port) = owner.port() {
        assert_has(&silent, &format!(":{port}"));
    }
}

fn replies_for_a_stopped_reader_are_bounded_and_counted(path: Path) {
    const KEYS: u64 = 20_000;
    let [owner, reader] = path.job("lease=600 timeout=600");
    stop_waiting_reader(&owner, &reader, KEYS);
    let before = owner.memory("VmRSS");
    owner.run(|owner| {
        let batch = owner.concat(&[[1; 2000]]).unwrap().freeze();
        (0..KEYS).for_each(|key| owner.publish_version(key, 1, batch.clone()).unwrap());
    });
    let held = owner.stats(|stats| stats.total.held_bytes);
    assert!((KIB..32 * MIB).contains(&held), "{held} bytes are counted");
    // AddressSanitizer pads every allocation, and keeps those that were freed.
    let allowed = if std::env::var_os("ASAN_OPTIONS").is_some() { 96 * MIB } else { 48 * MIB };
    assert!(owner.memory("VmRSS") < before + allowed);
    reader.resume();
    reader
        .run(|reader| reader.fetches.drain(..).for_each(|it| assert_eq!(it.wait().unwrap()[7], 1)));
    owner.until_clean();
}

/// How many of the reader's fetches get their batch. The others must be told that it has gone.
fn batches_received(reader: &Process) -> u64 {
    reader.run(|reader| {
        let results = std::mem::take(&mut reader.fetches).into_iter().map(|fetch| fetch.wait());
        let shared = results.filter(|result| match result {
            Ok(_) => true,
            Err(error) if [ErrorKind::Changed, ErrorKind::NotFound].contains(&error.kind()) => {
                false
            }
            Err(error) => panic!("{error}"),
        });
        shared.count() as u64
    })
}

#[test]
fn host_a_stopped_reader_keeps_one_long_batch_past_its_lease_and_that_is_counted() {
    const LEN: u64 = 32 * MIB;
    for is_waiting in [true, false] {
        let [owner, reader] = Path::Host.job("lease=3");
        let publish = || (0..10).for_each(|key| owner.put_allocated(key, LEN, 1));
        if is_waiting {
            stop_waiting_reader(&owner, &reader, 10);
            publish();
        } else {
            publish();
            reader.meet(&owner);
            owner.stop();
            reader.run(|reader| reader.fetches = reader.request_many(0, 0..10));
            reader.stop();
            owner.resume();
            owner.until(0, |stats, _| stats.total.served_bytes == 10 * LEN);
        }
        owner.run(|owner| owner.clear());
        owner.until(0, |stats, _| stats.total.pins == 0 && stats.total.held_bytes == LEN);
        assert!(eventually(|| owner.memory("RssShmem") < MIB), "the owner keeps pages");
        reader.resume();
        assert_eq!(batches_received(&reader), 1);
        owner.until_clean();
    }
}
