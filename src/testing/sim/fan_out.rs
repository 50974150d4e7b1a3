//! Set stories of many readers, on links that carry one part a millisecond.
//!
//! Times are simulated, and in units of what one reader takes alone. `BT_TEST_READERS` sets the
//! size of the largest crowd.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::faults::{self, Fault, Kind};
use super::process::Process;
use super::setup::Setup;
use super::workload;
use super::world::{World, sleep, world};
use crate::config::Config;
use crate::error::ErrorKind;
use crate::key::{Key, Rank};
use crate::protocol::wire::{PartName, Token};
use crate::request::Request;

const KEY: Key = Key::Int(0);
const PART: usize = 128;
const PARTS: usize = 1024;
const PART_TIME: Duration = Duration::from_millis(1);

fn setup(alias: &str, readers: u32) -> Setup {
    let mut setup = Setup { ranks: readers + 1, ..Setup::plain(alias) };
    (setup.provider.chunk, setup.byte_time) = (8 * PART as u64, PART_TIME / PART as u32);
    (setup.config.lease, setup.config.timeout) =
        (Config::default().lease, Config::default().timeout);
    setup
}

struct Crowd {
    owner: Rc<Process>,
    readers: Vec<Rc<Process>>,
    len: usize,
    unit: Duration,
}

fn run<F: Future<Output = ()>>(
    setup: Setup,
    parts: usize,
    story: impl FnOnce(Crowd) -> F + 'static,
) {
    fastrand::seed(1);
    let story = async move {
        let mut all = (0..world().setup.ranks).map(|rank| Process::start(rank, None));
        let (owner, readers) = (all.next().unwrap(), Vec::from_iter(all));
        readers.iter().for_each(|reader| reader.connect(&owner));
        workload::publish(&owner, KEY, parts * PART);
        story(Crowd { owner, readers, len: parts * PART, unit: PART_TIME * parts as u32 }).await;
    };
    World::run(setup, story).unwrap();
}

impl Crowd {
    /// Starts a fetch, whose bytes the oracle checks. Every other reader brings its own buffer.
    /// The future gives the units that it took.
    fn start(&self, reader: usize, request: Request) -> impl Future<Output = f64> + use<> {
        let (process, len, unit) = (self.readers[reader].clone(), self.len, self.unit);
        let (began, ended) = (world().now(), Rc::new(Cell::new(Duration::ZERO)));
        let (id, end) = (process.id, ended.clone());
        let task = world().spawn(Some(id), async move {
            let watch = super::oracle::Watch::new(&process, &request);
            if reader % 2 == 1 && !world().setup.shares {
                let fetched = process.transport.fetch_into(request, vec![0; len]).await;
                fetched.iter().for_each(|it| watch.check(Ok((it.meta, &it.buffer[..it.len]))));
            } else {
                let fetched = process.transport.fetch(request).await;
                fetched.iter().for_each(|it| watch.check(Ok((it.meta(), it))));
                // Neighbours may come for it later.
                world().spawn(None, async move { (sleep(unit * 4).await, drop(fetched)).0 });
            }
            end.set(world().now());
            let errors = process.transport.stats().total.errors;
            world()
                .require(errors == 0 || !process.is_open(), || format!("reader {reader} failed"));
        });
        async move {
            task.await;
            (ended.get() - began).div_duration_f64(unit)
        }
    }

    /// Starts the readers in order, and gives the units of the slowest but for the first `skipped`.
    async fn race(&self, skipped: usize, request: &Request, meanwhile: impl Future) -> f64 {
        let mut fetches = Vec::new();
        for reader in 0..self.readers.len() {
            fetches.push(self.start(reader, request.clone()));
            sleep(if reader == 0 { PART_TIME } else { Duration::from_micros(20) }).await;
        }
        meanwhile.await;
        let mut slowest = 0.0;
        for fetch in fetches.into_iter().skip(skipped) {
            slowest = fetch.await.max(slowest);
        }
        slowest
    }

    fn copies_sent(&self) -> f64 {
        world().network.borrow().ports[0].sent as f64 / self.len as f64
    }
}

fn whole() -> Request {
    Request::new(0, KEY)
}

