//! Faults that only TCP connections have.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{Bootstrap, ErrorKind, Request};
use rustix::net::{Shutdown, getpeername, shutdown};

use crate::on_paths;
use crate::support::*;

on_paths!(
    [fabric Fabric, socket Socket]
    a_connection_broken_mid_read_is_made_again_and_the_fetch_goes_on,
    many_owners_stopped_in_the_middle_of_a_packet_cost_a_healthy_one_nothing,
    a_connection_broken_while_idle_is_made_again,
    ranks_take_the_free_ports_of_a_range,
);
on_paths!(
    [fabric Fabric]
    a_callers_buffer_is_withheld_after_a_deadline_until_its_read_ends,
    work_for_a_peer_is_refused_while_too_much_is_held_for_it,
);
on_paths!(
    [socket Socket]
    an_owner_is_reached_through_a_proxy_that_never_sees_the_secret,
    an_owner_out_of_descriptors_sleeps_and_serves_once_it_has_some,
    a_reader_that_goes_mid_read_raises_no_signal_in_a_waiting_owner,
);

/// Shuts down this process's own TCP connections, and counts them.
fn break_connections(_: &mut Local) -> u64 {
    let broken = os::descriptors(std::process::id()).into_iter().filter(|&number| {
        // SAFETY: a descriptor that has closed meanwhile only makes the calls fail.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = getpeername(socket).ok().flatten();
        number > 2
            && peer.is_some_and(|peer| SocketAddrV4::try_from(peer).is_ok())
            && shutdown(socket, Shutdown::Both).is_ok()
    });
    broken.count() as u64
}

fn a_connection_broken_mid_read_is_made_again_and_the_fetch_goes_on(path: Path) {
    let [owner, reader] = path.job("chunk=8MiB");
    owner.put(1, BIG, 10);
    for breaker in [&reader, &owner] {
        let retries = reader.stats(|stats| stats.total.retries);
        path.pause_mid_read(&owner, &reader, 1);
        if breaker.rank == reader.rank {
            owner.stop();
            reader.resume();
        }
        assert!(breaker.run(break_connections) > 0);
        owner.resume();
        reader.resume();
        reader.finish_fetch(BIG, 10);
        assert!(reader.stats(|stats| stats.total.retries) > retries);
        owner.until_clean();
    }
}

fn many_owners_stopped_in_the_middle_of_a_packet_cost_a_healthy_one_nothing(path: Path) {
    let [reader, healthy, stuck @ ..] = path.job::<14>("");
    for owner in &stuck {
        owner.put(1, 64 * KIB, 10);
        reader.meet(owner);
        owner.stop();
        // More replies than the sockets hold, so the last to fit is cut short.
        reader.run_with(owner.rank, |reader, owner| {
            let fetches = reader.request_many(owner, [1; 256]);
            reader.fetches.extend(fetches);
        });
    }
    reader.stop();
    for owner in &stuck {
        owner.resume();
        owner.until(0, |stats, _| stats.total.served_bytes > 0);
        owner.until_asleep();
        owner.stop();
    }
    reader.resume();
    reader.until_asleep();
    healthy.put(1, MIB, 11);
    for _ in 0..100 {
        reader.expect(&healthy, 1, MIB, 11);
    }
}

fn a_connection_broken_while_idle_is_made_again(path: Path) {
    let [owner, reader] = path.job("");
    owner.put(1, MIB, 10);
    for breaker in [&reader, &owner] {
        reader.expect(&owner, 1, MIB, 10);
        assert!(breaker.run(break_connections) > 0);
    }
    reader.expect(&owner, 1, MIB, 10);
}

fn a_callers_buffer_is_withheld_after_a_deadline_until_its_read_ends(path: Path) {
    let [owner, reader] = path.job("chunk=1GiB");
    owner.put(1, BIG, 10);
    reader.meet(&owner);
    owner.stop();
    reader.run(|reader| {
        let request = Request::new(0, 1).deadline(Duration::from_secs(3));
        reader.keep(reader.fetch_into(request, vec![0; BIG as usize]));
    });
    reader.stop();
    owner.resume();
    owner.until(0, |stats, _| stats.total.pins == 1);
    owner.stop();
    reader.resume();
    reader.run(|reader| {
        let unfilled = reader.take::<batch_transport::FetchInto<Vec<u8>>>().wait().err().unwrap();
        assert_error(&unfilled.error, &[ErrorKind::Timeout], 0, 1);
        assert!(unfilled.buffer.is_none());
        assert_eq!(reader.stats().total.held_bytes, BIG);
    });
    owner.resume();
    reader.until_clean();
    reader.expect(&owner, 1, BIG, 10);
}

fn work_for_a_peer_is_refused_while_too_much_is_held_for_it(path: Path) {
    let [owner, reader] = path.job("timeout=2 max_held=1MiB");
    owner.put(1, BIG, 10);
    path.stall_mid_read(&owner, &reader, 1);
    reader.run(|reader| {
        assert_error(&reader.finish().unwrap_err(), &[ErrorKind::Timeout], 0, 1);
        assert_error(&reader.request(0, 1).wait().unwrap_err(), &[ErrorKind::Limit], 0, 1);
    });
    owner.resume();
    reader.until_clean();
    reader.expect(&owner, 1, BIG, 10);
}

