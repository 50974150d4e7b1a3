//! Processes on one host share pages, through the `host` and `auto` backends.

mod puppet;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use puppet::{Puppet, assert_has, command, enter, eventually};
use rustix::fs::FallocateFlags;

const MIB: usize = 1 << 20;
const BACKENDS: [&str; 2] = ["host", "auto"];
const MEMFD: &str = "/memfd:batch-transport";

fn open(backend: &str, rank: u32) -> Puppet {
    let puppet = Puppet::new();
    puppet.run(&format!("manual {rank}; open {backend}"));
    puppet
}

fn reader_of(owner: &Puppet, backend: &str, rank: u32) -> Puppet {
    let reader = open(backend, rank);
    assert_eq!(reader.connect(owner), "ok");
    reader
}

fn pair(backend: &str) -> (Puppet, Puppet) {
    let owner = open(backend, 0);
    let reader = reader_of(&owner, backend, 1);
    (owner, reader)
}

/// The process's descriptors of shared batches.
fn memfds(puppet: &Puppet) -> Vec<PathBuf> {
    let is_memfd = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with(MEMFD))
    };
    let descriptors = fs::read_dir(format!("/proc/{}/fd", puppet.id())).unwrap();
    descriptors.map(|entry| entry.unwrap().path()).filter(is_memfd).collect()
}

fn keeps_shared_pages(puppet: &Puppet) -> bool {
    puppet.proc("maps").contains(MEMFD) || !memfds(puppet).is_empty()
}

/// The process's part of the host's memory, page tables included.
fn memory(puppet: &Puppet) -> usize {
    let kib = |file, field| {
        let text = puppet.proc(file);
        let value = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    (kib("smaps_rollup", "Pss:") + kib("status", "VmPTE:")) << 10
}

fn processor_time(puppet: &Puppet) -> Duration {
    let stat = puppet.proc("stat");
    let ticks = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    let ticks: u32 = ticks.map(|ticks| ticks.parse::<u32>().unwrap()).sum();
    Duration::from_secs(1) * ticks / rustix::param::clock_ticks_per_second() as u32
}

#[test]
fn allocated_batches_from_one_mebibyte_are_shared_and_the_rest_are_copied() {
    enter();
    let cases = [
        ("publish", 64, false),
        ("publish", (64 << 10) + 1, false),
        ("publish", MIB - 1, false),
        ("publish", MIB, true),
        ("publish", 5 * MIB + 3, true),
        ("publish-written", 7 * MIB + 1, true),
        ("publish-vec", 9 * MIB + 1, false),
    ];
    for backend in BACKENDS {
        let owner = open(backend, 0);
        for ((publish, len, shared), seed) in cases.into_iter().zip(1..) {
            owner.run(&format!("{publish} k {len} {seed}"));
            let reader = reader_of(&owner, backend, seed);
            let path = if shared { "shared" } else { "copied" };
            assert_eq!(reader.run(&format!("fetch 0 k {seed}")), format!("{path} {len}"));
        }
    }
}

#[test]
fn a_fetch_into_the_callers_buffer_counts_as_copied() {
    enter();
    let (owner, reader) = pair("host");
    owner.run(&format!("publish k {MIB} 1"));
    assert_eq!(reader.run(&format!("fetch-into 0 k {MIB} 1")), format!("copied {MIB}"));
}

#[test]
fn four_readers_of_a_gibibyte_add_under_64_mebibytes() {
    enter();
    let owner = open("auto", 0);
    owner.run(&format!("publish k {} 1", 1 << 30));
    let readers = [1, 2, 3, 4].map(|rank| reader_of(&owner, "auto", rank));
    let total = || readers.iter().chain([&owner]).map(memory).sum::<usize>();
    let before = total();
    readers.iter().for_each(|reader| reader.tell("fetch 0 k 1"));
    readers.iter().for_each(|reader| assert_eq!(reader.answer(), format!("shared {}", 1 << 30)));
    let after = total();
    assert!(before > 1 << 30 && after < before + 64 * MIB, "from {before} to {after}");
}

#[test]
fn a_view_outlives_a_replace_a_remove_and_its_owner() {
    enter();
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        for seed in 1..=3 {
            owner.run(&format!("publish k {} {seed}", 4 * MIB));
            assert_eq!(
                reader.run(&format!("fetch 0 k {seed}")),
                format!("shared {}", seed * 4 * MIB)
            );
        }
        owner.run(&format!("remove k; publish other {} 9", 4 * MIB));
        assert_eq!(reader.run("verify"), "3");
        drop(owner);
        assert_has(&reader.ask("fetch 0 other 9"), "error key \"other\" of rank 0");
        assert_eq!(reader.run("verify"), "3");
    }
}

