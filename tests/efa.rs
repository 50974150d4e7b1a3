//! What hosts with many RDMA devices show. `ci/efa` runs it on libfabric 2.6 and 32 stand-in devices.

mod support;

use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{Bootstrap, Config, ErrorKind, Request};
use support::*;

const EFA: &str = "backend=fabric provider=efa";
const DEVICES: u64 = 32;

/// Devices that have RDMA write, and so efa-direct; that only read; and that only send.
fn models() -> [fn() -> Launch; 3] {
    [Launch::new, reading, || Launch::new().env("BT_TEST_EFA_READ", "0")]
}

fn reading() -> Launch {
    Launch::new().env("BT_TEST_EFA_WRITE", "0")
}

/// An owner and a reader that have all of their devices.
fn pair(launch: impl Fn() -> Launch) -> [Process; 2] {
    let mut ranks = [launch().start(), launch().start()];
    Process::open_job(&mut ranks, EFA);
    ranks
}

/// Opens `ranks` as one job of this host, and gives the devices of each.
fn open_together(ranks: &mut [Process]) -> Vec<Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    let (path, count) = (folder.path().display().to_string(), ranks.len() as u32);
    ranks.iter_mut().zip(0..).for_each(|(process, rank)| process.rank = rank);
    let open = |process| {
        Process::spawn(
            process,
            (path.clone(), process.rank, count),
            |local, (path, rank, count)| {
                local.open(EFA, Bootstrap::directory(path, rank, count)).unwrap();
                local.info().devices.join(" ")
            },
        )
    };
    let opening = Vec::from_iter(ranks.iter().map(open));
    opening.into_iter().map(|it| it.finish().split(' ').map(String::from).collect()).collect()
}

fn fabric_of(rank: &Process) -> String {
    rank.run(|rank| rank.address().provider().unwrap())
}

fn devices_that(rank: &Process, counter: &str) -> usize {
    efa::by_device(rank.id(), counter).iter().filter(|&&count| count > 0).count()
}

fn registrations(rank: &Process) -> u64 {
    efa::total(rank.id(), "registrations")
}

fn cpus_of_node(node: usize) -> String {
    std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"))
        .unwrap()
        .trim()
        .into()
}

#[test]
fn thirty_two_devices_all_carry_bytes_in_bounded_memory_on_the_best_fabric() {
    for (model, fabric) in models().into_iter().zip(["efa-direct", "efa-rdm", "efa-rdm"]) {
        let [owner, reader] = pair(model);
        owner.put(1, 4 * MIB, 1);
        let uses_all = || {
            reader.expect(&owner, 1, 4 * MIB, 1);
            reader.rail_bytes().iter().filter(|&&bytes| bytes > 0).count() == DEVICES as usize
        };
        assert!(eventually(uses_all), "{:?}", reader.rail_bytes());
        for rank in [&owner, &reader] {
            assert_eq!(fabric_of(rank), fabric);
            assert_eq!(rank.run(|rank| rank.info().provider.clone()).unwrap(), "efa");
            // efa-rdm takes 18 MiB for each rail that no attribute changes.
            let most = if fabric == "efa-direct" { 400 * MIB } else { 800 * MIB };
            assert!(rank.memory("VmHWM") < most, "{} MiB", rank.memory("VmHWM") / MIB);
        }
    }
}

#[test]
fn a_job_whose_hosts_differ_uses_the_fabric_that_all_have() {
    let mut ranks = [Launch::new().start(), reading().start()];
    open_together(&mut ranks);
    assert_eq!(ranks.each_ref().map(fabric_of), ["efa-rdm"; 2]);
    ranks[0].put(1, MIB, 1);
    ranks[1].expect(&ranks[0], 1, MIB, 1);

    let alone = Launch::new().start().opened(2, None, EFA);
    let address = ranks[0].run(|rank| rank.address().to_string()).parse().unwrap();
    assert_has(&alone.refusal_of(0, &address), "BATCH_TRANSPORT_PROVIDER=efa-rdm");
}

