//! The library leaves the process as the program had it.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{OsString, c_int};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use batch_transport::{Bootstrap, ErrorKind, Request};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_fork_mid_fetch_leaves_the_parents_bytes_right,
    signal_handlers_and_the_environment_stay_as_they_were,
    ctrl_c_at_any_moment_of_open_is_the_programs,
    exiting_while_another_thread_opens_and_closes_is_clean,
);
on_paths!(
    [socket Socket, host Host]
    a_spawned_child_holds_none_of_our_descriptors,
    a_forked_worker_does_not_hide_its_parents_death,
);

fn a_fork_mid_fetch_leaves_the_parents_bytes_right(path: Path) {
    fn fork_and_drop_everything(rank: &mut Local) {
        // SAFETY: the child only uses the library, which must notice the fork, and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_refused = rank.size_of(0, 1).is_err_and(|e| e.kind() == ErrorKind::InvalidInput);
            let has_ended = rank.fetches.iter().all(|inherited| inherited.is_ready());
            drop(std::mem::take(rank));
            std::process::exit(i32::from(!(is_refused && has_ended)));
        }
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "{status:?}");
    }
    let [owner, reader, newcomer] = path.job("");
    owner.put(1, BIG, 10);
    path.stall_mid_read(&owner, &reader, 1);
    reader.run(fork_and_drop_everything);
    reader.stop();
    owner.resume();
    owner.run(fork_and_drop_everything);
    reader.resume();
    reader.finish_fetch(BIG, 10);
    reader.expect(&owner, 1, BIG, 10);
    newcomer.expect(&owner, 1, BIG, 10);
}

fn a_spawned_child_holds_none_of_our_descriptors(path: Path) {
    fn inherited(_: &mut Local) -> String {
        os::run("ls /proc/self/fd")
    }
    let without_library = Launch::new().start().run(inherited);
    let [owner, reader] = path.job("");
    owner.put(1, BIG, 10);
    owner.run(|owner| owner.publish(2, owner.allocate(BIG as usize).unwrap()).unwrap());
    reader.run(|reader| reader.keep(reader.request(0, 2).wait().unwrap()));
    path.stall_mid_read(&owner, &reader, 1);
    assert_eq!(reader.run(inherited), without_library);
    owner.resume();
    assert_eq!(owner.run(inherited), without_library);
    reader.finish_fetch(BIG, 10);
}

fn a_forked_worker_does_not_hide_its_parents_death(path: Path) {
    let [owner, reader] = path.job("timeout=600");
    owner.put(1, MIB, 10);
    reader.expect(&owner, 1, MIB, 10);
    let worker = owner.run(|_| {
        // SAFETY: the child only sleeps and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::sleep(60);
                libc::_exit(0);
            }
            child as u32
        }
    });
    assert!(eventually(|| os::all_threads_are(worker, 'S')));
    let port = owner.port();
    owner.kill();
    reader.run(|reader| {
        let fetch = reader.fetch(Request::new(0, 1).deadline(Duration::from_secs(20)));
        assert_error(&fetch.wait().unwrap_err(), &[ErrorKind::PeerLost], 0, 1);
    });
    assert_eq!(path.rank(0, &format!("port={}", port.unwrap_or(0))).port(), port);
    kill_process(Pid::from_raw(worker as i32).unwrap(), Signal::KILL).unwrap();
}

fn exiting_while_another_thread_opens_and_closes_is_clean(path: Path) {
    for round in 0..16 {
        let rank = Launch::new().start();
        rank.run_with((path.settings(""), round), |_, (settings, round)| {
            static OPENED: AtomicU64 = AtomicU64::new(0);
            std::thread::spawn(move || {
                while Local::default().open(&settings, Bootstrap::manual(0)).is_ok() {
                    OPENED.fetch_add(1, SeqCst);
                }
            });
            // Half of them end while libfabric loads.
            assert!(eventually(|| OPENED.load(SeqCst) >= round % 2));
            std::thread::sleep(Duration::from_millis(3 * round));
        });
        assert_eq!(rank.exit().code(), Some(0));
    }
}

