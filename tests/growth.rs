//! Ten times the outstanding work costs about ten times as much, its memory comes back, and running
//! out of memory or mappings is an error that leaves the program room.

mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use batch_transport::{Batch, ErrorKind, Fetch, Request};
use rustix::process::{Resource, Rlimit, setrlimit};
use support::*;

/// The tests take turns, so that they neither disturb each other's times nor add up their memory.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asserts that `work`, given a count, an owner and a reader, is far from quadratic in the count.
#[track_caller]
fn assert_linear(count: u64, settings: &str, work: fn(u64, &Process, &Process)) {
    let _turn = turn();
    let cost = |count| {
        let [owner, reader] = &Path::Fabric.job(settings);
        reader.meet(owner);
        let spent = || [owner, reader].map(|it| it.run(|_| os::cpu_time().as_micros() as u64));
        let before: u64 = spent().iter().sum();
        work(count, owner, reader);
        spent().iter().sum::<u64>() - before
    };
    let ratio = cost(10 * count) / cost(count);
    assert!(ratio < 35, "ten times the work took {ratio} times the processor time");
}

fn finish_all(reader: &mut Local) {
    std::mem::take(&mut reader.fetches).into_iter().for_each(|fetch| drop(fetch.wait().unwrap()));
}

#[test]
fn waits_for_many_versions_of_one_key() {
    assert_linear(2000, "", |count, owner, reader| {
        reader.run_with(count, |reader, count| {
            let requests = (1..=count).map(|version| Request::new(0, 1).min_version(version));
            reader.fetches = reader.fetch_many(requests.collect());
        });
        reader.meet(owner);
        owner.run_with(count, |owner, count| (1..=count).for_each(|it| owner.put(1, 8, it)));
        reader.run(finish_all);
    });
}

#[test]
fn holds_on_many_removed_generations() {
    assert_linear(5000, "", |count, owner, reader| {
        owner.run_with(count, |owner, count| (0..count).for_each(|key| owner.put(key, 8, 1)));
        reader.run_with(count, |reader, count| {
            let holds =
                reader.fetch_many((0..count).map(|it| Request::new(0, it).hold()).collect());
            reader.keep(Vec::from_iter(holds.into_iter().map(|hold| hold.wait().unwrap())));
        });
        owner.run(|owner| owner.clear());
        reader.run(|reader| {
            let holds: Vec<Batch> = reader.take();
            let held = |(hold, key): (&Batch, u64)| {
                Request::new(0, key).generation(hold.meta().generation)
            };
            reader.fetches = reader.fetch_many(holds.iter().zip(0..).map(held).collect());
            finish_all(reader);
        });
    });
}

#[test]
fn many_pins_that_lapse_and_are_released() {
    assert_linear(3000, "lease=1 timeout=600", |count, owner, reader| {
        reader.run_with(count, |reader, count| {
            let requests = (0..count).map(|_| Request::new(0, 1).min_version(1));
            reader.fetches = reader.fetch_many(requests.collect());
        });
        reader.meet(owner);
        reader.stop();
        owner.put(1, 65 * KIB, 1);
        owner.until(0, |stats, _| stats.total.pins == 0);
        reader.resume();
        reader.run(|reader| reader.fetches.clear());
        reader.meet(owner);
        owner.until_clean();
    });
}

#[test]
fn many_owners_that_are_lost_one_by_one() {
    assert_linear(500, "timeout=600", |count, owner, reader| {
        let address = owner.address().to_string();
        owner.stop();
        reader.run_with((count as u32, address), |reader, (count, address)| {
            let (ranks, address) = (10..10 + count, address.parse().unwrap());
            let start = |rank: u32| {
                reader.connect(rank.into(), &address).unwrap();
                reader.request_many(rank, 0..20)
            };
            let fetches: Vec<Fetch> = ranks.clone().flat_map(start).collect();
            ranks.for_each(|rank| reader.disconnect(rank.into()));
            assert!(fetches.iter().all(Fetch::is_ready));
        });
        owner.resume();
    });
}