#[test]
fn a_hosts_ranks_share_out_its_devices_by_numa_node_and_reach_each_other() {
    let bound = |node| Launch::under(&format!("taskset -c {}", cpus_of_node(node))).start();
    let mut ranks = [1, 0, 0].map(bound);
    let devices = open_together(&mut ranks);
    assert_eq!(Vec::from_iter(devices.iter().map(Vec::len)), [16, 8, 8]);
    assert_eq!(std::collections::BTreeSet::from_iter(devices.concat()).len(), DEVICES as usize);
    for ((rank, devices), node) in ranks.iter().zip(&devices).zip(["1\n", "0\n", "0\n"]) {
        let node_of =
            |it| std::fs::read_to_string(format!("/sys/class/infiniband/{it}/device/numa_node"));
        assert!(devices.iter().all(|device| node_of(device).unwrap() == node));
        assert_eq!(devices_that(rank, "endpoints"), devices.len());
        rank.put(1, 4 * MIB, rank.rank.into());
    }
    for (owner, reader) in ranks.iter().flat_map(|it| ranks.iter().map(move |other| (it, other))) {
        if owner.rank != reader.rank {
            reader.expect(owner, 1, 4 * MIB, owner.rank.into());
        }
    }
}

#[test]
fn short_fetches_connect_one_rail_and_each_peer_another() {
    let [owner, reader] = pair(Launch::new);
    owner.put(1, 100 * KIB, 1);
    (0..20).for_each(|_| reader.expect(&owner, 1, 100 * KIB, 1));
    assert_eq!(devices_that(&reader, "sent_packets"), 1);
    let second = Launch::new().start().opened(2, None, EFA);
    second.connect(&owner);
    second.expect(&owner, 1, 100 * KIB, 1);
    assert_eq!(devices_that(&owner, "sent_packets"), 2);
}

#[test]
fn short_batches_and_packs_need_no_registration_of_their_own() {
    let [owner, reader] = pair(Launch::new);
    let before = registrations(&owner);
    owner.run(|owner| (0..1000).for_each(|key| owner.put(key, 5 * KIB + key * 50, key)));
    let made = registrations(&owner) - before;
    assert!(made <= 30 * DEVICES, "{made} registrations");
    reader.run(|reader| (0..1000).for_each(|key| reader.expect(0, key, 5 * KIB + key * 50, key)));

    owner.put(0, BIG, 7);
    let half = || {
        reader.run(|reader| {
            let rows =
                reader.fetch(Request::new(0, 0).strided(0, 512, 1024, BIG / 1024)).wait().unwrap();
            (0..)
                .zip(rows.chunks(512))
                .for_each(|(at, row)| pattern::verify(row, 7, at * 1024).unwrap());
        });
    };
    let before = registrations(&owner);
    (0..10).for_each(|_| half());
    // Those are 120 packs or more. The owner has at most 32 at once, and each may start a slab.
    let made = registrations(&owner) - before;
    assert!(made <= 40 * DEVICES, "{made} registrations");

    owner.until_clean();
    owner.run(|owner| (0..990).for_each(|key| assert!(owner.remove(key))));
    let uncounted = || {
        let counted = owner.stats(|stats| stats.pooled_bytes + 2 * stats.stored_bytes);
        (efa::total(owner.id(), "registered_bytes") / DEVICES).saturating_sub(counted)
    };
    assert!(eventually(|| uncounted() < MIB), "{} bytes", uncounted());
    owner.run(|owner| owner.clear());
    let is_freed = || efa::total(owner.id(), "registered_bytes") < DEVICES * MIB;
    assert!(eventually(is_freed), "the copies stay registered");
}

#[test]
fn a_long_batch_registers_on_several_devices_at_once() {
    let owner =
        Launch::new().env("BT_TEST_EFA_REGISTER_US_PER_MIB", "20000").start().opened(0, None, EFA);
    let before = registrations(&owner);
    let publishing = owner.spawn((), |owner, ()| owner.put(1, 16 * MIB, 1));
    let threads = || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", owner.id())).unwrap().flatten();
        let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
        names.filter(|name| name == "bt-register\n").count()
    };
    assert!(eventually(|| threads() >= 8));
    publishing.finish();
    assert_eq!(registrations(&owner) - before, DEVICES);
}

#[test]
fn a_destination_that_is_allocated_or_short_is_registered_once() {
    let [owner, reader] = pair(Launch::new);
    owner.put(1, 4 * MIB, 1);
    owner.put(2, MIB, 2);
    reader.run(|reader| {
        let count = |name| efa::total(std::process::id(), name);
        let (mut long, mut short) = (reader.allocate(4 << 20).unwrap(), vec![0; 1 << 20]);
        let mut counts = Vec::new();
        for round in 0..6 {
            if round == 4 {
                long.resize(8 << 20).unwrap();
            }
            long.fill(0);
            short.fill(0);
            long = reader.fetch_into(Request::new(0, 1), long).wait().unwrap().buffer;
            short = reader.fetch_into(Request::new(0, 2), short).wait().unwrap().buffer;
            pattern::verify(&long[..4 << 20], 1, 0).and(pattern::verify(&short, 2, 0)).unwrap();
            // A helper gives back the buffer that `short` was filled from.
            assert!(eventually(|| reader.stats().pooled_bytes >= MIB));
            counts.push((count("registrations"), count("registered_bytes")));
        }
        assert_eq!(counts[0], counts[3]);
        // Resizing moved the memory, so new registrations took the place of its old ones.
        assert_eq!(counts[5], (counts[3].0 + DEVICES, counts[3].1 + DEVICES * 4 * MIB));

        let large = reader.allocate(64 << 20).unwrap();
        let large = reader.fetch_into(Request::new(0, 2), large).wait().unwrap().buffer;
        pattern::verify(&large[..1 << 20], 2, 0).unwrap();
        assert_eq!(count("registrations"), counts[5].0, "a short fetch pinned all of it");
    });
}