fn ctrl_c_at_any_moment_of_open_is_the_programs(path: Path) {
    static CAUGHT: AtomicU64 = AtomicU64::new(0);
    extern "C" fn handler(_: c_int) {
        CAUGHT.fetch_add(1, SeqCst);
    }
    Launch::new().start().run_with(path.settings(""), |_, settings| {
        // SAFETY: the handler only counts.
        unsafe { libc::signal(libc::SIGINT, handler as extern "C" fn(c_int) as usize) };
        let opening =
            std::thread::spawn(move || Local::default().open(&settings, Bootstrap::manual(0)));
        for count in 1.. {
            // SAFETY: the call has no preconditions.
            unsafe { libc::raise(libc::SIGINT) };
            assert_eq!(CAUGHT.load(SeqCst), count);
            if opening.is_finished() {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        opening.join().unwrap().unwrap();
    });
}

#[derive(Debug, PartialEq)]
struct Surroundings {
    /// Each signal's handler and flags.
    actions: Vec<(usize, c_int)>,
    blocked: String,
    environment: BTreeSet<(OsString, OsString)>,
}

/// As `docs/providers.md` lists them.
const SET_BY_PROVIDERS: [&str; 3] =
    ["PSM2_MULTI_EP", "FI_HMEM_CUDA_USE_DMABUF", "FI_HMEM_ROCR_USE_DMABUF"];

impl Surroundings {
    fn now() -> Self {
        let action = |signal| {
            // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
            let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
            // SAFETY: as above.
            unsafe { libc::sigaction(signal, std::ptr::null(), &mut action) };
            // The C library adds a flag of its own to whatever is installed.
            let flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK | libc::SA_RESETHAND;
            (action.sa_sigaction, action.sa_flags & flags)
        };
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        Self {
            actions: (1..32).map(action).collect(),
            blocked: status.lines().filter(|line| line.starts_with("SigBlk")).collect(),
            environment: std::env::vars_os()
                .filter(|(name, _)| !SET_BY_PROVIDERS.iter().any(|it| name == it))
                .collect(),
        }
    }

    fn assert_unchanged(rank: &mut Local) {
        let before: Self = rank.take();
        assert_eq!(Self::now(), before);
        rank.keep(before);
    }
}

fn signal_handlers_and_the_environment_stay_as_they_were(path: Path) {
    extern "C" fn handler(_: c_int) {}
    let owner = path.rank(0, "");
    owner.put(1, MIB, 10);
    let program = Launch::new().start();
    program.run_with(path.settings(""), |program, settings| {
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGBUS, libc::SIGUSR1] {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(signal, handler as extern "C" fn(c_int) as usize) };
        }
        program.keep(Surroundings::now());
        program.open(&settings, Bootstrap::manual(1)).unwrap();
    });
    program.run(Surroundings::assert_unchanged);
    program.signal(Signal::INT);
    program.connect(&owner);
    program.expect(&owner, 1, MIB, 10);
    program.run(Surroundings::assert_unchanged);
    program.run(|program| program.shutdown().unwrap());
    program.run(Surroundings::assert_unchanged);
}

#[test]
fn the_polling_thread_leaves_a_core_that_the_program_chose_and_not_one_that_a_launcher_did() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap() as u64;
    let launched = || Launch::under(&format!("taskset -c {core}"));
    for (launch, cpus, stays) in [
        (Launch::new(), "auto", false),
        (Launch::new(), "inherit", true),
        (launched(), "auto", true),
        // An OpenMP runtime can bind the main thread before this library loads.
        (launched().env("OMP_PROC_BIND", "true"), "auto", false),
        (launched().env("KMP_AFFINITY", "disabled"), "auto", true),
        (launched().env("OMP_PLACES", "cores").env("OMP_PROC_BIND", "false"), "auto", true),
    ] {
        let rank = launch.start();
        rank.run_with(core, |_, core| {
            let mut only = rustix::thread::CpuSet::new();
            only.set(core as usize);
            rustix::thread::sched_setaffinity(None, &only).unwrap();
        });
        let rank = rank.opened(0, None, &format!("backend=host cpus={cpus}"));
        rank.until_asleep();
        let has_stayed = os::cpus_of(rank.id(), "bt-poll").unwrap() == core.to_string();
        assert_eq!(has_stayed, stays || allowed.count() == 1, "cpus={cpus}");
    }
    let error = processes::<1>()[0]
        .run(|it| it.open("cpus=1023", Bootstrap::manual(0)).unwrap_err().to_string());
    assert_has(&error, "may use only");
}
