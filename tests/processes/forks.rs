//! A forked child changes nothing of its parent's, and waits for no thread that it lacks.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use batch_transport::testing::pattern;
use batch_transport::{Bootstrap, Config, ErrorKind, Request};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};

use crate::support::*;

/// Runs `work` in a forked child, and asserts that it ends well. `meanwhile` runs in the parent,
/// before the child starts.
#[track_caller]
fn fork<T>(shared: &mut T, meanwhile: impl FnOnce(&mut T), work: impl FnOnce(&mut T)) {
    let (mut go, gate) = std::io::pipe().unwrap();
    // SAFETY: the child only uses the library and the allocator, and exits.
    let child = unsafe { libc::fork() };
    drop(if child == 0 { gate } else { (meanwhile(shared), gate).1 });
    if child == 0 {
        // SAFETY: the signal ends a child that hangs.
        unsafe { libc::alarm(HUNG.as_secs() as u32) };
        std::io::copy(&mut go, &mut std::io::sink()).unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(shared)));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

/// Limits the process to the addresses that it has, and `spare` more.
fn leave_addresses(spare: u64) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    let current = Some(pages * rustix::param::page_size() as u64 + spare);
    setrlimit(Resource::As, Rlimit { current, maximum: None }).unwrap();
}

#[test]
fn host_parent_and_child_each_have_their_own_unpublished_batch() {
    let [owner, reader] = Path::Host.job("");
    for len in [100, 200 * KIB, MIB, 5 * MIB + 1] {
        owner.run_with(len, |owner, len| {
            let mut batch = Some(owner.allocate(len as usize).unwrap());
            pattern::fill(batch.as_mut().unwrap(), 1, 0);
            fork(
                &mut batch,
                |batch| pattern::fill(&mut batch.as_mut().unwrap()[..50], 2, 0),
                |batch| {
                    let mut batch = batch.take().unwrap();
                    pattern::verify(&batch, 1, 0).unwrap();
                    batch.fill(9);
                    batch.resize(len as usize / 2 + 1).unwrap();
                    assert!(batch.freeze().iter().all(|&byte| byte == 9));
                },
            );
            let mut batch = batch.unwrap();
            pattern::fill(&mut batch[..50], 1, 0);
            owner.publish_version(1, 1, batch).unwrap();
        });
        reader.expect(&owner, 1, len, 1);
    }
    assert_eq!(reader.stats(|stats| stats.total.shared_bytes), 5 * MIB + 1);
}

#[test]
fn host_a_readers_child_keeps_no_arena() {
    let [owner, reader] = Path::Host.job("");
    owner.put_allocated(1, MIB, 1);
    (0..2).for_each(|_| reader.expect(&owner, 1, MIB, 1));
    reader.run(|_| {
        let has_arena = || {
            let files = std::fs::read_dir("/proc/self/fd").unwrap();
            let names = files.filter_map(|it| std::fs::read_link(it.unwrap().path()).ok());
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            format!("{maps}{:?}", Vec::from_iter(names)).contains("bt-arena")
        };
        fork(&mut (), |()| assert!(has_arena()), |()| assert!(!has_arena()));
    });
}

#[test]
fn host_a_childs_short_batches_stay_whatever_its_parent_does_with_their_pages() {
    let [owner] = Path::Host.job("");
    owner.run(|owner| {
        owner.put_allocated(1, MIB, 1);
        let mut unpublished = owner.allocate(1000).unwrap();
        pattern::fill(&mut unpublished, 1, 0);
        let mut batches = vec![owner.request(0, 1).wait().unwrap(), unpublished.freeze()];
        let in_parent = |batches: &mut Vec<_>| {
            setrlimit(Resource::As, Rlimit { current: None, maximum: None }).unwrap();
            batches.clear();
            (2..6).for_each(|seed| owner.put_allocated(1, MIB, seed));
            owner.clear();
        };
        leave_addresses(2 * MIB);
        fork(&mut batches, in_parent, |batches| {
            assert_eq!(batches.len(), 2);
            batches
                .drain(..)
                .for_each(|it: batch_transport::Batch| pattern::verify(&it, 1, 0).unwrap());
        });
    });
}

#[test]
fn host_a_child_has_its_own_batch_even_with_no_addresses_to_spare() {
    let [owner] = Path::Host.job("");
    owner.run(|owner| {
        let mut batch = owner.allocate(64 * MIB as usize).unwrap();
        batch[0] = 1;
        leave_addresses(32 * MIB);
        let in_child = |batch: &mut batch_transport::BatchMut| {
            assert_eq!(batch[0], 1);
            batch[1] = 9;
        };
        fork(&mut batch, |batch| batch[0] = 2, in_child);
        assert_eq!(batch[..2], [2, 0]);
    });
}

#[test]
fn host_publishing_copies_once_however_often_another_thread_forks() {
    const LEN: u64 = 64 * MIB;
    let [owner, reader] = Path::Host.job("");
    owner.run(|owner| {
        let mut batch = owner.allocate(LEN as usize).unwrap();
        pattern::fill(&mut batch, 1, 0);
        fork(&mut (), |()| {}, |()| {});
        let transport = Arc::clone(owner);
        let publisher = std::thread::spawn(move || transport.publish_version(1, 1, batch).unwrap());
        while !publisher.is_finished() {
            fork(&mut (), |()| {}, |()| {});
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            // A mapping that moves while this is read may be listed twice.
            assert!(maps.matches("memfd:batch-transport").count() <= 4, "the copies pile up");
        }
        publisher.join().unwrap();
    });
    reader.expect(&owner, 1, LEN, 1);
    assert_eq!(reader.stats(|stats| stats.total.shared_bytes), LEN);
}

#[test]
fn host_a_child_uses_what_it_inherited_whatever_the_other_threads_were_doing() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let [owner, reader] = Path::Host.job("");
    owner.put_allocated(1, LONG, 1);
    let _until_killed = reader.spawn((), |reader, ()| while reader.request(0, 1).wait().is_ok() {});
    owner.run(|owner| {
        let batch = owner.request(0, 1).wait().unwrap();
        let fetch = Arc::new(owner.fetch(Request::new(0, "never").min_version(1)));
        let config = || Config { backend: "host".into(), ..Config::default() };
        let (transport, polled) = (Arc::clone(owner), fetch.clone());
        let busy = std::thread::spawn(move || {
            while !IS_OVER.load(SeqCst) {
                let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
                (0..1000).for_each(|_| assert!(polled.poll_ready(context).is_pending()));
                drop((transport.stats(), transport.allocate(MIB as usize)));
                drop(batch_transport::open(config(), Bootstrap::manual(0)).unwrap());
            }
        });
        for _ in 0..300 {
            fork(
                &mut (),
                |()| {},
                |()| {
                    assert!(fetch.is_ready() && owner.stats().batches == 0);
                    assert_eq!(owner.size_of(0, 1).unwrap_err().kind(), ErrorKind::InvalidInput);
                    let [first, second] = batch_transport::testing::open_ranks(&config()).unwrap();
                    first.publish(1, batch.clone()).unwrap();
                    pattern::verify(&second.request(0, 1).wait().unwrap()[..100], 1, 0).unwrap();
                    assert_eq!(second.stats().total.shared_bytes, LONG);
                },
            );
        }
        IS_OVER.store(true, SeqCst);
        busy.join().unwrap();
    });
}
