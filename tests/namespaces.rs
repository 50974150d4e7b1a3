//! Ranks on separate hosts, played by network namespaces with veth links between them.
//!
//! It needs root, `unshare`, `nsenter`, `ip` and `tc`. The namespaces have no names, so they and
//! their links go with their processes.

mod support;

use std::time::{Duration, Instant};

use batch_transport::ErrorKind;
use support::*;

on_paths!(
    [fabric Fabric, socket Socket]
    a_reader_throttled_to_many_leases_finishes_a_removed_batch,
    a_link_cut_past_the_timeout_gives_an_error_and_works_once_restored,
    a_link_restored_within_the_timeout_lets_the_fetch_resume,
    two_rails_both_carry_one_fetch,
    a_slow_rail_takes_less,
    a_cut_rail_is_left_out_until_it_is_restored,
    a_loopback_address_from_another_host_is_refused_with_the_setting_to_change,
);

/// An owner and a reader, with a link `railN` between them at each of `rates`, in tc's units.
fn linked(path: Path, rates: &[&str], settings: &str) -> [Process; 2] {
    let hosts = [new_host(), new_host()];
    let rails: Vec<_> = (0..rates.len()).map(|rail| format!("rail{rail}")).collect();
    for (number, (rail, rate)) in rails.iter().zip(rates).enumerate() {
        let peer = hosts[1].id();
        on(&hosts[0], &format!("ip link add {rail} type veth peer name {rail} netns {peer}"));
        for (host, side) in hosts.iter().zip(1..) {
            on(host, &format!("ip address add 10.9.{number}.{side}/24 dev {rail}"));
            on(host, &format!("ip link set {rail} up"));
        }
        let shaping = format!("tbf rate {rate} burst 256kb latency 20ms");
        on(&hosts[0], &format!("tc qdisc add dev {rail} root {shaping}"));
    }
    for host in &hosts {
        assert!(eventually(|| on(host, "ip link").matches("state UP").count() == rails.len()));
    }
    let settings = path.settings(&format!("interface={} {settings}", rails.join(",")));
    let mut numbers = 0..;
    let [owner, reader] = hosts.map(|host| host.opened(numbers.next().unwrap(), None, &settings));
    reader.connect(&owner);
    reader.meet(&owner);
    (1..rails.len()).for_each(|rail| reader.until_rail_is_used(&owner, rail));
    [owner, reader]
}

/// Loses all that the owner sends on `rail`. Neither side is told, as the packets go to nobody.
fn cut(owner: &Process, rail: usize) {
    let entry = format!("10.9.{rail}.2 dev rail{rail} lladdr 02:00:00:00:00:99");
    on(owner, &format!("ip neighbour replace {entry}"));
}

fn restore(owner: &Process, rail: usize) {
    on(owner, &format!("ip neighbour delete 10.9.{rail}.2 dev rail{rail}"));
}

/// The bytes that the kernel has seen arrive on each of two rails.
fn received(reader: &Process) -> [u64; 2] {
    let table = std::fs::read_to_string(format!("/proc/{}/net/dev", reader.id())).unwrap();
    ["rail0:", "rail1:"].map(|rail| {
        let (_, counters) = table.split_once(rail).unwrap();
        counters.split_whitespace().next().unwrap().parse().unwrap()
    })
}

/// Starts a fetch of key 1, and cuts `rail` once some of it has arrived.
fn cut_mid_read(owner: &Process, reader: &Process, rail: usize) {
    let before = reader.rail_bytes().iter().sum::<u64>();
    reader.start_fetch(owner, 1);
    reader.until(before, |stats, before| {
        stats.rails.iter().map(|rail| rail.read_bytes).sum::<u64>() > before
    });
    reader.stop();
    cut(owner, rail);
    reader.resume();
}

fn a_reader_throttled_to_many_leases_finishes_a_removed_batch(path: Path) {
    const LEASE: Duration = Duration::from_millis(800);
    let [owner, reader] = linked(path, &["40mbit"], &format!("lease={LEASE:?} timeout=2"));
    owner.put(1, BIG, 10);
    let began = Instant::now();
    reader.start_fetch(&owner, 1);
    owner.until(0, |stats, _| stats.total.pins == 1);
    assert!(owner.run(|owner| owner.remove(1)));
    reader.finish_fetch(BIG, 10);
    assert!(began.elapsed() > 5 * LEASE);
}

fn a_link_cut_past_the_timeout_gives_an_error_and_works_once_restored(path: Path) {
    let [owner, reader] = linked(path, &["200mbit"], "timeout=2 lease=1");
    owner.put(1, BIG, 10);
    cut_mid_read(&owner, &reader, 0);
    reader.run(|reader| assert_error(&reader.finish().unwrap_err(), &[ErrorKind::Timeout], 0, 1));
    owner.put(1, BIG, 11);
    restore(&owner, 0);
    reader.meet(&owner);
    reader.expect(&owner, 1, BIG, 11);
    reader.until_clean();
    owner.until_clean();
}

fn a_link_restored_within_the_timeout_lets_the_fetch_resume(path: Path) {
    let [owner, reader] = linked(path, &["200mbit"], "");
    owner.put(1, BIG, 10);
    cut_mid_read(&owner, &reader, 0);
    assert!(!reader.run(|reader| reader.fetches[0].wait_timeout(Duration::from_millis(1500))));
    restore(&owner, 0);
    reader.finish_fetch(BIG, 10);
}

fn two_rails_both_carry_one_fetch(path: Path) {
    const LEN: u64 = 64 * MIB;
    let [owner, reader] = linked(path, &["400mbit", "400mbit"], "");
    owner.put(1, LEN, 10);
    let before = reader.rail_bytes();
    reader.expect(&owner, 1, LEN, 10);
    for ((counted, before), seen) in reader.rail_bytes().iter().zip(before).zip(received(&reader)) {
        let counted = counted - before;
        assert!(counted > LEN / 4 && seen >= counted, "{counted} counted and {seen} seen");
    }
}

fn a_slow_rail_takes_less(path: Path) {
    const LEN: u64 = 96 * MIB;
    let [owner, reader] = linked(path, &["50mbit", "500mbit"], "");
    owner.put(1, LEN, 10);
    reader.expect(&owner, 1, LEN, 10);
    let [slow, fast] = received(&reader);
    assert!(slow > MIB && fast > 2 * slow, "{slow} on the slow rail and {fast} on the fast");
}

fn a_cut_rail_is_left_out_until_it_is_restored(path: Path) {
    const LEN: u64 = 48 * MIB;
    // The first rail carries the triggers too.
    for rail in [0, 1] {
        let [owner, reader] = linked(path, &["400mbit", "400mbit"], "timeout=4");
        owner.put(1, LEN, 10);
        owner.put(2, 8 * MIB, 11);
        cut_mid_read(&owner, &reader, rail);
        reader.finish_fetch(LEN, 10);
        let before = reader.rail_bytes()[rail];
        reader.expect(&owner, 2, 8 * MIB, 11);
        assert_eq!(reader.rail_bytes()[rail], before);

        restore(&owner, rail);
        reader.until_clean();
        reader.until_rail_is_used(&owner, rail);
    }
}

fn a_loopback_address_from_another_host_is_refused_with_the_setting_to_change(path: Path) {
    let settings = path.settings("");
    let [here, there] = [0, 1].map(|rank| new_host().opened(rank, None, &settings));
    let message = here.refusal_of(1, there.address());
    assert!(message.contains("loopback") && message.contains("_INTERFACE"), "{message}");
}
