//! An owner is killed, stopped or restarted.

use std::time::{Duration, Instant};

use batch_transport::ErrorKind::{PeerLost, Timeout};
use batch_transport::{FetchInto, Request};

use crate::on_paths;
use crate::support::*;

on_paths!(
    an_owner_killed_before_its_reply_gives_an_error,
    an_owner_killed_while_idle_gives_an_error,
    an_owner_killed_mid_read_gives_an_error,
    an_owner_stopped_before_its_reply_times_out_and_serves_again,
    an_owner_stopped_mid_read_times_out_and_serves_again,
    a_rank_restarted_on_its_port_is_reached_only_by_its_new_address,
    one_stuck_owner_starves_nobody,
    shutdown_does_not_wait_again_for_a_rank_that_one_has_found_silent,
);
on_paths!(
    [socket Socket, host Host]
    a_killed_owner_is_lost_at_once_whatever_its_readers_wait_for,
    a_buffer_comes_back_at_once_from_a_stopped_owner,
);

const TIMEOUT: Duration = Duration::from_secs(2);
/// What a loaded machine may add to it.
const SLACK: Duration = Duration::from_secs(5);

/// An owner that will fail, a healthy one and a reader. Key 1 is [`BIG`] on both owners.
fn two_owners(path: Path, settings: &str) -> [Process; 3] {
    let [victim, healthy, reader] = path.job(&format!("timeout={TIMEOUT:?} {settings}"));
    victim.put(1, BIG, 10);
    healthy.put(1, BIG, 11);
    reader.meet(&healthy);
    [victim, healthy, reader]
}

/// The reader's fetch from rank 0 ends in time, and the healthy owner serves before and after.
/// `may_finish` allows the right bytes in place of an error.
fn only_the_victim_is_lost(healthy: &Process, reader: &Process, may_finish: bool) {
    reader.expect(healthy, 1, BIG, 11);
    reader.run_with(may_finish, |reader, may_finish| {
        let began = Instant::now();
        match reader.finish() {
            Ok(batch) if may_finish => reader.check(&batch, BIG, 10),
            result => assert_error(&result.unwrap_err(), &[Timeout, PeerLost], 0, 1),
        }
        assert!(began.elapsed() < TIMEOUT + SLACK);
    });
    reader.expect(healthy, 1, BIG, 11);
}

fn an_owner_killed_before_its_reply_gives_an_error(path: Path) {
    let [victim, healthy, reader] = two_owners(path, "");
    victim.stop();
    reader.start_fetch(&victim, 1);
    victim.kill();
    only_the_victim_is_lost(&healthy, &reader, false);
}

fn an_owner_killed_while_idle_gives_an_error(path: Path) {
    let [victim, healthy, reader] = two_owners(path, "");
    reader.meet(&victim);
    reader.expect(&victim, 1, BIG, 10);
    victim.kill();
    reader.run(|reader| reader.fetches = vec![reader.request(0, 1)]);
    only_the_victim_is_lost(&healthy, &reader, false);
}

fn an_owner_killed_mid_read_gives_an_error(path: Path) {
    let [victim, healthy, reader] = two_owners(path, "");
    path.stall_mid_read(&victim, &reader, 1);
    victim.kill();
    only_the_victim_is_lost(&healthy, &reader, !path.owner_serves_reads());
    if path.emulates_reads() {
        // Nothing ends a read that waits for a dead owner's messages, so its buffer may be held.
        reader.until(BIG, |stats, most| stats.in_flight == 0 && stats.total.held_bytes <= most);
    } else {
        reader.until_clean();
    }
}

/// The owner wakes to old requests while the reader's pool serves new ones.
fn late_answers_harm_nothing(owner: &Process, healthy: &Process, reader: &Process) {
    reader.run(|reader| reader.keep(reader.request(1, 1).wait().unwrap()));
    owner.resume();
    owner.put(2, BIG, 12);
    reader.meet(owner);
    reader.expect(owner, 2, BIG, 12);
    reader.expect(healthy, 1, BIG, 11);
    reader.until_clean();
    owner.until_clean();
    reader.run(|reader| {
        let kept = reader.take();
        reader.check(&kept, BIG, 11);
    });
}

fn an_owner_stopped_before_its_reply_times_out_and_serves_again(path: Path) {
    let [owner, healthy, reader] = two_owners(path, "");
    reader.meet(&owner);
    owner.stop();
    reader.run(|reader| {
        let began = Instant::now();
        assert_error(&reader.request(0, 1).wait().unwrap_err(), &[Timeout], 0, 1);
        assert!((TIMEOUT..TIMEOUT + SLACK).contains(&began.elapsed()));
    });
    late_answers_harm_nothing(&owner, &healthy, &reader);
}

fn an_owner_stopped_mid_read_times_out_and_serves_again(path: Path) {
    let [owner, healthy, reader] = two_owners(path, "chunk=1GiB");
    path.stall_mid_read(&owner, &reader, 1);
    if path.owner_serves_reads() {
        reader.run(|reader| {
            assert_error(&reader.finish().unwrap_err(), &[Timeout], 0, 1);
            let is_held = reader.info().backend == "fabric";
            assert_eq!(reader.stats().total.held_bytes, if is_held { BIG } else { 0 });
        });
    } else {
        reader.finish_fetch(BIG, 10);
    }
    late_answers_harm_nothing(&owner, &healthy, &reader);
}

