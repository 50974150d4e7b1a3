//! Networks as people have them: slow, lossy, behind NAT and firewalls, and with misleading addresses.
//!
//! Hosts are network namespaces on a bridge. It needs root, `unshare`, `nsenter`, `ip`, `tc` and `nft`.

mod support;

use batch_transport::testing::pattern;
use batch_transport::{Bootstrap, ErrorKind, Rank, Request};
use support::*;

on_paths!(
    [fabric Fabric, socket Socket]
    readers_that_share_a_slow_link_all_finish,
    two_ranks_swap_over_a_slow_link_without_starting_over,
    short_batches_on_a_slow_link_are_sent_once,
    many_readers_cost_their_owner_little_more_than_one,
    readers_outlive_a_relay_that_is_killed_or_stopped,
    readers_that_cannot_reach_each_other_read_from_the_owner,
);
on_paths!(
    [socket Socket]
    a_lost_node_cuts_off_no_healthy_peer,
    a_connection_that_a_firewall_forgets_is_replaced,
    a_reader_behind_nat_fetches,
    an_owner_behind_nat_is_reached_where_it_advertises,
    no_mix_of_sizes_starves_a_fetch,
    a_cancelled_fetch_stops_using_the_link,
    one_fetch_uses_several_flows,
    a_short_fetch_gets_its_turn_on_a_link_that_has_become_slow,
    a_rail_that_refuses_does_not_make_a_paused_owner_lost,
    when_one_address_begins_to_refuse_another_is_used,
);

