//! Ranks on one host take short batches from their owner's index, and the promises hold.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use batch_transport::testing::pattern;
use batch_transport::{Batch, ErrorKind, Publication, Request};
use rustix::process::{Resource, Rlimit, setrlimit};
use support::*;

/// Asked for, so that the reader has the index afterwards.
const GREETING: u64 = u64::MAX;

fn pair(settings: &str) -> [Process; 2] {
    let [owner, reader] = Path::Host.job(settings);
    owner.put(GREETING, 1, 1);
    reader.expect(&owner, GREETING, 1, 1);
    [owner, reader]
}

fn arenas(rank: &Process) -> Vec<PathBuf> {
    let is_arena =
        |it: &PathBuf| fs::read_link(it).is_ok_and(|to| to.to_string_lossy().contains("bt-arena"));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.id())).unwrap();
    descriptors.map(|entry| entry.unwrap().path()).filter(is_arena).collect()
}

/// The pages that the file has, whoever maps them.
fn resident(owner: &Process) -> u64 {
    fs::metadata(&arenas(owner)[0]).unwrap().blocks() * 512
}

#[test]
fn every_form_of_request_is_met_while_the_owner_is_stopped() {
    let [owner, reader] = pair("timeout=300ms");
    owner.run(|owner| {
        owner.publish("empty", Vec::new()).unwrap();
        owner.put_allocated(1, LONG - 1, 1);
        for version in 1..=3 {
            let batch = pattern::bytes(200_000, version);
            owner.publish_with(Publication::new("w", batch).version(version).keep(2)).unwrap();
        }
    });
    owner.stop();
    reader.run(|reader| {
        let (get, w) = (|it| reader.fetch(it).wait(), || Request::new(0, "w"));
        assert!(get(Request::new(0, "empty")).unwrap().is_empty());
        reader.check(&get(Request::new(0, 1)).unwrap(), LONG - 1, 1);
        for (request, version) in [(w(), 3), (w().min_version(2), 3), (w().version(2), 2)] {
            reader.check(&get(request).unwrap(), 200_000, version);
        }
        let part = get(w().range(7..150_000)).unwrap();
        assert!(part.as_ptr().addr().is_multiple_of(64) && part.meta().size == 200_000);
        pattern::verify(&part, 3, 7).unwrap();
        let rows = reader.fetch_into_many(w().strided(5, 10, 100, 2), vec![[0; 10]; 2]).wait();
        let rows = rows.unwrap().buffer;
        [5, 105].iter().zip(rows).for_each(|(&at, row)| pattern::verify(&row, 3, at).unwrap());
        assert!(reader.request_many(0, ["w", "empty"]).iter().all(|it| it.is_ready()));
        let total = reader.stats().total;
        let many = reader.request_many(0, [1; 100]);
        assert!(many[0].is_ready() && !many[99].is_ready(), "one call copied 200 MiB");
        let mut ahead =
            reader.prefetch([Request::new(0, 1).deadline(Duration::from_millis(50))], GIB);
        assert!(ahead.next().unwrap().is_err(), "a prefetch copied on its caller's thread");
        assert_eq!((total.fetches, total.copied_bytes), (10, 1 + LONG - 1 + 950_013));

        for asked in [
            w().version(1),
            w().min_version(4),
            w().checksum(),
            w().max_len(9),
            w().strided(0, 100_000, 1, 1000),
        ] {
            assert_eq!(get(asked).unwrap_err().kind(), ErrorKind::Timeout);
        }
    });
    owner.resume();
}

#[test]
fn no_fetch_sees_what_was_replaced_removed_or_cleared_before_it() {
    let [owner, reader] = pair("");
    let is_absent = |it: &mut Local| it.size_of(0, 1).unwrap_err().kind() == ErrorKind::NotFound;
    for seed in 1..100 {
        // Every fourth is too long for the index.
        let len = [64, 100 * KIB, MIB, LONG][seed as usize % 4];
        owner.put_allocated(1, len, seed);
        reader.expect(&owner, 1, len, seed);
        match seed % 5 {
            0 => owner.run(|it| it.clear()),
            1 => assert!(owner.run(|it| it.remove(1))),
            _ => continue,
        }
        assert!(reader.run(is_absent));
    }
}

