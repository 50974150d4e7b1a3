//! Ranks with different versions of libfabric, and what only 2.x has.
//!
//! `BT_TEST_OTHER_LIBFABRIC` is the path of a libfabric 2.x, and the system's own is 1.17:
//!
//! ```sh
//! BT_TEST_OTHER_LIBFABRIC=$(ci/libfabric-2.6) cargo test --test versions
//! ```

mod support;

use batch_transport::{Bootstrap, ErrorKind};
use support::*;

fn old() -> Process {
    Launch::new().env("BATCH_TRANSPORT_LIBFABRIC", "").start()
}

fn new() -> Process {
    let library = std::env::var("BT_TEST_OTHER_LIBFABRIC").expect("BT_TEST_OTHER_LIBFABRIC");
    Launch::new().env("BATCH_TRANSPORT_LIBFABRIC", library).start()
}

/// One rank on each library, with its version.
fn mixed_pair(provider: &str) -> [(Process, String); 2] {
    let settings = format!("backend=fabric provider={provider}");
    let pair = [old().opened(0, None, &settings), new().opened(1, None, &settings)].map(|rank| {
        let version = rank.run(|rank| rank.info().libfabric.clone()).unwrap();
        (rank, version)
    });
    assert_ne!(pair[0].1, pair[1].1);
    pair
}

#[test]
fn incompatible_libfabric_versions_are_refused_at_connect_naming_both() {
    let [(old, old_version), (new, new_version)] = mixed_pair("tcp;ofi_rxm");
    for message in [old.refusal_of(1, new.address()), new.refusal_of(0, old.address())] {
        assert!(message.contains(&old_version) && message.contains(&new_version), "{message}");
    }
}

#[test]
fn native_tcp_works_across_libfabric_versions() {
    let [(old, _), (new, _)] = mixed_pair("tcp");
    for (owner, reader) in [(&old, &new), (&new, &old)] {
        reader.connect(owner);
        for len in [0, 100, 60 * KIB, BIG] {
            owner.put(len, len, len + 1);
            reader.expect(owner, len, len, len + 1);
        }
    }
}

#[test]
fn shm_is_refused_below_libfabric_2() {
    old().run(|rank| {
        let error = rank.open("provider=shm", Bootstrap::manual(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().contains("2.0 or later"), "{error}");
    });
}

#[test]
fn killed_shm_ranks_files_do_not_pile_up() {
    let has_file = |pid: u32| {
        let names = std::fs::read_dir("/dev/shm").unwrap().map(|it| it.unwrap().file_name());
        names
            .map(|name| name.to_string_lossy().into_owned())
            .any(|name| name.starts_with("batch-transport-") && name.contains(&format!("-{pid}-")))
    };
    let open = || new().opened(0, None, "backend=fabric provider=shm");
    let mut rank = open();
    for _ in 0..5 {
        let killed = rank.id();
        assert!(has_file(killed));
        rank.kill();
        rank = open();
        assert!(!has_file(killed));
    }
    rank.run(|rank| rank.shutdown().unwrap());
    assert!(!has_file(rank.id()));
}