fn sh(host: &Process, script: &str) -> String {
    let mut command = std::process::Command::new("nsenter");
    let output = command
        .args(["--target", &host.id().to_string(), "--net", "sh", "-ec", script])
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn switch() -> Process {
    let switch = new_host();
    sh(&switch, "ip link add br0 type bridge; ip link set br0 up");
    switch
}

/// Gives `host` an interface on `switch`, with `addresses`.
fn plug(host: &Process, name: &str, switch: &Process, addresses: &str) {
    let (id, port) = (host.id(), format!("{name}-{}", host.id()));
    sh(
        switch,
        &format!(
            "ip link add {port} type veth peer name {name} netns {id}; ip link set {port} master br0 up"
        ),
    );
    for address in addresses.split(' ') {
        let at_once = if address.contains(':') { "nodad" } else { "" };
        sh(host, &format!("ip address add {address} dev {name} {at_once}"));
    }
    sh(host, &format!("ip link set {name} up"));
    assert!(eventually(|| sh(host, &format!("ip link show {name}")).contains("state UP")));
}

/// A switch, and hosts on it from 10.77.0.1 up.
fn lan<const N: usize>() -> (Process, [Process; N]) {
    let (switch, hosts) = (switch(), std::array::from_fn(|_| new_host()));
    for (host, number) in hosts.iter().zip(1..) {
        plug(host, "eth0", &switch, &format!("10.77.0.{number}/24"));
    }
    (switch, hosts)
}

/// Limits what `host` sends.
fn limit(host: &Process, rate: &str) {
    sh(
        host,
        &format!(
            "ip link set eth0 gso_max_size 1500; tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency 100ms"
        ),
    );
}

fn filter(host: &Process, rule: &str) {
    sh(
        host,
        &format!(
            "nft 'add table inet t; add chain inet t c {{ type filter hook input priority 0; }}; add rule inet t c {rule}'"
        ),
    );
}

fn sent(host: &Process) -> u64 {
    let table = host.proc("net/dev");
    table.split_once("eth0:").unwrap().1.split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// The local and remote ports of a host's connections.
fn connections(host: &Process) -> Vec<[String; 2]> {
    let ports = |line: &str| {
        let mut ports =
            line.split_whitespace().filter_map(|word| Some(word.rsplit_once(':')?.1.into()));
        [(); 2].map(|()| ports.next().unwrap())
    };
    sh(host, "ss -tnH state established").lines().map(ports).collect()
}

/// Opens the hosts as a job on `eth0`.
fn on_eth0<const N: usize>(mut hosts: [Process; N], path: Path, settings: &str) -> [Process; N] {
    Process::open_job(&mut hosts, &path.settings(&format!("interface=eth0 {settings}")));
    hosts
}

const RELAYED_LEN: u64 = 24 * MIB;

/// An owner of one batch and its readers, who each send 100 Mbit/s. They know only the owner.
fn crowd<const N: usize>(path: Path) -> (Process, [Process; N]) {
    let (switch, hosts) = lan::<N>();
    hosts.iter().for_each(|host| limit(host, "100mbit"));
    let (settings, mut ranks) = (path.settings("interface=eth0"), 0..);
    let hosts = hosts.map(|host| host.opened(ranks.next().unwrap(), None, &settings));
    hosts[0].put(1, RELAYED_LEN, 10);
    for reader in &hosts[1..] {
        reader.connect(&hosts[0]);
        reader.meet(&hosts[0]);
    }
    (switch, hosts)
}

fn relayed(reader: &Process) -> u64 {
    reader.stats(|stats| stats.total.relayed_bytes)
}

fn many_readers_cost_their_owner_little_more_than_one(path: Path) {
    let (_switch, [owner, readers @ ..]) = crowd::<6>(path);
    readers.iter().for_each(|reader| reader.start_fetch(&owner, 1));
    readers.iter().for_each(|reader| reader.finish_fetch(RELAYED_LEN, 10));
    assert!(sent(&owner) < 3 * RELAYED_LEN, "the owner sent {} bytes", sent(&owner));
    assert!(readers.iter().map(relayed).sum::<u64>() > 2 * RELAYED_LEN);
    readers.iter().chain([&owner]).for_each(Process::until_clean);
}

fn readers_outlive_a_relay_that_is_killed_or_stopped(path: Path) {
    let (_switch, [owner, killed, stopped, readers @ ..]) = crowd::<5>(path);
    for first in [&killed, &stopped] {
        first.start_fetch(&owner, 1);
        first.until(MIB, |stats, len| stats.rails[0].read_bytes > len);
    }
    // Their own buffers could never come back from under a read that a stopped relay leaves open.
    let fetches = readers.each_ref().map(|reader| {
        reader.spawn((), |reader, ()| {
            let buffer = vec![0; RELAYED_LEN as usize];
            let filled = reader.fetch_into(Request::new(0, 1), buffer).wait().unwrap();
            pattern::verify(&filled.buffer, 10, 0).unwrap();
            reader.check_path(RELAYED_LEN);
        })
    });
    assert!(eventually(|| sent(&stopped) > 2 * MIB), "it relays nothing");
    stopped.stop();
    killed.kill();
    fetches.into_iter().for_each(Running::finish);
    stopped.resume();
    stopped.finish_fetch(RELAYED_LEN, 10);
}

fn readers_that_cannot_reach_each_other_read_from_the_owner(path: Path) {
    let (_switch, [owner, readers @ ..]) = crowd::<3>(path);
    readers.iter().for_each(|reader| filter(reader, "ip saddr != 10.77.0.1 drop"));
    readers.iter().for_each(|reader| reader.start_fetch(&owner, 1));
    readers.iter().for_each(|reader| reader.finish_fetch(RELAYED_LEN, 10));
    assert_eq!(readers.each_ref().map(relayed), [0, 0]);
}

#[test]
fn readers_on_one_host_bring_the_bytes_once_and_share_their_pages() {
    let (_switch, [owner, first]) = lan::<2>();
    limit(&owner, "50mbit");
    let beside = || Launch::under(&format!("nsenter --target {} --net", first.id())).start();
    let (late, others) = (beside(), [beside(), beside()]);
    let [one, two] = others;
    let mut ranks = [owner, first, one, two, late];
    Process::open_job(&mut ranks, "interface=eth0");
    let [owner, readers @ .., late] = &ranks;
    owner.put(1, RELAYED_LEN, 10);
    let fetch = |reader: &mut Local, ()| reader.fetch_and_keep((1, 10));
    let fetches = readers.each_ref().map(|reader| reader.spawn((), fetch));
    let mut paths = Vec::from(fetches.map(Running::finish));
    paths.push(late.run_with((), fetch));
    paths.sort();
    let expected = ["shared", "shared", "shared", "socket"].map(|it| format!("{it} {RELAYED_LEN}"));
    assert_eq!(paths, expected);
    assert!(sent(owner) < RELAYED_LEN * 3 / 2, "the owner sent {} bytes", sent(owner));
}

fn readers_that_share_a_slow_link_all_finish(path: Path) {
    const LEN: u64 = 750 * KIB;
    let (_switch, hosts) = lan::<7>();
    limit(&hosts[0], "3mbit");
    // A whole read of the usual length would take each reader twice the timeout.
    let [owner, readers @ ..] = on_eth0(hosts, path, "timeout=6 lease=6");
    owner.put(1, LEN, 10);
    readers.iter().for_each(|reader| reader.meet(&owner));
    readers.iter().for_each(|reader| reader.start_fetch(&owner, 1));
    readers.iter().for_each(|reader| reader.finish_fetch(LEN, 10));
}

fn two_ranks_swap_over_a_slow_link_without_starting_over(path: Path) {
    const LEN: u64 = 3 * MIB;
    let (_switch, hosts) = lan::<2>();
    hosts.iter().for_each(|host| limit(host, "4mbit"));
    let ranks = on_eth0(hosts, path, "timeout=8 lease=2500ms");
    ranks.iter().for_each(|rank| rank.put(1, LEN, 10));
    ranks.iter().zip(ranks.iter().rev()).for_each(|(rank, other)| rank.start_fetch(other, 1));
    ranks.iter().for_each(|rank| rank.finish_fetch(LEN, 10));
    assert_eq!(ranks.each_ref().map(|rank| rank.stats(|it| it.total.served_bytes)), [LEN; 2]);
}

fn short_batches_on_a_slow_link_are_sent_once(path: Path) {
    const LEN: u64 = 60_000;
    let (_switch, hosts) = lan::<2>();
    limit(&hosts[0], "2mbit");
    let [owner, reader] = on_eth0(hosts, path, "");
    owner.put(1, LEN, 10);
    reader.run(|reader| {
        for fetch in reader.request_many(0, [1; 20]) {
            reader.check(&fetch.wait().unwrap(), LEN, 10);
        }
    });
    assert_eq!(owner.stats(|stats| stats.total.served_bytes), 20 * LEN);
}

fn no_mix_of_sizes_starves_a_fetch(path: Path) {
    let (_switch, hosts) = lan::<2>();
    limit(&hosts[0], "16mbit");
    let [owner, reader] = on_eth0(hosts, path, "timeout=3 lease=2");
    [(1, 60_000), (2, 64 * MIB), (3, 300_000)]
        .into_iter()
        .for_each(|(key, len)| owner.put(key, len, key));
    reader.run(|reader| {
        // Many leases' worth of short batches and of one long one, and then one that is neither.
        let (short, long) = (reader.request_many(0, [1; 200]), reader.request(0, 2));
        reader.expect(0, 3, 300_000, 3);
        assert!(!short[199].is_ready() && !long.is_ready());
        short.into_iter().for_each(|fetch| reader.check(&fetch.wait().unwrap(), 60_000, 1));
        assert!(!long.is_ready());
    });
    assert_eq!(owner.stats(|stats| stats.total.served_bytes), 200 * 60_000 + 64 * MIB + 300_000);
}

fn a_short_fetch_gets_its_turn_on_a_link_that_has_become_slow(path: Path) {
    let (_switch, hosts) = lan::<2>();
    let [owner, reader] = on_eth0(hosts, path, "");
    owner.put(1, BIG, 10);
    owner.put(2, 100_000, 11);
    reader.expect(&owner, 1, BIG, 10);
    limit(&owner, "2mbit");
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let before = sent(&owner);
    reader.start_fetch(&owner, 1);
    assert!(eventually(|| sent(&owner) > before + 10 * KIB));
    reader.expect(&owner, 2, 100_000, 11);
    assert!(sent(&owner) - before < 900 * KIB, "{}", sent(&owner) - before);
}

fn a_rail_that_refuses_does_not_make_a_paused_owner_lost(path: Path) {
    let (_switch, mut hosts) = lan::<2>();
    let second = switch();
    for (host, address) in hosts.iter().zip(["10.2.0.1/24", "10.2.0.2/24"]) {
        plug(host, "eth1", &second, address);
    }
    Process::open_job(&mut hosts, &path.settings("interface=eth0,eth1 lease=2"));
    let [owner, reader] = hosts;
    owner.put(1, BIG, 10);
    reader.until_rail_is_used(&owner, 1);
    filter(&owner, "iif eth1 meta l4proto tcp reject with tcp reset");
    for _ in 0..3 {
        reader.expect(&owner, 1, BIG, 10);
        owner.stop();
        reader.start_fetch(&owner, 1);
        std::thread::sleep(std::time::Duration::from_millis(1200));
        owner.resume();
        reader.finish_fetch(BIG, 10);
    }
}

fn when_one_address_begins_to_refuse_another_is_used(path: Path) {
    let (_switch, [owner, reader]) = lan::<2>();
    sh(&owner, "ip address add 10.2.0.1/24 dev eth0");
    sh(&reader, "ip address add 10.2.0.2/24 dev eth0");
    let owner = owner.opened(0, None, &path.settings("advertise=10.2.0.1"));
    let reader = reader.opened(1, None, &path.settings(""));
    owner.put(1, MIB, 10);
    reader.connect(&owner);
    reader.expect(&owner, 1, MIB, 10);
    assert!(sh(&reader, "ss -tnH state established").contains("10.2.0.1:"));
    filter(&owner, "ip daddr 10.2.0.1 meta l4proto tcp reject with tcp reset");
    reader.expect(&owner, 1, MIB, 10);
}

fn a_cancelled_fetch_stops_using_the_link(path: Path) {
    let (_switch, hosts) = lan::<2>();
    limit(&hosts[0], "8mbit");
    let [owner, reader] = on_eth0(hosts, path, "chunk=1GiB");
    owner.put(1, BIG, 10);
    reader.start_fetch(&owner, 1);
    assert!(eventually(|| sent(&owner) > 200 * KIB));
    reader.run(|reader| reader.fetches.clear());
    owner.until_clean();
    assert!(eventually(|| connections(&owner).len() == 1));
    assert!(sent(&owner) < BIG / 4);
}

fn a_lost_node_cuts_off_no_healthy_peer(path: Path) {
    const RANKS: u32 = 80;
    let (_switch, [reader, healthy, node]) = lan();
    limit(&node, "100mbit");
    let [reader, healthy] = on_eth0([reader, healthy], path, "timeout=3");
    let addresses = node.run_with(path.settings("interface=eth0"), |node, settings| {
        let open = |rank| {
            node.open(&settings, Bootstrap::manual(rank)).unwrap();
            node.put(1, 60_000, 10);
            node.keep(std::sync::Arc::clone(node));
            node.address().to_string()
        };
        Vec::from_iter((2..2 + RANKS).map(open)).join(" ")
    });
    reader.run_with(addresses, |reader, addresses| {
        for (rank, address) in (2..).zip(addresses.split(' ')) {
            reader.connect(Rank(rank), &address.parse().unwrap()).unwrap();
            reader.expect(rank, 1, 60_000, 10);
        }
        reader.fetches =
            (2..2 + RANKS).flat_map(|rank| reader.request_many(rank, [1; 50])).collect();
    });
    assert!(eventually(|| sent(&node) > 16 * MIB));
    sh(&node, "ip link set eth0 down");
    node.kill();
    healthy.put(1, MIB, 11);
    reader.expect(&healthy, 1, MIB, 11);
    reader.run(|reader| {
        let errors =
            Vec::from_iter(reader.fetches.drain(..).filter_map(|fetch| fetch.wait().err()));
        assert!(!errors.is_empty() && errors.iter().all(|it| it.kind() == ErrorKind::Timeout));
    });
    reader.expect(&healthy, 1, MIB, 11);
}

fn a_connection_that_a_firewall_forgets_is_replaced(path: Path) {
    let (_switch, hosts) = lan::<2>();
    limit(&hosts[0], "100mbit");
    let [owner, reader] = on_eth0(hosts, path, "timeout=4 lease=4");
    let forget_all = || {
        for [here, there] in connections(&owner) {
            filter(&owner, &format!("tcp sport {there} tcp dport {here} drop"));
            filter(&reader, &format!("tcp sport {here} tcp dport {there} drop"));
        }
    };
    owner.put(1, MIB, 10);
    owner.put(2, BIG, 11);
    reader.expect(&owner, 1, MIB, 10);
    forget_all();
    reader.expect(&owner, 1, MIB, 10);

    let before = sent(&owner);
    reader.start_fetch(&owner, 2);
    assert!(eventually(|| sent(&owner) > before + MIB));
    forget_all();
    reader.finish_fetch(BIG, 11);
}

/// A host at 10.1.0.2, and one at 172.17.0.2 behind 10.1.0.1, which forwards its port 8000 to the
/// second's 7000. The switches come last.
fn across_nat() -> [Process; 4] {
    let (outside, gateway, public, private) = (switch(), switch(), new_host(), new_host());
    plug(&public, "eth0", &outside, "10.1.0.2/24");
    plug(&gateway, "up0", &outside, "10.1.0.1/24");
    plug(&private, "eth0", &gateway, "172.17.0.2/16");
    sh(
        &gateway,
        "ip address add 172.17.0.1/16 dev br0; echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'add table ip t; add chain ip t out { type nat hook postrouting priority 100; }
             add chain ip t in { type nat hook prerouting priority -100; }
             add rule ip t out oif up0 masquerade
             add rule ip t in iif up0 tcp dport 8000 dnat to 172.17.0.2:7000'",
    );
    sh(&private, "ip route add default via 172.17.0.1");
    [public, private, outside, gateway]
}

fn a_reader_behind_nat_fetches(path: Path) {
    let [owner, reader, _switches @ ..] = across_nat();
    let owner = owner.opened(0, None, &path.settings("interface=eth0"));
    let reader = reader.opened(1, None, &path.settings(""));
    owner.put(1, 4 * MIB, 10);
    reader.connect(&owner);
    reader.expect(&owner, 1, 4 * MIB, 10);
}

fn an_owner_behind_nat_is_reached_where_it_advertises(path: Path) {
    let [reader, owner, _outside, gateway] = across_nat();
    let owner = owner.opened(0, None, &path.settings("port=7000 advertise=10.1.0.1:8000"));
    let reader = reader.opened(1, None, &path.settings(""));
    owner.put(1, 4 * MIB, 10);
    reader.connect(&owner);
    // Until the port is forwarded it is closed, which must not be the end of that owner.
    sh(&gateway, "nft 'insert rule ip t in tcp dport 8000 accept'");
    reader.run(|reader| {
        assert_error(&reader.request(0, 1).wait().unwrap_err(), &[ErrorKind::PeerLost], 0, 1)
    });
    sh(&gateway, "nft 'insert rule ip t in iif up0 tcp dport 8000 dnat to 172.17.0.2:7000'");
    reader.meet(&owner);
    reader.expect(&owner, 1, 4 * MIB, 10);
}

fn one_fetch_uses_several_flows(path: Path) {
    const LEN: u64 = 128 * MIB;
    let (_switch, hosts) = lan::<2>();
    limit(&hosts[0], "1gbit");
    let [owner, reader] = on_eth0(hosts, path, "");
    owner.put(1, LEN, 10);
    reader.expect(&owner, 1, LEN, 10);
    let flows = sh(&reader, "ss -tinH state established");
    let received = flows.split_whitespace().filter_map(|word| word.strip_prefix("bytes_received:"));
    assert!(
        received.filter(|bytes| bytes.parse::<u64>().unwrap() > LEN / 32).count() >= 4,
        "{flows}"
    );
    assert!(eventually(|| connections(&owner).len() == 2), "the extra ones stay");
}

/// Has each host of a job with no settings fetch from the next.
fn ring_by_default(hosts: &[Process]) {
    fn fetch_from_next(host: &mut Local, (folder, rank, ranks): (String, u32, u32)) {
        host.open("timeout=8", Bootstrap::directory(folder, rank, ranks).job("test")).unwrap();
        host.put_allocated(1, 4 * MIB, 10);
        let batch = host.fetch(Request::new((rank + 1) % ranks, 1).min_version(0)).wait().unwrap();
        pattern::verify(&batch, 10, 0).unwrap();
        assert_eq!(host.stats().total.socket_bytes, 4 * MIB);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
        host.shutdown().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let place = |rank| (folder.path().display().to_string(), rank, hosts.len() as u32);
    let running =
        hosts.iter().zip(0..).map(|(host, rank)| host.spawn(place(rank), fetch_from_next));
    Vec::from_iter(running).into_iter().for_each(Running::finish);
}

#[test]
fn auto_joins_a_dual_stack_host_to_hosts_of_either_family() {
    let (switch, hosts) = (switch(), [(); 4].map(|()| new_host()));
    let addresses =
        ["10.77.0.1/24 fd00::1/64", "fd00::2/64", "10.77.0.3/24 fd00::3/64", "10.77.0.4/24"];
    hosts
        .iter()
        .zip(addresses)
        .for_each(|(host, addresses)| plug(host, "eth0", &switch, addresses));
    ring_by_default(&hosts);
}

#[test]
fn auto_goes_by_what_answers_where_the_shared_subnets_lead_nowhere() {
    let (switches, hosts) = ([(); 3].map(|()| switch()), [(); 2].map(|()| new_host()));
    for ((host, own), number) in hosts.iter().zip(&switches[1..]).zip(1..) {
        // The way is routed. One shared subnet is silent, one refuses, and one address is on both.
        plug(host, "wan", &switches[0], &format!("10.{number}.0.1/24"));
        plug(host, "dead", own, &format!("10.8.0.{number}/24"));
        plug(host, "shut", &switches[0], &format!("10.9.0.{number}/24"));
        plug(host, "dock", own, "172.17.0.1/16");
        sh(host, "ip route add default dev wan");
        filter(host, "ip daddr 10.9.0.0/24 tcp flags syn reject with tcp reset");
    }
    ring_by_default(&hosts);
}
