//! Processes on one host share pages, through the `host` and `auto` backends.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{Batch, Bootstrap, ErrorKind, Request};
use rustix::fs::FallocateFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use support::*;

const BACKENDS: [&str; 2] = ["backend=host", "backend=auto"];
const HOST: &str = BACKENDS[0];
const MEMFD: &str = "/memfd:batch-transport";

fn open(backend: &str, rank: u32) -> Process {
    Launch::new().start().opened(rank, None, backend)
}

fn reader_of(owner: &Process, backend: &str, rank: u32) -> Process {
    let reader = open(backend, rank);
    reader.connect(owner);
    reader
}

fn pair(backend: &str) -> (Process, Process) {
    let owner = open(backend, 0);
    let reader = reader_of(&owner, backend, 1);
    (owner, reader)
}

/// Verifies the batch that was last fetched, and drops it.
fn verify_and_drop(reader: &mut Local, seed: u64) {
    pattern::verify(&reader.take::<Batch>(), seed, 0).unwrap();
}

/// Has two ranks meet in `directory` and fetch from each other.
fn ring(ranks: &[Process; 2], backend: &str, directory: &std::path::Path) {
    let join = |rank: &mut Local, (number, backend, directory): (u32, String, String)| {
        rank.open(&backend, Bootstrap::directory(directory, number, 2)).unwrap();
        rank.ring().unwrap();
        assert_eq!((rank.info().rank, rank.info().ranks), (number, Some(2)));
        assert_eq!(rank.paths(), format!("shared {LONG}"));
    };
    let place = |number| (number, backend.to_owned(), directory.display().to_string());
    let running = [ranks[0].spawn(place(0), join), ranks[1].spawn(place(1), join)];
    running.into_iter().for_each(Running::finish);
}

fn limit(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

/// Takes all the descriptors that are left of `most`, and says how many that is.
fn hoard(rank: &mut Local, most: u64) -> u64 {
    limit(Resource::Nofile, most);
    let files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let count = files.len() as u64;
    rank.keep(files);
    count
}

/// The process's descriptors of shared batches.
fn memfds(rank: &Process) -> Vec<PathBuf> {
    let is_memfd = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with(MEMFD))
    };
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.id())).unwrap();
    descriptors.map(|entry| entry.unwrap().path()).filter(is_memfd).collect()
}

fn keeps_shared_pages(rank: &Process) -> bool {
    rank.proc("maps").contains(MEMFD) || !memfds(rank).is_empty()
}

/// The process's part of the host's memory, page tables included.
fn memory(rank: &Process) -> u64 {
    os::figure(&rank.proc("smaps_rollup"), "Pss:") + rank.memory("VmPTE")
}

#[test]
fn allocated_batches_from_two_mebibytes_are_shared_and_the_rest_are_copied() {
    type Publish = fn(&mut Local, (u64, u64));
    let allocated: Publish = |owner, (len, seed)| owner.put_allocated(1, len, seed);
    let vector: Publish =
        |owner, (len, seed)| owner.publish(1, pattern::bytes(len as usize, seed)).unwrap();
    let written: Publish = |owner, (len, seed)| {
        let (mut writer, bytes) = (owner.writer().unwrap(), pattern::bytes(len as usize, seed));
        bytes.chunks(100_000).for_each(|piece| writer.write_all(piece).unwrap());
        owner.publish(1, writer.finish().unwrap()).unwrap();
    };
    let cases = [
        (allocated, 64, "copied"),
        (allocated, 64 * KIB + 1, "copied"),
        (allocated, LONG - 1, "copied"),
        (allocated, LONG, "shared"),
        (allocated, 5 * MIB + 3, "shared"),
        (written, 7 * MIB + 1, "shared"),
        (vector, 9 * MIB + 1, "copied"),
    ];
    for backend in BACKENDS {
        let owner = open(backend, 0);
        for ((publish, len, path), seed) in cases.into_iter().zip(1..) {
            owner.run_with((len, seed), publish);
            let reader = reader_of(&owner, backend, seed as u32);
            assert_eq!(reader.run_with((1, seed), Local::fetch_and_keep), format!("{path} {len}"));
        }
    }
}