fn ranks_take_the_free_ports_of_a_range(path: Path) {
    let first = path.rank(0, "");
    let taken = first.port().unwrap();
    let second = path.rank(1, &format!("port={taken}-{}", taken.saturating_add(200)));
    assert!((1..=200).contains(&(second.port().unwrap() - taken)));
    second.put(1, MIB, 10);
    first.connect(&second);
    first.expect(&second, 1, MIB, 10);
    let error = Launch::new()
        .start()
        .run_with(path.settings(&format!("port={taken}-{taken}")), |it, settings| {
            it.open(&settings, Bootstrap::manual(2)).unwrap_err().to_string()
        });
    assert_has(&error, "in use");
}

fn an_owner_is_reached_through_a_proxy_that_never_sees_the_secret(path: Path) {
    static SEEN: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    fn pass_on(mut from: TcpStream, mut to: TcpStream) {
        let (mut room, at) =
            ([0; 4096], SEEN.lock().map(|mut all| (all.len(), all.push(Vec::new()))).unwrap().0);
        while let Ok(len @ 1..) = from.read(&mut room) {
            SEEN.lock().unwrap()[at].extend(&room[..len]);
            let _ = to.write_all(&room[..len]);
        }
    }
    let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let owner =
        path.rank(0, &format!("interface=127.0.0.1 advertise={}", proxy.local_addr().unwrap()));
    let (reader, port) = (path.rank(1, "timeout=600"), owner.port().unwrap());
    std::thread::spawn(move || {
        for near in proxy.incoming().flatten() {
            let Ok(far) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(|| pass_on(from, to));
            }
        }
    });
    owner.put(1, MIB, 10);
    reader.connect(&owner);
    // If the proxy is slow to answer, the owner's own address is tried too.
    let is_used = eventually(|| {
        reader.run(|reader| reader.disconnect(0.into()));
        assert!(eventually(|| reader.run(|it| it.stats().peers.is_empty())));
        reader.connect(&owner);
        reader.expect(&owner, 1, MIB, 10);
        SEEN.lock().unwrap().iter().any(|bytes| bytes.len() > 64 << 10)
    });
    assert!(is_used);
    for secret in [&owner, &reader].map(|rank| &rank.address().as_bytes()[1..17]) {
        assert!(!SEEN.lock().unwrap().iter().any(|seen| seen.windows(16).any(|it| it == secret)));
    }
}

fn an_owner_out_of_descriptors_sleeps_and_serves_once_it_has_some(path: Path) {
    let mut ranks = [(); 11].map(|()| Launch::new().env("BT_TEST_LOG", "warn").start());
    Process::open_job(&mut ranks, &path.settings("timeout=600"));
    let [owner, readers @ ..] = ranks;
    owner.put(1, 100, 10);
    owner.run(|owner| {
        let limit = rustix::process::Rlimit { current: Some(256), maximum: Some(256) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        owner.keep(Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok())));
    });
    // The descriptors that it keeps in reserve serve the first few.
    readers[0].expect(&owner, 1, 100, 10);
    readers.iter().for_each(|reader| reader.start_fetch(&owner, 1));
    owner.until(900, |stats, bytes| stats.total.served_bytes >= bytes);
    (0..20).for_each(|_| owner.until_asleep());
    assert!(eventually(|| owner.run(|_| LOGGED.lock().unwrap().concat().contains("ulimit -n"))));
    owner.run(|owner| drop(owner.take::<Vec<std::fs::File>>()));
    readers.iter().for_each(|reader| reader.finish_fetch(100, 10));
}

/// A thread of the program's that waits may send pages, by a call that cannot be told not to raise
/// SIGPIPE.
fn a_reader_that_goes_mid_read_raises_no_signal_in_a_waiting_owner(path: Path) {
    let [owner, reader] = path.job("");
    owner.put_allocated(1, BIG, 10);
    let waiting = owner.spawn((), |owner, ()| {
        let end = owner.fetch(Request::new(1, "end").min_version(0));
        while !end.wait_timeout(Duration::from_micros(200)) {}
    });
    reader.run(|reader| {
        for round in 0..300 {
            let fetch = reader.request(0, 1);
            _ = fetch.wait_timeout(Duration::from_micros(round * 7));
        }
        reader.expect(0, 1, BIG, 10);
        reader.publish("end", vec![0]).unwrap();
    });
    waiting.finish();
}

mod footprint {
    use super::*;

    on_paths!([fabric Fabric, socket Socket] garbage_on_the_port_changes_nothing);

    fn garbage_on_the_port_changes_nothing(path: Path) {
        let [owner, reader] = path.job("lease=600");
        owner.put(1, BIG, 10);
        path.pause_mid_read(&owner, &reader, 1);
        let (memory, descriptors) = (owner.memory("VmRSS"), owner.descriptors());

        let noise = |seed: u64| pattern::bytes(1 + seed as usize * 37 % 5000, seed);
        let known = [b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0; 4096], vec![0xff; 4096], vec![]];
        for garbage in known.into_iter().chain((0..200).map(noise)) {
            let mut stream =
                TcpStream::connect((Ipv4Addr::LOCALHOST, owner.port().unwrap())).unwrap();
            // The owner may hang up first.
            let _ = stream.write_all(&garbage);
        }
        let is_level = eventually(|| owner.descriptors() <= descriptors);
        assert!(is_level, "{descriptors} descriptors became {}", owner.descriptors());
        assert!(owner.memory("VmRSS") < memory + 8 * MIB);
        assert_eq!(owner.stats(|stats| stats.total.pins), 1);
        reader.resume();
        reader.finish_fetch(BIG, 10);
    }
}