#[test]
fn an_owner_that_is_killed_closed_or_forgotten_is_noticed_and_its_pages_go() {
    for way in ["kill", "close", "disconnect", "shutdown"] {
        let [owner, reader] = pair("");
        assert_eq!(arenas(&reader).len(), 3);
        match way {
            "kill" => owner.kill(),
            "close" => owner.run(|it| it.close()),
            "disconnect" => reader.run(|it| it.disconnect(0.into())),
            _ => reader.run(|it| it.close()),
        }
        let kind = reader.run(|it| format!("{:?}", it.size_of(0, GREETING).unwrap_err().kind()));
        assert!(["PeerLost", "UnknownRank", "Closing"].contains(&&*kind), "{way}: {kind}");
        assert!(eventually(|| arenas(&reader).len() <= 2), "{way}");
    }
}

#[test]
fn a_restarted_owner_is_not_read_through_the_index_of_the_last() {
    let [old, reader] = pair("");
    let new = Path::Host.rank(0, "");
    new.put(GREETING, 1, 2);
    reader.connect(&new);
    (0..2).for_each(|_| reader.expect(&new, GREETING, 1, 2));
    drop(old);
}

/// The owner reuses each block at once, and is stopped and at last killed wherever it happens to be.
#[test]
fn readers_get_whole_generations_in_order_from_an_owner_that_never_rests() {
    fn len_of(version: u64) -> u64 {
        [64, 5000, 300 * KIB][version as usize % 3]
    }
    let [owner, reader] = pair("");
    owner.put(1, len_of(1), 1);
    let _until_killed = owner.spawn((), |owner, ()| {
        for version in 2.. {
            owner.put_allocated(1, len_of(version), version);
            // These make the table grow and its entries move.
            owner.put(2 + version % 5000, 8, version);
            owner.remove(2 + (version + 2500) % 5000);
        }
    });
    let reading = reader.spawn((), |reader, ()| {
        let read = |transport: Arc<dyn batch_transport::Transport>| {
            let (mut last, mut seen) = (0, 0_u64);
            loop {
                if let Ok(filled) =
                    transport.fetch_into(Request::new(0, 1), vec![0; 300 << 10]).wait()
                {
                    let (bytes, rest) = filled.buffer.split_at(filled.len);
                    pattern::verify(bytes, filled.meta.version, 0).unwrap();
                    assert!(
                        rest.iter().all(|&byte| byte == 0),
                        "bytes past the result were written"
                    );
                }
                match transport.request(0, 1).wait() {
                    Ok(batch) => {
                        let version = batch.meta().version;
                        assert!(version >= last && batch.len() as u64 == len_of(version));
                        pattern::verify(&batch, version, 0).unwrap();
                        seen += u64::from(std::mem::replace(&mut last, version) != version);
                    }
                    Err(error) if error.kind() == ErrorKind::PeerLost => return seen,
                    Err(error) => panic!("{error}"),
                }
            }
        };
        let threads =
            [(); 2].map(|()| Arc::clone(reader)).map(|it| std::thread::spawn(move || read(it)));
        threads.into_iter().map(|it| it.join().unwrap()).sum::<u64>()
    });
    for round in 0..100 {
        let paused = [&owner, &reader][round % 2];
        std::thread::sleep(Duration::from_millis(20));
        paused.stop();
        std::thread::sleep(Duration::from_millis(2));
        paused.resume();
    }
    owner.kill();
    assert!(reading.finish() > 50);
}

#[test]
fn a_named_batch_from_allocate_is_listed_however_many_copies_there_are() {
    let [owner, reader] = pair("");
    owner.run(|owner| {
        (0..1100).for_each(|key| owner.publish(key, vec![1; 64 << 10]).unwrap());
        (2000..4000).for_each(|key| owner.publish(key, vec![1; 64]).unwrap());
        owner.publish("name", owner.allocate(100).unwrap()).unwrap();
    });
    owner.stop();
    assert!(reader.run(|it| it.request(0, "name").is_ready() && !it.request(0, 1099).is_ready()));
}

