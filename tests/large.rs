//! Gigabytes and a million fetches between real processes. It needs about 9 GiB of memory, so
//! `cargo test` leaves it to `ci/test large`.

mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use batch_transport::testing::pattern;
use batch_transport::{Batch, Request};
use support::*;

/// The tests take turns, so that their memory does not add up.
fn pair(settings: &str) -> (MutexGuard<'static, ()>, [Process; 2]) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut ranks = Path::Fabric.job(settings);
    ranks.iter_mut().for_each(|rank| rank.patience = 10 * HUNG);
    (turn, ranks)
}

#[test]
fn a_batch_of_3_03_gib_at_a_chunk_of_1_gib_takes_exactly_four_reads() {
    const LEN: u64 = 303 * GIB / 100;
    let (_turn, [owner, reader]) = pair("chunk=1GiB timeout=300 lease=300");
    owner.put(1, LEN, 10);
    reader.expect(&owner, 1, LEN, 10);
    assert_eq!(reader.stats(|stats| stats.total.reads), 4);
}

#[test]
fn a_batch_past_2_gib_arrives_in_its_own_size_plus_64_mib() {
    const LEN: u64 = (1 << 31) + 1;
    let (_turn, [owner, reader]) = pair("");
    owner.put(1, LEN, 10);
    reader.expect(&owner, 1, LEN, 10);
    // rxm's own buffers take more than this before the first fetch.
    let allowed = if provider().ends_with("rxm") { 256 * MIB } else { 64 * MIB };
    let excess = reader.memory("VmHWM") - LEN;
    assert!(excess < allowed, "the reader peaked {} MiB above the batch", excess / MIB);
}

#[test]
fn a_batch_past_4_gib_streams_in_under_128_mib_and_arrives_whole() {
    const LEN: u64 = (1 << 32) + 1;
    let (_turn, [owner, reader]) = pair("provider=tcp");
    owner.put(1, LEN, 10);
    reader.run(|reader| {
        let (mut stream, mut offset) = (reader.stream(Request::new(0, 1)), 0);
        while let Some(piece) = stream.next_piece().unwrap() {
            pattern::verify(&piece, 10, offset).unwrap();
            offset += piece.len() as u64;
        }
        assert_eq!(offset, LEN);
        reader.check_path(LEN);
    });
    let peak = reader.memory("VmHWM");
    assert!(peak < 128 * MIB, "the reader peaked at {} MiB", peak / MIB);
    reader.expect(&owner, 1, LEN, 10);
}

#[test]
fn a_prefetch_stays_within_its_budget_plus_64_mib() {
    const BUDGET: u64 = 256 * MIB;
    const KEYS: u64 = 10;
    fn len(key: u64) -> u64 {
        (30 + key * 37 % 100) * MIB + key
    }
    let (_turn, [owner, reader]) = pair("");
    (0..KEYS).for_each(|key| owner.put(key, len(key), key));
    reader.meet(&owner);
    let growth = reader.peak_growth(|| {
        reader.run(|reader| {
            let keys = (0..2 * KEYS).map(|n| n % KEYS);
            let batches = reader.prefetch(keys.clone().map(|key| Request::new(0, key)), BUDGET);
            for (batch, key) in batches.zip(keys) {
                // Keeps the batch until the prefetch has run as far ahead as it will.
                assert!(eventually(|| reader.stats().in_flight == 0));
                reader.check(&batch.unwrap(), len(key), key);
            }
        });
    });
    assert!((BUDGET / 2..BUDGET + 64 * MIB).contains(&growth), "it grew by {} MiB", growth / MIB);
}

#[test]
fn a_million_fetches_with_one_held_open_leave_memory_flat() {
    const KEYS: u64 = 100;
    const HELD: u64 = KEYS;
    fn len(key: u64) -> u64 {
        if key == 0 { 70 * KIB } else { key * 3 }
    }
    fn fetch(reader: &mut Local, count: u64) {
        for _ in 0..count / KEYS {
            for (fetch, key) in reader.request_many(0, 0..KEYS).into_iter().zip(0..) {
                let batch = fetch.wait().unwrap();
                assert_eq!(batch.len() as u64, len(key));
                pattern::verify(&batch, key, 0).unwrap();
            }
        }
    }
    let (_turn, [owner, reader]) = pair("");
    owner.run(|owner| (0..=HELD).for_each(|key| owner.put(key, len(key), key)));
    reader.run(|reader| {
        reader.fetches = vec![reader.fetch(Request::new(0, "last").min_version(7))];
        reader.keep(reader.fetch(Request::new(0, HELD).hold()).wait().unwrap());
    });
    assert!(owner.run(|owner| owner.remove(HELD)));

    reader.run_with(100_000, fetch);
    let before = [&owner, &reader].map(|rank| rank.memory("VmRSS"));
    reader.run_with(900_000, fetch);
    for (rank, before) in [&owner, &reader].into_iter().zip(before) {
        let growth = rank.memory("VmRSS").saturating_sub(before);
        assert!(growth < 4 * MIB, "rank {} grew by {} KiB", rank.rank, growth / KIB);
    }
    assert!(reader.stats(|stats| stats.total.fetches) > 1_000_000);

    owner.run(|owner| owner.publish_version("last", 7, pattern::bytes(100, 7)).unwrap());
    reader.finish_fetch(100, 7);
    reader.run(|reader| {
        let hold: Batch = reader.take();
        let held = reader.fetch(Request::new(0, HELD).generation(hold.meta().generation));
        reader.check(&held.wait().unwrap(), len(HELD), HELD);
    });
    owner.until_clean();
}