#[test]
fn clear_returns_what_a_million_fetches_at_once_took() {
    let _turn = turn();
    let [owner, mut reader] = Path::Fabric.job("");
    reader.patience = 10 * HUNG;
    owner.put(0, 8, 1);
    reader.expect(&owner, 0, 8, 1);
    let before = [&owner, &reader].map(|rank| rank.memory("VmRSS"));
    reader.run(|reader| {
        let request = |number| match number % 4 {
            0 => Request::new(0, 1).min_version(1),
            _ => Request::new(0, 0),
        };
        reader.fetches = reader.fetch_many((0..1_000_000).map(request).collect());
    });
    reader.meet(&owner);
    owner.put(1, 8, 1);
    reader.run(finish_all);
    for (rank, before) in [&owner, &reader].into_iter().zip(before) {
        rank.until_clean();
        rank.run(|rank| rank.clear());
        let left = rank.memory("VmRSS").saturating_sub(before);
        assert!(left < 12 * MIB, "rank {} keeps {} MiB", rank.rank, left / MIB);
    }
}

#[test]
fn many_results_of_one_shared_batch_leave_the_program_mappings_and_addresses() {
    const LEN: u64 = 64 * MIB;
    let _turn = turn();
    let [owner, reader] = Path::Host.job("");
    owner.put_allocated(1, LEN, 1);
    reader.expect(&owner, 1, LEN, 1);
    let (addresses, memory) = (reader.memory("VmSize"), reader.memory("RssAnon"));
    reader.run(|reader| {
        let range = |number: u64| number % 999 * 64..number % 999 * 64 + 65_600;
        let fetch = |number| {
            let part = reader.fetch(Request::new(0, 1).range(range(number))).wait().unwrap();
            batch_transport::testing::pattern::verify(&part[..64], 1, range(number).start).unwrap();
            part
        };
        reader.keep(Vec::from_iter((0..70_000).map(fetch)));
        std::thread::spawn(|| ()).join().unwrap();
    });
    assert_eq!(reader.paths(), format!("shared {}", LEN + 70_000 * 65_600));
    assert!(reader.proc("maps").lines().count() < 33_000);
    assert!(reader.memory("VmSize") < addresses + 4 * GIB);
    assert!(reader.memory("RssAnon") < memory + 64 * MIB);
}

/// Lets the process have `more` bytes of addresses than it has.
fn limit_addresses(more: u64) {
    let most = Some(os::memory(std::process::id(), "VmSize") + more);
    setrlimit(Resource::As, Rlimit { current: most, maximum: None }).unwrap();
}

#[test]
fn results_of_any_size_that_use_up_the_memory_give_an_error_until_they_are_dropped() {
    let _turn = turn();
    for (path, len) in [(Path::Host, 1), (Path::Host, 60_000), (Path::Fabric, 1000)]
        .into_iter()
        .chain([(Path::Fabric, 60_000), (Path::Fabric, 100_000), (Path::Host, 200_000)])
    {
        let [owner, mut reader] = path.job("");
        // On a busy machine, each of the many fetches waits for a core.
        reader.patience = 10 * HUNG;
        owner.put(1, len, 1);
        reader.expect(&owner, 1, len, 1);
        reader.run(|reader| {
            let mut kept = Vec::with_capacity(1 << 21);
            limit_addresses(24 * MIB);
            let error = loop {
                match reader.request(0, 1).wait() {
                    Ok(batch) => kept.push(batch),
                    Err(error) => break error,
                }
            };
            assert_error(&error, &[ErrorKind::OutOfMemory], 0, 1);
            drop(kept);
            reader.clear();
        });
        reader.expect(&owner, 1, len, 1);
    }
}

#[test]
fn batches_and_requests_that_use_up_the_memory_give_an_error() {
    let _turn = turn();
    for len in [0_u64, 10, 60_000] {
        let [rank] = Path::Host.job("");
        rank.run_with(len, |rank, len| {
            let mut waits = Vec::with_capacity(1 << 20);
            limit_addresses(24 * MIB);
            let error = (0..).find_map(|key| match len {
                0 => {
                    let wait = rank.fetch(Request::new(0, key).min_version(1));
                    if wait.is_ready() {
                        return wait.wait().err();
                    }
                    waits.push(wait);
                    None
                }
                _ => rank.allocate(len as usize).and_then(|it| rank.publish(key, it)).err(),
            });
            assert_eq!(error.unwrap().kind(), ErrorKind::OutOfMemory);
        });
    }
}
