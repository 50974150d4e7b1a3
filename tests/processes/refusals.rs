//! What cannot work is refused, with the reason, and strangers get nothing.

use batch_transport::{Address, Bootstrap, ErrorKind, Rank};

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_rank_that_fails_to_open_is_named_by_the_others,
    a_stranger_without_the_secret_gets_no_bytes_and_releases_no_pin,
    two_jobs_on_one_host_keep_to_their_own_batches,
);

/// Asserts that opening is refused as unavailable, and gives the message.
fn unavailable(launch: Launch, settings: &str) -> String {
    launch.start().run_with(settings.to_owned(), |rank, settings| {
        let error = rank.open(&settings, Bootstrap::manual(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        error.to_string()
    })
}

#[test]
fn an_rdma_provider_on_a_host_without_rdma_is_refused_with_the_reason() {
    for provider in ["verbs", "efa", "cxi"] {
        let message = unavailable(Launch::new(), &format!("provider={provider}"));
        assert!(message.contains(provider) && message.contains("no active device"), "{message}");
    }
}

#[test]
fn a_missing_libfabric_gives_the_way_to_install_it_and_spares_the_host_backend() {
    let launch = || Launch::new().env("BATCH_TRANSPORT_LIBFABRIC", "/nonexistent/libfabric.so.1");
    let message = unavailable(launch(), &Path::Fabric.settings(""));
    assert!(message.contains("/nonexistent") && message.contains("apt install"), "{message}");

    let [owner, reader] = [0, 1].map(|rank| launch().start().opened(rank, None, "backend=auto"));
    owner.put(1, MIB, 10);
    reader.connect(&owner);
    reader.expect(&owner, 1, MIB, 10);
}

fn a_rank_that_fails_to_open_is_named_by_the_others(path: Path) {
    let directory = tempfile::tempdir().unwrap();
    let fault = match path {
        Path::Fabric => "provider=tcp interface=absent0",
        Path::Socket => "backend=socket interface=absent0",
        Path::Host => "backend=absent0",
    };
    let ranks = [(0, ""), (1, fault), (2, "")].map(|it| (it, Launch::new().start()));
    let opening = ranks.each_ref().map(|&((rank, settings), ref process)| {
        let place = (rank, directory.path().display().to_string(), path.settings(settings));
        process.spawn(place, |local, (rank, directory, settings): (u32, _, _)| {
            let error = local.open(&settings, Bootstrap::directory(directory, rank, 3));
            let error = error.unwrap_err();
            assert!(error.message().contains("absent0"), "{error}");
            if rank != 1 {
                assert_eq!((error.kind(), error.peer()), (ErrorKind::Bootstrap, Some(Rank(1))));
            }
        })
    });
    opening.into_iter().for_each(Running::finish);
}

/// `address` with the byte at `offset` changed, under a checksum that fits.
fn altered(address: &Address, offset: usize) -> Address {
    let (body, _) = address.as_bytes().split_last_chunk::<4>().unwrap();
    let mut bytes = body.to_vec();
    bytes[offset] ^= 0x40;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Address::from_bytes(bytes)
}

const WIRE_VERSION_AT: usize = 0;
const SECRET_AT: usize = 1;

#[test]
fn another_provider_backend_or_wire_version_is_refused_at_connect() {
    let ours = Path::Fabric.rank(0, "");
    let another = if provider() == "tcp" { "provider=tcp;ofi_rxm" } else { "provider=tcp" };
    let theirs = Path::Fabric.rank(1, another);
    let message = ours.refusal_of(1, theirs.address());
    for side in [&ours, &theirs] {
        let name = side.run(|side| side.info().provider.clone()).unwrap();
        assert!(message.contains(&format!("provider {name} of libfabric")), "{message}");
    }

    let message = ours.refusal_of(1, Path::Host.rank(1, "").address());
    assert!(message.contains("host backend") && message.contains("provider"), "{message}");

    let newer = altered(ours.address(), WIRE_VERSION_AT);
    let message = ours.refusal_of(1, &newer);
    for version in [ours.address(), &newer].map(|it| it.as_bytes()[WIRE_VERSION_AT]) {
        assert!(message.contains(&format!("version {version}")), "{message}");
    }
}

#[test]
fn a_peer_past_the_providers_limit_is_told_at_once_and_harms_nobody() {
    const LIMIT_OF_SHM: u32 = 256;
    let [owner, first] = Path::Fabric.job("timeout=600");
    owner.put(1, 8, 10);
    first.expect(&owner, 1, 8, 10);
    let visitor = Launch::new().start();
    let visitors = if provider() == "shm" { LIMIT_OF_SHM } else { 3 };
    for rank in 2..=visitors + 1 {
        let place = (rank, Path::Fabric.settings("timeout=600"), owner.address().to_string());
        let refusal = visitor.run_with(place, |visitor, (rank, settings, address)| {
            visitor.open(&settings, Bootstrap::manual(rank)).unwrap();
            visitor.connect(Rank(0), &address.parse().unwrap()).unwrap();
            let error = visitor.request(0, 1).wait().err()?;
            assert_error(&error, &[ErrorKind::Limit], 0, 1);
            Some(error.to_string())
        });
        assert_eq!(refusal.is_some(), rank > LIMIT_OF_SHM, "rank {rank}: {refusal:?}");
        refusal.inspect(|message| assert_has(message, "it has had 256 peers"));
    }
    first.expect(&owner, 1, 8, 10);
}

fn a_stranger_without_the_secret_gets_no_bytes_and_releases_no_pin(path: Path) {
    let [owner, reader] = path.job("lease=600");
    owner.put(1, BIG, 10);
    owner.put(2, 10, 11);
    path.pause_mid_read(&owner, &reader, 1);

    // It has the reader's number, so its triggers, releases and goodbye look like the reader's.
    let stranger = path.rank(reader.rank, "timeout=1");
    stranger.connect_to(0, &altered(owner.address(), SECRET_AT));
    stranger.run(|stranger| {
        for (fetch, key) in stranger.request_many(0, [1, 2]).into_iter().zip(1..) {
            // Over a stream, the owner's proof does not fit the stranger's secret.
            let is_heard = stranger.info().backend == "fabric";
            let kind = if is_heard { ErrorKind::Timeout } else { ErrorKind::PeerLost };
            assert_error(&fetch.wait().unwrap_err(), &[kind], 0, key);
        }
        stranger.shutdown().unwrap();
        assert_eq!(stranger.stats().total.fetched_bytes(), 0);
    });
    owner.until_asleep();
    assert_eq!(owner.stats(|stats| stats.total.served_bytes), BIG);
    assert_eq!(owner.stats(|stats| stats.total.pins), 1);
    assert!(owner.run(|owner| owner.remove(1)));
    reader.resume();
    reader.finish_fetch(BIG, 10);
}

fn two_jobs_on_one_host_keep_to_their_own_batches(path: Path) {
    let jobs = [10, 20].map(|seed| (path.job::<2>(""), seed));
    jobs.iter().for_each(|([owner, _], seed)| owner.put(1, MIB, *seed));
    jobs.iter().for_each(|([owner, reader], _)| reader.start_fetch(owner, 1));
    for (job, seed) in &jobs {
        job[1].finish_fetch(MIB, *seed);
        job[1].expect(&job[0], 1, MIB, *seed);
        shut_down(job);
    }
}