fn a_rank_restarted_on_its_port_is_reached_only_by_its_new_address(path: Path) {
    let settings = format!("timeout={TIMEOUT:?}");
    let [a, b, c, old] = path.job(&settings);
    let others = [a, b, c];
    old.put(1, MIB, 30);
    for other in &others {
        other.put(1, MIB, other.rank.into());
        other.meet(&old);
        other.expect(&old, 1, MIB, 30);
        old.expect(other, 1, MIB, other.rank.into());
    }
    let port = old.port();
    old.kill();

    let settings = path.settings(&format!("{settings} port={}", port.unwrap_or(0)));
    let new = Launch::new().start().opened(3, Some(4), &settings);
    assert_eq!(new.port(), port);
    new.put(1, MIB, 31);
    others.iter().for_each(|other| other.start_fetch(&new, 1));
    for other in &others {
        other.run(|other| assert_error(&other.finish().unwrap_err(), &[Timeout, PeerLost], 3, 1));
    }
    assert_eq!(new.stats(|stats| stats.total.served_bytes), 0);

    for other in &others {
        other.connect(&new);
        new.connect(other);
        other.expect(&new, 1, MIB, 31);
        new.expect(other, 1, MIB, other.rank.into());
    }
    shut_down(others.iter().chain([&new]));
}

fn shutdown_does_not_wait_again_for_a_rank_that_one_has_found_silent(path: Path) {
    const TIMEOUT: Duration = Duration::from_secs(8);
    // Rank 0 waits for the silent rank 1 at shutdown, and rank 2 finds it silent.
    let [root, silent, reader] = path.job(&format!("timeout={TIMEOUT:?}"));
    silent.stop();
    reader.run(|reader| assert_error(&reader.request(1, 1).wait().unwrap_err(), &[Timeout], 1, 1));
    let began = Instant::now();
    shut_down([&root, &reader]);
    assert!(began.elapsed() < TIMEOUT, "it took {:?}", began.elapsed());
}

fn a_killed_owner_is_lost_at_once_whatever_its_readers_wait_for(path: Path) {
    let [owner, reading, waiting, late] = path.job("timeout=600 lease=600");
    owner.put(1, BIG, 10);
    waiting.meet(&owner);
    waiting.run(|it| it.fetches = vec![it.fetch(Request::new(0, 1).min_version(11))]);
    waiting.meet(&owner);
    path.stall_mid_read(&owner, &reading, 1);
    let killed = owner.rank;
    owner.kill();
    late.run(|late| late.fetches = vec![late.request(0, 1)]);
    for reader in [&reading, &waiting, &late] {
        reader.run_with(killed, |it, killed| {
            assert_error(&it.finish().unwrap_err(), &[PeerLost], killed, 1)
        });
    }
    shut_down([&reading, &waiting, &late]);
}

fn a_buffer_comes_back_at_once_from_a_stopped_owner(path: Path) {
    let [owner, reader] = path.job("timeout=600 lease=600");
    owner.put(1, BIG, 10);
    reader.meet(&owner);
    owner.stop();
    reader.run(|reader| {
        let request = Request::new(0, 1).deadline(Duration::from_secs(3));
        let requests = [request, Request::new(0, 1)];
        reader.keep(requests.map(|request| reader.fetch_into(request, vec![0_u8; BIG as usize])));
    });
    reader.stop();
    owner.resume();
    owner.until(0, |stats, _| stats.total.pins == 2);
    owner.stop();
    reader.resume();
    reader.run(|reader| {
        let [late, cancelled] = reader.take::<[FetchInto<Vec<u8>>; 2]>();
        let unfilled = late.wait().err().unwrap();
        assert_error(&unfilled.error, &[Timeout], 0, 1);
        assert!(reader.stats().total.reads > 0);
        reader.keep([unfilled.buffer.unwrap(), cancelled.cancel().take().unwrap()]);
        assert_eq!(reader.stats().total.held_bytes, 0);
    });
    owner.resume();
    reader.expect(&owner, 1, BIG, 10);
    owner.until_clean();
    assert!(reader.run(|it| it.take::<[Vec<u8>; 2]>().concat().iter().all(|&byte| byte == 0)));
}

fn one_stuck_owner_starves_nobody(path: Path) {
    // Without limits per peer, these reads and triggers would fill any provider's queue.
    const STUCK: usize = 5000;
    let [stuck, healthy, reader] = two_owners(path, "timeout=600 chunk=16KiB window=256");
    stuck.put(2, 100, 12);
    path.stall_mid_read(&stuck, &reader, 1);
    reader.run(|reader| {
        let fetches: Vec<_> =
            (0..STUCK).map(|_| reader.fetch(reader.for_the_owner(0, 2))).collect();
        reader.keep(fetches);
    });
    (0..3).for_each(|_| reader.expect(&healthy, 1, BIG, 11));
    assert!(reader.stats(|stats| stats.in_flight) >= STUCK as u64);

    stuck.resume();
    reader.finish_fetch(BIG, 10);
    reader.run(|reader| {
        for fetch in reader.take::<Vec<batch_transport::Fetch>>() {
            reader.check(&fetch.wait().unwrap(), 100, 12);
        }
    });
}
