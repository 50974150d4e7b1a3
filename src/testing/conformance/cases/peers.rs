//! Who a rank knows, what it reports, and how it ends.

use super::*;

pub fn a_transport_knows_its_place_in_the_job(job: &mut Job) {
    assert_eq!((job.rank(), job.info().ranks), (job.me, Some(job.ranks)));
    assert!(!job.info().backend.is_empty());
    let address = job.address();
    assert!(address.to_string().parse::<Address>().unwrap() == address);
    let addresses = job.gather(address.as_bytes());
    assert!(addresses[job.owner.0 as usize] != address.as_bytes());
}

pub fn an_unknown_rank_is_an_error(job: &mut Job) {
    for rank in [job.ranks, u32::MAX] {
        let error = fails(job.request(rank, "batch").wait(), ErrorKind::UnknownRank);
        assert_eq!(error.peer(), Some(Rank(rank)));
    }
}

pub fn a_damaged_address_is_refused_and_changes_nothing(job: &mut Job) {
    job.all_offer("batch", 100);
    let whole = job.gather(job.address().as_bytes()).swap_remove(job.owner.0 as usize);
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&[], &whole[..whole.len() - 1], &flipped[..]] {
        fails(job.connect(job.owner, &Address::from_bytes(damaged)), ErrorKind::InvalidInput);
    }
    job.check(&job.get(job.ask("batch")).unwrap(), 1, 0..100);
}

pub fn a_disconnected_rank_can_be_connected_again(job: &mut Job) {
    let len = 100 * KIB;
    job.all_offer("batch", len);
    let address = job.gather(job.address().as_bytes()).swap_remove(job.owner.0 as usize);
    let address = Address::from_bytes(address);
    let waiting = job.fetch(job.ask("never").min_version(0));
    job.connect(job.owner, &address).unwrap();
    assert!(!waiting.wait_timeout(MOMENT), "repeating an address disturbed a fetch");

    job.together(|| job.disconnect(job.owner));
    assert_eq!(waiting.wait().unwrap_err().peer(), Some(job.owner));
    fails(job.get(job.ask("batch")), ErrorKind::UnknownRank);
    job.together(|| job.connect(job.owner, &address).unwrap());
    job.check(&job.get(job.ask("batch")).unwrap(), 1, 0..len);
}

pub fn stats_count_fetches_bytes_errors_and_pins(job: &mut Job) {
    let lens = [100, MIB];
    let len = lens.iter().sum::<usize>() as u64;
    let before = job.stats();
    job.all_offer_each(&lens);
    assert_eq!((job.stats().batches, job.stats().stored_bytes), (2, len));
    drop([0, 1].map(|key| job.get(job.ask(key)).unwrap()));
    fails(job.get(job.ask("missing")), ErrorKind::NotFound);
    let after = job.together(|| job.stats());
    let of_owner = |stats: &Stats| stats.peers.get(&job.owner).copied().unwrap_or_default();
    for (before, after) in [(before.total, after.total), (of_owner(&before), of_owner(&after))] {
        assert_eq!((after.fetches - before.fetches, after.errors - before.errors), (2, 1));
        assert_eq!(after.fetched_bytes() - before.fetched_bytes(), len);
    }
    // A rank on the same host may take short batches without asking.
    let served = after.total.served_bytes - before.total.served_bytes;
    assert!(served >= len || after.total.copied_bytes > before.total.copied_bytes);

    let _hold = job.get(job.ask(1).hold()).unwrap();
    let pins = || (job.stats().total.pins, job.stats().total.pinned_bytes);
    job.together(|| eventually("the pins and their bytes", pins, (1, MIB as u64)));
    let waiting = job.fetch(job.ask("never").min_version(0));
    assert!(!waiting.wait_timeout(MOMENT));
    assert!(job.stats().in_flight >= 1);
    job.together(|| job.clear());
    let stats = job.stats();
    assert_eq!((stats.batches, stats.stored_bytes, stats.pooled_bytes), (0, 0, 0));
}

pub fn results_outlive_both_transports(job: &mut Job) {
    let lens = [100, 100 * KIB, MIB];
    job.all_offer_each(&lens);
    let batches = [0, 1, 2].map(|key| job.get(job.ask(key)).unwrap());
    let own = job.request(job.me, 2).wait().unwrap();
    let unfinished = job.fetch(job.ask("never").min_version(0));
    job.meet();
    job.drop_transport();
    unfinished.wait().unwrap_err();
    job.meet();
    assert!(*own == job.content(MIB, 2));
    for ((batch, len), n) in batches.into_iter().zip(lens).zip(0..) {
        let start = batch.as_ptr();
        let bytes = bytes::Bytes::from(batch);
        assert_eq!(bytes.as_ptr(), start);
        job.check(&bytes, n, 0..len);
    }
}