#[track_caller]
fn assert_under(figure: f64, bound: f64) {
    println!("{figure:.3}, under {bound}");
    assert!(figure < bound, "{figure} is not under {bound}");
}

#[test]
fn a_large_crowd_takes_under_twice_the_time_of_one_reader() {
    let readers = std::env::var("BT_TEST_READERS").map_or(100, |it| it.parse().unwrap());
    // As for 512 MiB and a thousand readers on sockets, where a part is 256 KiB.
    run(setup("tcp", readers), readers as usize * 2048 / 1000, |crowd| async move {
        assert_under(crowd.race(0, &whole(), async {}).await, 2.0);
        assert_under(crowd.copies_sent(), 1.25);
    });
}

#[test]
fn eight_readers_take_the_time_of_one_on_every_provider() {
    for alias in ["tcp", "tcp;ofi_rxm", "verbs", "efa", "efa-direct", "cxi"] {
        run(setup(alias, 8), PARTS, |crowd| async move {
            assert_under(crowd.race(0, &whole().checksum(), async {}).await, 1.25);
            assert_under(crowd.copies_sent(), 1.1);
        });
    }
}

#[test]
fn equal_selections_are_relayed_and_others_are_not() {
    let halves = |first: u64, second: u64| {
        let (quarter, len) = ((PARTS * PART / 4) as u64, (PARTS * PART) as u64);
        whole().ranges([0..8, first..first + quarter, second..second + quarter, len - 8..len])
    };
    run(setup("tcp", 4), PARTS, move |crowd| async move {
        // All four have the same extent and length.
        let requests = [(9, 70_000), (70_000, 9), (9, 70_000), (70_000, 9)];
        let start = |(reader, (first, second))| crowd.start(reader, halves(first, second));
        for fetch in Vec::from_iter(requests.into_iter().enumerate().map(start)) {
            fetch.await;
        }
        assert_under(crowd.copies_sent(), 1.15);
    });
}

#[test]
fn readers_that_come_at_any_time_do_not_queue() {
    run(setup("tcp", 12), PARTS, |crowd| async move {
        let mut fetches = Vec::new();
        for (reader, gap) in [10, 45, 80, 25, 105, 60, 5, 0, 90, 3, 30, 0].into_iter().enumerate() {
            fetches.push(crowd.start(reader, whole()));
            sleep(crowd.unit * gap / 100).await;
        }
        for fetch in fetches {
            assert_under(fetch.await, 1.2);
        }
    });
}

#[test]
fn a_reader_that_crashes_pauses_or_is_slow_costs_the_others_little() {
    for (alias, victim) in [("tcp", 0), ("tcp", 3), ("efa", 0), ("verbs", 3)] {
        for fault in ["crash", "pause", "slow", "slow later"] {
            run(setup(alias, 8), PARTS, move |crowd| async move {
                let process = crowd.readers[victim].clone();
                let slow = || world().network.borrow_mut().ports[victim + 1].slowness = 10;
                let strike = async {
                    sleep(if fault == "slow" { Duration::ZERO } else { crowd.unit / 2 }).await;
                    match fault {
                        "crash" => process.crash(),
                        "pause" => {
                            let time = crowd.unit * 2;
                            world().spawn(None, async move { process.pause(time).await });
                        }
                        _ => slow(),
                    }
                };
                println!("{alias}, reader {victim}, {fault}");
                assert_under(crowd.race(victim + 1, &whole(), strike).await, 1.7);
            });
        }
    }
}

/// Stops a reader for far longer than the story, or ends it.
fn strike(process: &Rc<Process>, is_crash: bool) {
    let process = process.clone();
    match is_crash {
        true => process.crash(),
        false => {
            _ = world().spawn(None, async move { process.pause(Duration::from_secs(20)).await })
        }
    }
}

#[test]
fn a_relay_that_stops_or_dies_just_after_finishing_is_soon_left() {
    for (alias, is_crash) in [("tcp", false), ("verbs", true), ("efa", true)] {
        run(
            Setup { dies_silently: alias == "efa", ..setup(alias, 3) },
            PARTS,
            move |crowd| async move {
                let first = crowd.start(0, whole());
                sleep(crowd.unit / 4).await;
                let others = [1, 2].map(|reader| crowd.start(reader, whole()));
                first.await;
                sleep(PART_TIME * 3).await;
                strike(&crowd.readers[0], is_crash);
                for fetch in others {
                    assert_under(fetch.await, 2.0);
                }
            },
        );
    }
}