#[test]
fn a_fetch_into_the_callers_buffer_counts_as_copied() {
    let (owner, reader) = pair(HOST);
    owner.put_allocated(1, MIB, 1);
    reader.run(|reader| {
        let filled = reader.fetch_into(Request::new(0, 1), vec![0; MIB as usize]).wait().unwrap();
        pattern::verify(&filled.buffer, 1, 0).unwrap();
    });
    assert_eq!(reader.paths(), format!("copied {MIB}"));
}

#[test]
fn four_readers_of_a_gibibyte_add_under_64_mebibytes() {
    let owner = open("backend=auto", 0);
    owner.put_allocated(1, GIB, 1);
    let readers = [1, 2, 3, 4].map(|rank| reader_of(&owner, "backend=auto", rank));
    let total = || readers.iter().chain([&owner]).map(memory).sum::<u64>();
    let before = total();
    for running in readers.each_ref().map(|reader| reader.spawn((1, 1), Local::fetch_and_keep)) {
        assert_eq!(running.finish(), format!("shared {GIB}"));
    }
    let after = total();
    assert!(before > GIB && after < before + 64 * MIB, "from {before} to {after}");
}

#[test]
fn a_view_outlives_a_replace_a_remove_and_its_owner() {
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        for seed in 1..=3 {
            owner.put_allocated(1, 4 * MIB, seed);
            assert_eq!(
                reader.run_with((1, seed), Local::fetch_and_keep),
                format!("shared {}", seed * 4 * MIB)
            );
        }
        assert!(owner.run(|owner| owner.remove(1)));
        owner.put_allocated(2, 4 * MIB, 9);
        owner.kill();
        reader.run(|reader| {
            assert_error(&reader.request(0, 2).wait().unwrap_err(), &[ErrorKind::PeerLost], 0, 2);
        });
        (1..=3).rev().for_each(|seed| reader.run_with(seed, verify_and_drop));
    }
}

#[test]
fn pages_return_with_the_last_view() {
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        owner.put_allocated(1, 4 * MIB, 1);
        reader.run_with((1, 1), Local::fetch_and_keep);
        assert!(keeps_shared_pages(&owner) && memfds(&reader).is_empty());
        assert!(owner.run(|owner| owner.remove(1)));
        assert!(eventually(|| !keeps_shared_pages(&owner)), "the owner keeps them");
        assert!(keeps_shared_pages(&reader));
        reader.run_with(1, verify_and_drop);
        assert!(eventually(|| !keeps_shared_pages(&reader)), "the reader keeps them");
    }
}

#[test]
fn killed_ranks_leave_nothing_in_the_file_system() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let start = |()| Launch::new().directory(path).env("TMPDIR", path).env("HOME", path).start();
    let ranks = [(); 2].map(start);
    ring(&ranks, HOST, ".".as_ref());
    for maps in ranks.iter().map(|rank| rank.proc("maps")) {
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(shared.all(|line| line.contains("/memfd:")), "{maps}");
    }
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let mut ours = sockets.lines().filter(|line| line.contains("batch-transport.")).peekable();
    assert!(ours.peek().is_some() && ours.all(|line| line.contains(" @batch-transport.")));
    drop(ranks);
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}

#[test]
#[allow(unsafe_code)]
fn seals_stop_every_way_of_changing_a_published_batch() {
    let (owner, reader) = pair(HOST);
    owner.put_allocated(1, LONG, 1);
    let mut file = File::options().read(true).write(true).open(&memfds(&owner)[0]).unwrap();
    assert!(file.write(b"x").is_err());
    assert!(file.set_len(1).is_err() && file.set_len(2 * LONG).is_err());
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert!(rustix::fs::fallocate(&file, punch, 0, 4096).is_err());
    let (anywhere, file) = (std::ptr::null_mut(), file.as_raw_fd());
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let mapping = unsafe { libc::mmap(anywhere, 1, libc::PROT_WRITE, libc::MAP_SHARED, file, 0) };
    assert_eq!(mapping, libc::MAP_FAILED);
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("shared {LONG}"));
}

