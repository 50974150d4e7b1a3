//! Versions, barriers and destinations at their edges, with all ranks in this process.

use std::sync::Arc;
use std::time::Duration;

use batch_transport::*;

type Shared = Arc<dyn Transport>;

fn rank(rank: u32) -> Shared {
    let lease = Duration::from_millis(400);
    let config = Config { backend: "host".into(), lease, ..Config::default() };
    open(config, Bootstrap::manual_in_job(rank, 2)).unwrap()
}

fn pair() -> [Shared; 2] {
    let [first, second] = [0, 1].map(rank);
    first.connect(Rank(1), &second.address()).unwrap();
    second.connect(Rank(0), &first.address()).unwrap();
    [first, second]
}

#[test]
fn a_wait_for_a_version_survives_the_clearing_of_more_keys_than_are_remembered() {
    let [owner, reader] = pair();
    (0..15_000_u64).for_each(|key| owner.publish(key, Vec::new()).unwrap());
    let next = Request::new(0, "next");
    let waits = [next.clone().version(1), next.min_version(1)].map(|it| reader.fetch(it));
    // Answered after the two waits have begun.
    reader.request(0, 1).wait().unwrap();
    owner.clear();
    assert!(!waits[0].wait_timeout(Duration::from_millis(500)), "it ended at a renewal");
    owner.publish_version("next", 1, vec![7]).unwrap();
    waits.into_iter().for_each(|wait| assert_eq!(*wait.wait().unwrap(), [7]));
}

#[test]
fn a_restarted_rank_does_not_pass_the_barrier_of_its_predecessor() {
    for is_announced in [true, false] {
        let [first, second] = pair();
        [first.barrier(), second.barrier()].into_iter().for_each(|it| it.wait().unwrap());
        drop(second);
        let second = rank(1);
        second.connect(Rank(0), &first.address()).unwrap();
        if is_announced {
            first.connect(Rank(1), &second.address()).unwrap();
        }
        for error in [&second, &first].map(|rank| rank.barrier().wait().unwrap_err()) {
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(Rank(1))));
        }
    }
}

/// A backend that changes each request on its way to another.
struct Wrapper(Shared, fn(Request) -> Request);

impl Transport for Wrapper {
    fn fetch(&self, request: Request) -> Fetch {
        self.0.fetch(self.1(request))
    }
    fn info(&self) -> &Info {
        self.0.info()
    }
    fn address(&self) -> Address {
        self.0.address()
    }
    fn connect(&self, rank: Rank, address: &Address) -> Result<()> {
        self.0.connect(rank, address)
    }
    fn disconnect(&self, rank: Rank) {
        self.0.disconnect(rank);
    }
    fn allocate(&self, len: usize) -> Result<BatchMut> {
        self.0.allocate(len)
    }
    fn publish_with(&self, publication: Publication) -> Result<()> {
        self.0.publish_with(publication)
    }
    fn remove_key(&self, key: &Key) -> bool {
        self.0.remove_key(key)
    }
    fn keys(&self) -> Vec<Key> {
        self.0.keys()
    }
    fn clear(&self) {
        self.0.clear();
    }
    fn barrier(&self) -> Barrier {
        self.0.barrier()
    }
    fn stats(&self) -> Stats {
        self.0.stats()
    }
    fn shutdown(&self) -> Result<()> {
        self.0.shutdown()
    }
    fn close(&self) {
        self.0.close();
    }
}

#[test]
fn a_wrapper_that_loses_the_buffer_or_lifts_its_limit_fails_only_that_fetch() {
    let [owner, reader] = pair();
    owner.publish(1, vec![7; 8]).unwrap();
    let through = |change, len| {
        let wrapper: Shared = Arc::new(Wrapper(reader.clone(), change));
        let unfilled = wrapper.fetch_into(Request::new(0, 1), vec![0; len]).wait().unwrap_err();
        assert_eq!(unfilled.buffer, Some(vec![0; len]));
        unfilled.error.kind()
    };
    assert_eq!(through(|request| Request::new(request.owner, &request.key), 8), ErrorKind::Failed);
    assert_eq!(through(|request| request.max_len(1 << 30), 4), ErrorKind::TooLarge);
    let held = reader.fetch_into(Request::new(0, 1).hold(), vec![0; 8]).wait().unwrap();
    assert_eq!((held.len, held.meta.size), (0, 8));
}