#[test]
fn a_slow_first_reader_is_found_even_if_the_second_is_slow_too_or_dies_on_trial() {
    for crashes_at in [None, Some(110), Some(150), Some(190), Some(210)] {
        run(setup("tcp", 8), PARTS, move |crowd| async move {
            let slow = if crashes_at.is_some() { 1..2 } else { 1..3 };
            world().network.borrow_mut().ports[slow].iter_mut().for_each(|it| it.slowness = 10);
            let meanwhile = async {
                if let Some(time) = crashes_at {
                    sleep(Duration::from_millis(time)).await;
                    strike(&crowd.readers[1], true);
                }
            };
            assert_under(crowd.race(2, &whole(), meanwhile).await, 2.5);
        });
    }
}

#[test]
fn a_stopped_guest_does_not_keep_its_relays_result() {
    run(Setup { shares: true, hosts: 2, ..setup("tcp", 3) }, PARTS, |crowd| async move {
        let first = crowd.readers[0].transport.fetch(whole());
        sleep(PART_TIME).await;
        let neighbour = crowd.readers[2].transport.fetch(whole());
        sleep(crowd.unit / 2).await;
        let _remote = crowd.readers[1].transport.fetch(whole());
        let first = first.await.unwrap();
        drop(neighbour.await.unwrap());
        sleep(PART_TIME * 100).await;
        strike(&crowd.readers[1], false);
        let relay = &crowd.readers[0];
        drop(first);
        sleep(crowd.unit).await;
        assert!(relay.transport.stats().total.pins > 0, "the guest has no part");
        // What it knows of its pages goes with them. It has had no relay of its own.
        assert!(relay.command(|engine| engine.census()).unwrap().contains(&("relays", 0)));
    });
}

#[test]
fn a_result_that_its_caller_has_changed_is_still_shared_as_it_was() {
    run(Setup { shares: true, hosts: 1, ..setup("tcp", 3) }, PARTS, |crowd| async move {
        let first = crowd.readers[0].transport.fetch(whole());
        sleep(PART_TIME).await;
        crowd.start(1, whole()).await;
        let mut changed = first.await.unwrap().into_mut().unwrap();
        changed.fill(0);
        assert_under(crowd.start(2, whole()).await, 0.1);
    });
}

#[test]
fn a_first_reader_is_not_set_aside_for_a_stall_as_its_first_guest_comes() {
    run(setup("tcp", 2), 2 * PARTS, |crowd| async move {
        let first = crowd.start(0, whole());
        sleep(crowd.unit / 2).await;
        let second = crowd.start(1, whole());
        sleep(PART_TIME * 120).await;
        let stall = Fault { peer: Some(0), ..Fault::new(Kind::Cut, 1, PART_TIME * 280) };
        faults::disturb(stall).await;
        first.await;
        assert_under(second.await, 1.3);
        assert_under(crowd.copies_sent(), 1.6);
    });
}

#[test]
fn a_relay_whose_reads_all_fail_is_left_at_once() {
    run(setup("tcp", 2), PARTS, |crowd| async move {
        let bad = Fault { peer: Some(1), ..Fault::new(Kind::BadReads, 2, crowd.unit * 60) };
        world().spawn(None, faults::disturb(bad));
        assert_under(crowd.race(0, &whole(), async {}).await, 2.2);
    });
}

#[test]
fn readers_that_cannot_reach_each_other_lose_only_a_moment() {
    run(setup("tcp", 4), PARTS, |crowd| async move {
        for (rank, peer) in (1..5).flat_map(|rank| (1..rank).map(move |peer| (rank, peer))) {
            let cut = Fault { peer: Some(peer), ..Fault::new(Kind::Cut, rank, crowd.unit * 9) };
            world().spawn(None, faults::disturb(cut));
        }
        assert_under(crowd.race(0, &whole(), async {}).await, 4.1);
    });
}