#[test]
fn pages_return_with_the_last_view() {
    enter();
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        owner.run(&format!("publish k {} 1", 4 * MIB));
        reader.run("fetch 0 k 1");
        assert!(keeps_shared_pages(&owner) && memfds(&reader).is_empty());
        owner.run("remove k");
        eventually("the owner lets go", || !keeps_shared_pages(&owner));
        assert!(keeps_shared_pages(&reader));
        reader.run("verify; forget");
        eventually("the reader lets go", || !keeps_shared_pages(&reader));
    }
}

#[test]
fn killed_ranks_leave_nothing_in_the_file_system() {
    enter();
    let directory = tempfile::tempdir().unwrap();
    let ranks = [0, 1].map(|rank| {
        let mut command = command("");
        command
            .current_dir(&directory)
            .env("TMPDIR", directory.path())
            .env("HOME", directory.path());
        let puppet = Puppet::spawn(&mut command);
        puppet.tell(&format!("directory . {rank} 2; open host; ring; report"));
        puppet
    });
    for rank in &ranks {
        assert_has(&rank.answer(), &format!("shared {MIB}"));
        let maps = rank.proc("maps");
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(shared.all(|line| line.contains(MEMFD)), "{maps}");
    }
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let mut ours = sockets.lines().filter(|line| line.contains("batch-transport.")).peekable();
    assert!(ours.peek().is_some() && ours.all(|line| line.contains(" @batch-transport.")));
    drop(ranks);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
#[allow(unsafe_code)]
fn seals_stop_every_way_of_changing_a_published_batch() {
    enter();
    let (owner, reader) = pair("host");
    owner.run(&format!("publish k {MIB} 1"));
    let mut file = File::options().read(true).write(true).open(&memfds(&owner)[0]).unwrap();
    assert!(file.write(b"x").is_err());
    assert!(file.set_len(1).is_err() && file.set_len(2 * MIB as u64).is_err());
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert!(rustix::fs::fallocate(&file, punch, 0, 4096).is_err());
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let mapping = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            MIB,
            libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    };
    assert_eq!(mapping, libc::MAP_FAILED);
    assert_eq!(reader.run("fetch 0 k 1"), format!("shared {MIB}"));
}

#[test]
fn ranks_with_no_descriptors_left_connect_and_copy() {
    enter();
    for backend in BACKENDS {
        let (owner, reader) = pair(backend);
        owner
            .run(&format!("publish before {MIB} 1; limit files 256; hoard; publish after {MIB} 2"));
        assert_eq!(reader.run("limit files 256; hoard; fetch 0 before 1"), format!("copied {MIB}"));
        assert_eq!(reader.run("unhoard; fetch 0 after 2"), format!("copied {}", 2 * MIB));
        assert_eq!(reader.run("fetch 0 before 1"), format!("shared {MIB}, copied {}", 2 * MIB));
    }
}

#[test]
fn an_owner_that_cannot_accept_sleeps_until_it_can() {
    enter();
    let owner = open("host", 0);
    owner.run("publish k 8 1; limit files 256; hoard");
    // Eight readers use up the reserve.
    let readers: Vec<_> = (1..=9).map(|rank| reader_of(&owner, "host", rank)).collect();
    readers[..8].iter().for_each(|reader| _ = reader.run("fetch 0 k 1"));
    readers[8].tell("fetch 0 k 1");
    let before = processor_time(&owner);
    std::thread::sleep(Duration::from_secs(1));
    assert!(processor_time(&owner) - before < Duration::from_millis(100));
    owner.run("unhoard");
    assert_eq!(readers[8].answer(), "copied 8");
}

#[test]
fn many_batches_leave_the_program_half_of_its_descriptors() {
    enter();
    let (owner, reader) = pair("host");
    owner.run("limit files 64");
    (0..64).for_each(|key| _ = owner.run(&format!("publish k{key} {MIB} {key}")));
    assert_eq!(reader.run("fetch 0 k0 0; fetch 0 k63 63"), format!("shared {MIB}, copied {MIB}"));
    assert!(owner.run("hoard").parse::<u32>().unwrap() >= 30);
}

#[test]
fn a_batch_past_the_file_size_limit_is_copied() {
    enter();
    let (owner, reader) = pair("host");
    owner.run(&format!("limit size {MIB}; publish k {} 1", 2 * MIB));
    assert_eq!(reader.run("fetch 0 k 1"), format!("copied {}", 2 * MIB));
}

#[test]
fn one_host_needs_no_libfabric() {
    enter();
    let directory = tempfile::tempdir().unwrap();
    for backend in BACKENDS {
        let ranks = [0, 1].map(|rank| {
            let puppet = Puppet::spawn(
                command("").env("BATCH_TRANSPORT_LIBFABRIC", "/nowhere/libfabric.so"),
            );
            let path = directory.path().display();
            puppet.tell(&format!(
                "directory {path} {rank} 2; open {backend}; ring; shutdown; report"
            ));
            puppet
        });
        for (puppet, rank) in ranks.iter().zip(0..) {
            assert_eq!(puppet.answer(), format!("{rank} of 2: shared {MIB}"));
            assert!(!puppet.proc("maps").contains("libfabric"));
        }
    }
}
