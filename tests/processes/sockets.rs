//! Faults that only a provider with TCP connections has.

#![allow(unsafe_code)]

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::fd::BorrowedFd;

use batch_transport::testing::pattern;
use batch_transport::{ErrorKind, Request};
use rustix::net::{Shutdown, getpeername, shutdown};

use crate::support::*;

const PATH: Path = Path::Fabric;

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

#[test]
fn a_connection_broken_mid_read_is_made_again_and_the_fetch_goes_on() {
    let [owner, reader] = PATH.job("");
    owner.put(1, BIG, 10);
    for breaker in [&reader, &owner] {
        let retries = reader.stats(|stats| stats.total.retries);
        PATH.pause_mid_read(&owner, &reader, 1);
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

#[test]
fn many_owners_stopped_in_the_middle_of_a_packet_cost_a_healthy_one_nothing() {
    let [reader, healthy, stuck @ ..] = PATH.job::<14>("");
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

#[test]
fn a_connection_broken_while_idle_is_made_again() {
    let [owner, reader] = PATH.job("");
    owner.put(1, MIB, 10);
    for breaker in [&reader, &owner] {
        reader.expect(&owner, 1, MIB, 10);
        assert!(breaker.run(break_connections) > 0);
    }
    reader.expect(&owner, 1, MIB, 10);
}

#[test]
fn a_callers_buffer_is_withheld_after_a_deadline_until_its_read_ends() {
    let [owner, reader] = PATH.job("chunk=1GiB");
    owner.put(1, BIG, 10);
    reader.meet(&owner);
    owner.stop();
    reader.run(|reader| {
        let request = Request::new(0, 1).deadline(std::time::Duration::from_secs(3));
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

#[test]
fn work_for_a_peer_is_refused_while_too_much_is_held_for_it() {
    let [owner, reader] = PATH.job("timeout=2 max_held=1MiB");
    owner.put(1, BIG, 10);
    PATH.stall_mid_read(&owner, &reader, 1);
    reader.run(|reader| {
        assert_error(&reader.finish().unwrap_err(), &[ErrorKind::Timeout], 0, 1);
        assert_error(&reader.request(0, 1).wait().unwrap_err(), &[ErrorKind::Limit], 0, 1);
    });
    owner.resume();
    reader.until_clean();
    reader.expect(&owner, 1, BIG, 10);
}

mod footprint {
    use super::*;

    #[test]
    fn garbage_on_the_port_changes_nothing() {
        let [owner, reader] = PATH.job("lease=600");
        owner.put(1, BIG, 10);
        PATH.pause_mid_read(&owner, &reader, 1);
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