/// How often a process's threads have gone to sleep.
fn sleeps(rank: &Process) -> u64 {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", rank.id())).unwrap().flatten();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
    statuses.map(|status| os::figure(&status, "voluntary_ctxt_switches") / KIB).sum()
}

#[test]
fn an_idle_rank_sleeps_on_efa_direct_and_never_spins() {
    for (model, is_direct) in models().into_iter().zip([true, false, false]) {
        let [owner, reader] = pair(|| model().env("FI_EFA_ENABLE_SHM_TRANSFER", "0"));
        owner.put(1, MIB, 1);
        reader.expect(&owner, 1, MIB, 1);
        owner.until_clean();
        let before = sleeps(&owner);
        let used = owner.run(|_| {
            let before = os::cpu_time();
            std::thread::sleep(Duration::from_secs(1));
            (os::cpu_time() - before).as_millis() as u64
        });
        assert!(used < 250, "it ran for {used} ms of a second");
        assert!(!is_direct || sleeps(&owner).saturating_sub(before) < 50);
        reader.expect(&owner, 1, MIB, 1);
    }
}

#[test]
fn an_owner_stays_awake_while_it_may_be_serving_emulated_reads() {
    let [owner, reader] = pair(models()[2]);
    owner.put(1, BIG, 1);
    pause_after_reply(&owner, &reader, 1);
    let before = sleeps(&owner);
    std::thread::sleep(Duration::from_millis(300));
    assert!(sleeps(&owner).saturating_sub(before) < 20);
    reader.resume();
    reader.finish_fetch(BIG, 1);
    owner.until_clean();
    owner.until_asleep();
}

#[test]
fn a_reader_on_its_host_does_not_keep_such_an_owner_awake() {
    let mut ranks = [(); 2].map(|()| models()[2]().env("BT_TEST_EFA_DEVICES", "1").start());
    Process::open_job(&mut ranks, "backend=auto");
    let [owner, reader] = &ranks;
    assert_eq!(fabric_of(owner), "efa-rdm");
    owner.put(1, BIG, 1);
    pause_after_reply(owner, reader, 1);
    let before = sleeps(owner);
    assert!(eventually(|| sleeps(owner) > before + 100));
    assert_eq!(owner.stats(|stats| stats.total.pins), 1, "it slept only once the pin had lapsed");
}

#[test]
fn emulated_reads_from_many_dead_owners_leave_room_for_a_healthy_one() {
    let launch = || models()[2]().env("BT_TEST_EFA_DEVICES", "16").start();
    let reader = launch().opened(0, None, EFA);
    let owner = |rank| {
        let owner = launch().opened(rank, None, EFA);
        reader.connect(&owner);
        owner.put(1, 4 * MIB, 1);
        reader.expect(&owner, 1, 4 * MIB, 1);
        owner
    };
    for owner in (1..20).map(owner) {
        let reads = reader.stats(|stats| stats.total.reads);
        pause_after_reply(&owner, &reader, 1);
        owner.stop();
        reader.resume();
        reader.until(reads, |stats, reads| stats.total.reads > reads);
        reader.run(|reader| reader.fetches.clear());
    }
    let (before, healthy) = (reader.rail_bytes(), owner(20));
    let uses_all = || {
        reader.expect(&healthy, 1, 4 * MIB, 1);
        reader.rail_bytes().iter().zip(&before).all(|(now, then)| now > then)
    };
    assert!(eventually(uses_all));
}