#[test]
fn a_batch_that_was_waited_for_needs_no_reads() {
    let [owner, reader] = pair("");
    reader.run(|it| it.keep(it.fetch_into(Request::new(0, 1).version(7), vec![0; MIB as usize])));
    reader.run(|it| it.fetches = vec![it.fetch(Request::new(0, 1).min_version(7))]);
    owner.put_allocated(1, MIB, 7);
    reader.finish_fetch(MIB, 7);
    reader.run(|it| {
        let filled = it.take::<batch_transport::FetchInto<Vec<u8>>>().wait().unwrap();
        assert_eq!((filled.len as u64, it.stats().total.reads), (MIB, 0));
        pattern::verify(&filled.buffer, 7, 0).unwrap();
    });
    [owner, reader].iter().for_each(Process::until_clean);
}

#[test]
#[allow(unsafe_code)]
fn a_reader_cannot_write() {
    let [owner, reader] = pair("");
    let inode = |path: &PathBuf| fs::metadata(path).unwrap().ino();
    let theirs = arenas(&reader).into_iter().find(|it| inode(it) == inode(&arenas(&owner)[0]));
    let number = theirs.unwrap().file_name().unwrap().to_str().unwrap().parse::<u64>().unwrap();
    reader.run_with(number, |_, number| {
        // SAFETY: the transport keeps it open.
        let file = unsafe { std::os::fd::BorrowedFd::borrow_raw(number as i32) };
        let mut file = File::from(file.try_clone_to_owned().unwrap());
        assert!(file.write(b"x").is_err() && file.set_len(0).is_err());
        assert!(file.metadata().unwrap().permissions().readonly());
        let (anywhere, file) = (std::ptr::null_mut(), file.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        unsafe {
            let mapping = libc::mmap(anywhere, 1, libc::PROT_READ, libc::MAP_SHARED, file, 0);
            assert!(
                mapping != libc::MAP_FAILED && libc::mprotect(mapping, 1, libc::PROT_WRITE) < 0
            );
        }
    });
}

#[test]
fn many_batches_take_few_descriptors_are_stored_once_and_give_their_memory_back() {
    const COUNT: u64 = 200;
    let [owner, reader] = pair("pool_idle=200ms");
    owner.run(|_| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap()
    });
    for is_cleared in [false, true] {
        let growth =
            owner.peak_growth(|| (0..COUNT).for_each(|key| owner.put_allocated(key, MIB, key)));
        assert!(growth < (COUNT + 16) * MIB && owner.descriptors() < 32, "{growth}");
        owner.stop();
        (0..COUNT).for_each(|key| reader.expect(&owner, key, MIB, key));
        owner.resume();
        assert!(resident(&owner) >= COUNT * MIB);
        match is_cleared {
            true => owner.run(|it| it.clear()),
            false => owner.run(|it| assert!((0..COUNT).all(|key| it.remove(key)))),
        }
        assert!(resident(&owner) < MIB || !is_cleared && eventually(|| resident(&owner) < MIB));
    }
}

#[test]
fn a_block_that_is_used_again_is_zeroed_and_one_that_a_result_has_is_not_used() {
    let [owner] = Path::Host.job("");
    owner.run(|owner| {
        owner.put_allocated(1, MIB, 1);
        let own: Batch = owner.request(0, 1).wait().unwrap();
        let mut addresses = std::collections::HashSet::new();
        for _ in 0..10 {
            let mut batch = owner.allocate(MIB as usize).unwrap();
            assert!(batch.iter().all(|&byte| byte == 0));
            batch.fill(9);
            addresses.insert(batch.as_ptr());
            owner.publish(1, batch).unwrap();
        }
        assert_eq!(addresses.len(), 2);
        owner.close();
        pattern::verify(&own, 1, 0).unwrap();
    });
}