pub fn losing_the_owner_fails_fetches_and_streams(job: &mut Job) {
    job.all_offer("batch", 500 * KIB);
    if job.me == Rank(1) {
        job.meet();
        job.drop_transport();
        return job.meet();
    }
    let mut stream = job.stream_with(Request::new(1, "batch"), 50 * KIB);
    stream.next_piece().unwrap();
    let waiting = job.fetch(Request::new(1, "never").min_version(0));
    job.together(|| ());
    let fetch = job.request(1, "batch");
    let cut = read_all(&mut stream).unwrap_err();
    fails(stream.next_piece(), cut.kind());
    for error in [cut, waiting.wait().unwrap_err(), fetch.wait().unwrap_err()] {
        use ErrorKind::{Closing, PeerLost, Timeout};
        assert!(matches!(error.kind(), Closing | PeerLost | Timeout), "{error:?}");
        assert_eq!(error.peer(), Some(Rank(1)));
    }
    job.shutdown().unwrap();
}

pub fn shutdown_fails_waits_and_serves_until_every_rank_has_finished(job: &mut Job) {
    let len = MIB + 1;
    job.all_offer("batch", len);
    // Rank 0 and the others wait for each other.
    let never = Request::new(u32::from(job.me == Rank(0)), "never").min_version(0);
    let waiting = job.fetch(never.clone());
    job.together(|| assert!(!waiting.wait_timeout(MOMENT)));
    if job.me == Rank(0) {
        job.shutdown().unwrap();
    }
    fails(waiting.wait(), ErrorKind::Closing);
    if job.me != Rank(0) {
        fails(job.get(never), ErrorKind::Closing);
        thread::sleep(MOMENT);
        let batch = job.request(0, "batch").wait().unwrap();
        assert!(*batch == pattern::bytes(len, seed(Rank(0), 1)));
        job.shutdown().unwrap();
    }
}

pub fn a_transport_that_has_shut_down_refuses_work(job: &mut Job) {
    job.all_offer("batch", 100);
    job.shutdown().unwrap();
    fails(job.get(job.ask("batch")), ErrorKind::Closing);
    fails(job.request(job.me, "batch").wait(), ErrorKind::Closing);
    fails(job.publish("batch", vec![1]), ErrorKind::Closing);
    fails(job.stream(job.ask("batch")).next_piece(), ErrorKind::Closing);
    fails(job.prefetch([job.ask("batch")], 1).next().unwrap(), ErrorKind::Closing);
    job.remove("batch");
    job.clear();
    job.disconnect(job.owner);
    assert_eq!(job.stats().in_flight, 0);
    job.shutdown().unwrap();
}

pub fn close_ends_fetches_and_a_shutdown_that_waits_for_other_ranks(job: &mut Job) {
    let waiting = job.fetch(Request::new(job.me, "never").min_version(0));
    job.meet();
    if job.me == Rank(0) {
        let transport = Arc::clone(job);
        let shutdown = thread::spawn(move || transport.shutdown());
        assert!(waiting.wait_timeout(PATIENCE));
        thread::sleep(MOMENT);
        assert!(!shutdown.is_finished(), "shutdown did not wait for the other ranks");
        job.close();
        shutdown.join().unwrap().unwrap();
    }
    job.together(|| job.close());
    fails(waiting.wait(), ErrorKind::Closing);
    fails(job.get(job.ask("batch")), ErrorKind::Closing);
}

pub fn an_allocated_batch_is_shared_on_one_host(job: &mut Job) {
    const LEN: usize = 2 * MIB;
    job.all_offer("batch", LEN);
    let before = job.stats().total;
    job.check(&job.get(job.ask("batch")).unwrap(), 1, 0..LEN);
    let after = job.stats().total;
    assert_eq!(after.fetched_bytes() - before.fetched_bytes(), LEN as u64);
    if job.path == Some(Path::SameHost) {
        assert_eq!(after.shared_bytes - before.shared_bytes, LEN as u64);
    }
}

pub fn every_rail_carries_bytes(job: &mut Job) {
    job.all_offer("batch", 4 * MIB);
    let before = job.stats();
    assert_eq!(before.rails.len(), job.info().devices.len());
    // Where the owner has fewer rails, ours that have no partner stay idle.
    let counts = job.gather(&[before.rails.len() as u8]);
    let unpaired = before.rails.len().saturating_sub(counts[job.owner.0 as usize][0].into());
    let idle_rails = || {
        job.check(&job.get(job.ask("batch")).unwrap(), 1, 0..4 * MIB);
        let now = job.stats();
        let carried = |stats: &crate::Stats| stats.total.fabric_bytes + stats.total.socket_bytes;
        let idle = now.rails.iter().zip(&before.rails).filter(|(now, then)| now == then).count();
        if carried(&now) > carried(&before) { idle } else { unpaired }
    };
    eventually("the number of idle rails", idle_rails, unpaired);
}