#[test]
fn batches_cannot_take_the_locked_memory_that_libfabric_1_needs_to_answer() {
    let old = || {
        reading().env("BATCH_TRANSPORT_LIBFABRIC", "libfabric.so.1").env("BT_TEST_EFA_DEVICES", "1")
    };
    let mut ranks = [limited(old(), "65536").start(), old().start()];
    Process::open_job(&mut ranks, &format!("{EFA} timeout=5"));
    let [owner, reader] = &ranks;
    owner.put(0, KIB, 1);
    owner.run(|owner| assert!((1..100).any(|key| owner.publish(key, vec![0; 1 << 20]).is_err())));
    reader.expect(owner, 0, KIB, 1);
}

fn limited(launch: Launch, kib: &str) -> Launch {
    launch.env("BT_TEST_EFA_MEMLOCK_KIB", kib)
}

#[test]
fn too_little_locked_memory_is_found_at_open_with_the_need_of_all_devices() {
    for model in models() {
        let (message, warning) =
            limited(model(), "8192").env("BT_TEST_LOG", "warn").start().run(|rank| {
                let error = rank.open(EFA, Bootstrap::manual(0)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unavailable);
                rank.open("backend=fabric", Bootstrap::manual(0)).unwrap();
                assert_eq!(rank.info().provider.as_deref(), Some("tcp"));
                (error.to_string(), LOGGED.lock().unwrap().concat())
            });
        for text in [&message, &warning] {
            ["is 8192 KiB", "for 32 device", "ulimit -l"]
                .iter()
                .for_each(|it| assert_has(text, it));
        }
        let need = message.split("at least ").nth(1).unwrap().split(' ').next().unwrap();
        let [owner, reader] = pair(|| limited(model(), need));
        owner.put(1, KIB, 1);
        reader.expect(&owner, 1, KIB, 1);
    }
}

#[test]
fn locked_memory_that_another_user_has_taken_fails_the_open() {
    // The limits run out at each of the second transport's registrations in turn.
    for kib in (0..6).map(|step| (200 + step) << 10) {
        limited(reading(), &kib.to_string()).start().run(|rank| {
            rank.open(EFA, Bootstrap::manual(0)).unwrap();
            let error = rank.open(EFA, Bootstrap::manual(1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert_has(error.message(), "ulimit -l");
        });
    }
}

#[test]
fn the_polling_thread_runs_near_its_devices_unless_a_setting_places_it() {
    let survey = batch_transport::survey(&Config::default());
    assert_eq!(survey.devices.iter().filter(|it| it.is_used).count(), DEVICES as usize);
    for node in [0, 1] {
        let device = survey.devices.iter().find(|it| it.numa_node == Some(node as u32)).unwrap();
        assert_eq!(device.pci_path.split('/').count(), 5);
        for (setting, expected) in [("auto".into(), node), (cpus_of_node(1 - node), 1 - node)] {
            let settings = format!("{EFA} interface={} cpus={setting}", device.name);
            let rank = Launch::new().start().opened(0, None, &settings);
            assert!(eventually(
                || os::cpus_of(rank.id(), "bt-poll") == Some(cpus_of_node(expected))
            ));
        }
    }
}

#[test]
fn a_forked_child_is_refused_efa_with_the_reason() {
    for library in [std::env::var("BATCH_TRANSPORT_LIBFABRIC").unwrap(), "libfabric.so.1".into()] {
        let launch = Launch::new().env("BATCH_TRANSPORT_LIBFABRIC", library);
        launch.env("BT_TEST_EFA_DEVICES", "1").start().opened(0, None, EFA).run(|parent| {
            parent.close();
            #[allow(unsafe_code)]
            // SAFETY: no other thread holds a lock, and the child only opens and exits.
            unsafe {
                let (child, mut status) = (libc::fork(), 0);
                if child == 0 {
                    let error = parent.open(EFA, Bootstrap::manual(1)).err();
                    libc::_exit(i32::from(
                        !error.is_some_and(|it| it.message().contains("forked")),
                    ));
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
        });
    }
}

#[test]
fn a_rank_that_alone_falls_back_to_tcp_says_why_its_job_fails() {
    let folder = tempfile::tempdir().unwrap();
    let ranks = [Launch::new().start(), limited(Launch::new(), "1024").start()];
    let opening = [0, 1].map(|rank: u32| {
        ranks[rank as usize].spawn(
            (folder.path().display().to_string(), rank),
            |it, (path, rank)| {
                it.open("backend=fabric", Bootstrap::directory(path, rank, 2))
                    .unwrap_err()
                    .to_string()
            },
        )
    });
    assert_has(&opening.map(Running::finish)[1], "ulimit -l");

    let open = |rank: &mut Local| {
        rank.open("provider=efa-direct", Bootstrap::manual(0)).unwrap_err().to_string()
    };
    assert_has(&reading().start().run(open), "RDMA read and write");
}