#[test]
fn ranks_with_no_descriptors_left_connect_and_copy() {
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        owner.put_allocated(1, LONG, 1);
        // Until it has closed the connection of the reader's probe, that may yet free a descriptor.
        owner.until_asleep();
        owner.run_with(256, hoard);
        reader.run_with(256, hoard);
        owner.put_allocated(2, LONG, 2);
        assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("copied {LONG}"));
        reader.run(|reader| drop((reader.take::<Batch>(), reader.take::<Vec<File>>())));
        assert_eq!(reader.run_with((2, 2), Local::fetch_and_keep), format!("copied {}", 2 * LONG));
        assert_eq!(
            reader.run_with((1, 1), Local::fetch_and_keep),
            format!("shared {LONG}, copied {}", 2 * LONG)
        );
    }
}

#[test]
fn an_owner_that_cannot_accept_sleeps_until_it_can() {
    let owner = open(HOST, 0);
    owner.put_allocated(1, 8, 1);
    owner.run_with(256, hoard);
    // Eight readers use up the reserve.
    let readers: Vec<_> = (1..=9).map(|rank| reader_of(&owner, HOST, rank)).collect();
    readers[..8].iter().for_each(|reader| _ = reader.run_with((1, 1), Local::fetch_and_keep));
    let last = readers[8].spawn((1, 1), Local::fetch_and_keep);
    owner.run(|owner| {
        let before = os::cpu_time();
        std::thread::sleep(Duration::from_secs(1));
        assert!(os::cpu_time() - before < Duration::from_millis(100));
        drop(owner.take::<Vec<File>>());
    });
    assert_eq!(last.finish(), "copied 8");
}

#[test]
fn many_batches_leave_the_program_half_of_its_descriptors() {
    let (owner, reader) = pair(HOST);
    owner.run(|_| limit(Resource::Nofile, 64));
    (0..64).for_each(|key| owner.put_allocated(key, LONG, key));
    reader.run_with((0, 0), Local::fetch_and_keep);
    assert_eq!(
        reader.run_with((63, 63), Local::fetch_and_keep),
        format!("shared {LONG}, copied {LONG}")
    );
    assert!(owner.run_with(64, hoard) >= 30);
}

#[test]
fn a_batch_past_the_file_size_limit_is_copied() {
    let (owner, reader) = pair(HOST);
    owner.run(|_| limit(Resource::Fsize, LONG));
    owner.put_allocated(1, 2 * LONG, 1);
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("copied {}", 2 * LONG));
}

#[test]
fn a_writer_that_outgrows_the_file_size_limit_loses_nothing() {
    let (owner, reader) = pair(HOST);
    owner.run(|owner| {
        limit(Resource::Fsize, 3 * MIB);
        let (mut writer, bytes) = (owner.writer().unwrap(), pattern::bytes(9 << 20, 1));
        bytes.chunks(100_000).for_each(|piece| writer.write_all(piece).unwrap());
        owner.publish(1, writer.finish().unwrap()).unwrap();
    });
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("copied {}", 9 * MIB));
}

#[test]
fn one_host_needs_no_libfabric() {
    let directory = tempfile::tempdir().unwrap();
    for backend in BACKENDS {
        let start = |()| Launch::new().env("BATCH_TRANSPORT_LIBFABRIC", "/nowhere/lib.so").start();
        let ranks = [(); 2].map(start);
        ring(&ranks, backend, directory.path());
        shut_down(&ranks);
        assert!(ranks.iter().all(|rank| !rank.proc("maps").contains("libfabric")));
    }
}
