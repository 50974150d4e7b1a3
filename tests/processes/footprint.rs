//! Memory, descriptors and processor time are bounded, and come back.

use std::time::{Duration, Instant};

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_killed_readers_batch_is_freed_once_removed,
    an_idle_or_waiting_rank_takes_under_one_percent_of_a_core,
    clear_returns_memory_to_the_system,
    replaced_short_batches_do_not_pile_up,
    an_idle_pool_shrinks,
    peers_that_come_and_go_leave_nothing_behind,
);

#[track_caller]
fn until_memory_falls_to(rank: &Process, level: u64) {
    let has_fallen = eventually(|| rank.memory("VmRSS") <= level);
    assert!(has_fallen, "{} KiB too much", (rank.memory("VmRSS") - level) / KIB);
}

/// The provider can then touch a batch after its deregistration, so the owner must keep it.
fn efa_may_serve_reads_itself(owner: &Process) -> bool {
    owner.run(|owner| owner.info().reason.contains("served in software"))
}

fn a_killed_readers_batch_is_freed_once_removed(path: Path) {
    const LEN: u64 = 2 * BIG;
    let [owner, reader] = path.job("lease=2 timeout=4");
    owner.put(1, LEN, 10);
    path.pause_mid_read(&owner, &reader, 1);
    let with_batch = owner.memory("VmRSS");
    reader.kill();
    assert!(owner.run(|owner| owner.remove(1)));
    owner.until(0, |stats, _| stats.total.pins == 0);
    if efa_may_serve_reads_itself(&owner) {
        return owner.until(LEN, |stats, len| stats.total.held_bytes == len);
    }
    until_memory_falls_to(&owner, with_batch - LEN + 8 * MIB);
    // shm cannot tell a dead reader from a stopped one, so it keeps the empty range mapped.
    if path != Path::Fabric || provider() != "shm" {
        owner.until_clean();
    }
}

fn an_idle_or_waiting_rank_takes_under_one_percent_of_a_core(path: Path) {
    const SPELL: Duration = Duration::from_secs(2);
    let [stopped, idle, waiting] = path.job("");
    stopped.put(1, LONG, 10);
    idle.expect(&stopped, 1, LONG, 10);
    waiting.expect(&stopped, 1, LONG, 10);
    stopped.stop();
    waiting.start_fetch(&stopped, 1);
    let measure = |rank: &mut Local, ()| {
        let pass = |time| match rank.fetches.first() {
            Some(fetch) => assert!(!fetch.wait_timeout(time)),
            None => std::thread::sleep(time),
        };
        // A rank spins for a moment after any activity.
        pass(SPELL / 4);
        let (began, before) = (Instant::now(), os::cpu_time());
        pass(SPELL);
        let used = os::cpu_time() - before;
        assert!(used < began.elapsed() / 100, "it took {used:?} in {:?}", began.elapsed());
    };
    [&idle, &waiting].map(|rank| rank.spawn((), measure)).into_iter().for_each(Running::finish);
}

/// An owner, and a reader that has fetched and dropped its batch, with their memory before that.
fn after_a_fetch(path: Path, settings: &str) -> [(Process, u64); 2] {
    let [owner, reader] = path.job(settings);
    owner.put(0, MIB, 10);
    reader.expect(&owner, 0, MIB, 10);
    let before = [&owner, &reader].map(|rank| rank.memory("VmRSS"));
    owner.put(1, 2 * BIG, 11);
    reader.expect(&owner, 1, 2 * BIG, 11);
    [(owner, before[0]), (reader, before[1])]
}

fn clear_returns_memory_to_the_system(path: Path) {
    let ranks = after_a_fetch(path, "pool_idle=600");
    ranks[0].0.run(|owner| (2..10_000).for_each(|key| owner.put(key, 2 * KIB, key)));
    for (rank, before) in ranks {
        rank.until_clean();
        assert!(rank.memory("VmRSS") > before + BIG);
        rank.run(|rank| rank.clear());
        until_memory_falls_to(&rank, before + 8 * MIB);
        assert_eq!(rank.stats(|stats| stats.stored_bytes + stats.pooled_bytes), 0);
    }
}

fn replaced_short_batches_do_not_pile_up(path: Path) {
    let [owner, reader] = path.job("");
    owner.put(0, KIB, 10);
    reader.expect(&owner, 0, KIB, 10);
    let before = owner.memory("VmRSS");
    // With shm these are cut from huge pages, which the one that stays must not keep resident.
    owner.put_allocated(1, 100 * KIB, 11);
    owner.run(|owner| (1..=200).for_each(|seed| owner.put_allocated(2, 500 * KIB, seed)));
    reader.expect(&owner, 1, 100 * KIB, 11);
    reader.expect(&owner, 2, 500 * KIB, 200);
    until_memory_falls_to(&owner, before + 14 * MIB);
    owner.until_clean();
    owner.run(|owner| {
        let view = owner.request(0, 1).wait().unwrap();
        owner.keep(view);
        owner.clear();
    });
    until_memory_falls_to(&owner, before + 2 * MIB);
}

fn an_idle_pool_shrinks(path: Path) {
    let [_owner, (reader, before)] = after_a_fetch(path, "pool_idle=500ms");
    assert!(reader.memory("VmHWM") > before + BIG);
    until_memory_falls_to(&reader, before + 8 * MIB);
    assert_eq!(reader.stats(|stats| stats.pooled_bytes), 0);
}

fn peers_that_come_and_go_leave_nothing_behind(path: Path) {
    const VISITORS: u32 = 12;
    let resident = path.rank(0, "timeout=1 lease=1 pool_idle=100ms");
    resident.put(1, MIB, 10);
    let visit = |number: u32| {
        let visitor = path.rank(number, "");
        visitor.put(1, MIB, number.into());
        visitor.connect(&resident);
        resident.connect(&visitor);
        visitor.expect(&resident, 1, MIB, 10);
        resident.expect(&visitor, 1, MIB, number.into());
        if number.is_multiple_of(2) {
            visitor.run(|visitor| visitor.shutdown().unwrap());
        }
        visitor.kill();
        resident.run_with(number, |resident, number| resident.disconnect(number.into()));
    };
    let descriptors = resident.descriptors();
    (1..=2).for_each(visit);
    let memory = resident.memory("VmRSS");
    (3..=VISITORS).for_each(visit);

    resident.until(0, |stats, _| stats.peers.is_empty());
    resident.until_clean();
    let is_level = eventually(|| resident.descriptors() <= descriptors);
    assert!(is_level, "{descriptors} descriptors became {}", resident.descriptors());
    until_memory_falls_to(&resident, memory + 2 * MIB);
}