#[test]
fn reports_that_fill_a_cut_rail_do_not_keep_a_fetch_from_the_other() {
    let mut setup = Setup { rails: 2, ..setup("verbs", 1) };
    (setup.attributes.tx_size, setup.attributes.inject_size) = (64, 0);
    run(setup, PARTS, |crowd| async move {
        let fetch = crowd.start(0, whole());
        sleep(PART_TIME * 10).await;
        let cut = Fault { rail: Some(0), ..Fault::new(Kind::Cut, 1, crowd.unit * 60) };
        world().spawn(None, faults::disturb(cut));
        assert_under(fetch.await, 15.0);
    });
}

#[test]
fn neighbours_map_the_pages_of_the_one_that_crossed_the_network() {
    run(Setup { shares: true, hosts: 1, ..setup("tcp", 4) }, PARTS, |mut crowd| async move {
        let late = crowd.readers.pop().unwrap();
        assert_under(crowd.race(0, &whole(), async {}).await, 1.1);
        crowd.readers.push(late);
        assert_under(crowd.start(3, whole()).await, 0.1);
        assert_under(crowd.copies_sent(), 1.01);
        let shared = |it: &Rc<Process>| it.transport.stats().total.shared_bytes as usize;
        assert_eq!(
            Vec::from_iter(crowd.readers.iter().map(shared)),
            [0, crowd.len, crowd.len, crowd.len]
        );
    });
}

#[test]
fn ranks_that_come_to_fetch_from_many_owners_stop_relaying() {
    run(setup("tcp", 3), PARTS, |crowd| async move {
        let all = Vec::from_iter(crowd.readers.iter().chain([&crowd.owner]));
        crowd.readers.iter().for_each(|it| workload::publish(it, KEY, crowd.len));
        let mut fetches = Vec::new();
        for owner in &all {
            for reader in all.iter().filter(|it| it.id != owner.id) {
                reader.connect(owner);
                fetches.push(reader.transport.request(owner.rank, KEY));
            }
            sleep(PART_TIME).await;
        }
        for fetch in fetches {
            fetch.await.unwrap();
        }
        let relayed: u64 = all.iter().map(|it| it.transport.stats().total.relayed_bytes).sum();
        assert_under(relayed as f64 / crowd.len as f64, 0.5);
    });
}

#[test]
fn the_first_reader_of_every_host_shares_its_pages() {
    run(Setup { shares: true, hosts: 3, ..setup("tcp", 9) }, PARTS, |crowd| async move {
        assert_under(crowd.race(0, &whole(), async {}).await, 1.25);
        let shared = crowd.readers.iter().map(|it| it.transport.stats().total.shared_bytes);
        assert_eq!(shared.sum::<u64>() as usize, 6 * crowd.len);
    });
}

#[test]
fn bytes_that_a_relay_has_damaged_are_fetched_again_from_the_owner() {
    run(Setup { corrupts: true, ..setup("tcp", 3) }, PARTS, |crowd| async move {
        world().network.borrow_mut().ports[1].damages = true;
        let remove = async {
            sleep(crowd.unit / 2).await;
            crowd.owner.transport.remove(KEY);
        };
        crowd.race(0, &whole().checksum(), remove).await;
        for reader in &crowd.readers[1..] {
            let total = reader.transport.stats().total;
            assert!(
                total.relayed_bytes == 0 && total.retries > 0 && total.fetches == 1,
                "{total:?}"
            );
        }
    });
}

#[test]
fn a_guest_gets_nothing_that_it_was_not_granted() {
    run(setup("tcp", 2), PARTS, |crowd| async move {
        let [relay, guest] = &crowd.readers[..] else { unreachable!() };
        let guessed = PartName { grant: 0, range: Some(0..PART) }.to_key();
        [KEY, guessed.clone()].into_iter().for_each(|key| workload::publish(relay, key, 10));
        let fetch = crowd.start(0, whole());
        sleep(crowd.unit / 2).await;
        let route = relay.route(relay.relayer().pass);
        guest.command(|engine| engine.connect(Rank(1), route, Token(7)).unwrap());
        let status = Request::new(1, crate::status::KEY).generation(0);
        for request in [Request::new(1, KEY), Request::new(1, guessed), status] {
            assert_eq!(
                guest.transport.fetch(request).await.unwrap_err().kind(),
                ErrorKind::NotFound
            );
        }
        fetch.await;
        assert_eq!(relay.transport.stats().total.served_bytes, 0);
    });
}
