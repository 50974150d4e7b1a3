//! The conformance suite on every backend, and what the suite cannot stage for the layers.

use std::sync::Arc;

use batch_transport::testing::conformance::{Path, Suite};
use batch_transport::testing::{open_ranks, pattern};
use batch_transport::*;

fn config(backend: &str) -> Config {
    Config { backend: backend.into(), ..Config::default() }
}

fn fabric_config() -> Config {
    let provider = std::env::var("BT_TEST_PROVIDER").unwrap_or_else(|_| "tcp".into());
    Config { backend: "fabric".into(), provider, ..Config::from_env().unwrap() }
}

mod local {
    use super::*;
    conformance_tests!(Suite::new(config("local")).expect_path(Path::SameHost));
}

mod host {
    use super::*;
    conformance_tests!(Suite::new(config("host")).expect_path(Path::SameHost));
}

mod auto {
    use super::*;
    conformance_tests!(Suite::new(config("auto")).expect_path(Path::SameHost));
}

mod socket {
    use super::*;
    conformance_tests!(Suite::new(config("socket")).expect_path(Path::Socket));
}

mod two_socket_rails {
    use super::*;
    conformance_tests!({
        let interface = vec!["127.0.0.1".into(), "127.0.0.2".into()];
        Suite::new(Config { interface, ..config("socket") }).expect_path(Path::Socket)
    });
}

mod fabric {
    use super::*;
    conformance_tests!(Suite::new(fabric_config()).expect_path(Path::Fabric));
}

mod two_rails {
    use super::*;
    conformance_tests!({
        let interface = vec!["127.0.0.1".into(), "127.0.0.2".into()];
        let config = Config { provider: "tcp".into(), interface, ..config("fabric") };
        Suite::new(config).expect_path(Path::Fabric)
    });
}

/// The suite cannot damage a backend's bytes, so this changes a published file behind its back.
#[test]
#[expect(unsafe_code)]
fn fabric_bytes_that_differ_from_their_checksum_are_an_error() {
    use std::os::unix::fs::FileExt;
    let [owner, reader] = open_ranks(&fabric_config()).unwrap();
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&pattern::bytes(1 << 20, 1), 0).unwrap();
    // SAFETY: the contract is broken on purpose, at a time when no thread looks at the bytes.
    owner.publish(1, unsafe { Batch::map_file(&file) }.unwrap()).unwrap();
    let request = Request::new(0, 1).checksum();
    pattern::verify(&reader.fetch(request.clone()).wait().unwrap(), 1, 0).unwrap();
    file.write_all_at(b"damage", 1000).unwrap();
    assert_eq!(reader.fetch(request.clone()).wait().unwrap_err().kind(), ErrorKind::Checksum);
    let unfilled = reader.fetch_into(request, vec![0; 1 << 20]).wait().unwrap_err();
    assert_eq!(unfilled.error.kind(), ErrorKind::Checksum);
}

/// Another backend, with a say in each request.
struct Wrapper {
    inner: Arc<dyn Transport>,
    tamper: Box<dyn Fn(&mut Request) + Send + Sync>,
}

impl Wrapper {
    fn around(
        inner: Arc<dyn Transport>,
        tamper: impl Fn(&mut Request) + Send + Sync + 'static,
    ) -> Arc<dyn Transport> {
        Arc::new(Self { inner, tamper: Box::new(tamper) })
    }
}

impl Transport for Wrapper {
    fn info(&self) -> &Info {
        self.inner.info()
    }
    fn address(&self) -> Address {
        self.inner.address()
    }
    fn connect(&self, rank: Rank, address: &Address) -> Result<()> {
        self.inner.connect(rank, address)
    }
    fn disconnect(&self, rank: Rank) {
        self.inner.disconnect(rank);
    }
    fn allocate(&self, len: usize) -> Result<BatchMut> {
        self.inner.allocate(len)
    }
    fn publish_with(&self, publication: Publication) -> Result<()> {
        self.inner.publish_with(publication)
    }
    fn remove_key(&self, key: &Key) -> bool {
        self.inner.remove_key(key)
    }
    fn keys(&self) -> Vec<Key> {
        self.inner.keys()
    }
    fn barrier(&self) -> Barrier {
        self.inner.barrier()
    }
    fn clear(&self) {
        self.inner.clear();
    }
    fn fetch(&self, mut request: Request) -> Fetch {
        (self.tamper)(&mut request);
        self.inner.fetch(request)
    }
    fn stats(&self) -> Stats {
        self.inner.stats()
    }
    fn shutdown(&self) -> Result<()> {
        self.inner.shutdown()
    }

    fn close(&self) {
        self.inner.close();
    }
}

/// The suite leaves this out, since an outside backend does not see a caller block.
#[test]
fn time_spent_blocked_is_counted() {
    let [_owner, reader] = open_ranks(&config("local")).unwrap();
    let moment = std::time::Duration::from_millis(20);
    assert!(!reader.fetch(Request::new(0, "never").min_version(0)).wait_timeout(moment));
    assert!(reader.stats().total.blocked >= moment / 2);
}

/// The suite notices faults.
mod suite {
    use super::*;

    fn faulty(tamper: fn(&mut Request)) -> Suite {
        Suite::with_factory(config("local"), move |config, _| {
            // One rank's fault is enough, and the others must not be left waiting for it.
            let [first, inner, last] = open_ranks(config)?;
            Ok(vec![first, Wrapper::around(inner, tamper), last])
        })
    }

    #[test]
    fn a_faulty_backend_fails_the_case_that_covers_its_fault() {
        type Fault = fn(&mut Request);
        let faults: [(Fault, _, _); 4] = [
            (
                |r| {
                    if r.key == 7.into() {
                        r.key = "7".into()
                    }
                },
                "integers_and_names_are_different_keys",
                "wrong bytes",
            ),
            (|r| r.selection = Selection::default(), "a_range_gives_exactly_its_bytes", "length"),
            (|r| r.options.generation = None, "a_generation_that_is_gone_gives_changed", "Changed"),
            (
                |r| r.options.hold = false,
                "a_hold_keeps_its_generation_until_it_is_dropped",
                "Changed",
            ),
        ];
        for (fault, case, symptom) in faults {
            let suite = faulty(fault);
            let error = suite.run(case).unwrap_err();
            let is_cause = |line: &str| line.starts_with("rank 1: ") && line.contains(symptom);
            assert!(error.message().lines().any(is_cause), "{error}");
            suite.run("a_missing_batch_differs_from_an_empty_one").unwrap();
        }
    }

    #[test]
    fn bytes_that_take_another_path_fail_a_case() {
        let suite = Suite::new(config("local")).expect_path(Path::Fabric);
        let error = suite.run("a_writer_grows_to_what_is_written").unwrap_err();
        assert!(error.message().contains("Fabric"), "{error}");
    }

    #[test]
    fn an_unknown_case_is_an_error() {
        let error = Suite::new(config("local")).run("nothing").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

/// Layers whose batch changes at a chosen moment.
mod changing {
    use std::io::Read;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    const LEN: usize = 10_000;

    /// A reader whose owner starts at version 0, and moves to version `n` just before the reader's
    /// request number `n` if `replaces(n)`. Unless `holds`, the reader's holds lapse at once.
    fn reader(holds: bool, replaces: fn(u64) -> bool) -> Arc<dyn Transport> {
        let [owner, reader] = open_ranks(&config("local")).unwrap();
        owner.publish("batch", pattern::bytes(LEN, 0)).unwrap();
        let requests = AtomicU64::new(0);
        Wrapper::around(reader, move |request| {
            assert!(request.options.checksum || request.options.hold);
            request.options.hold &= holds;
            let n = requests.fetch_add(1, Ordering::Relaxed);
            if replaces(n) {
                owner.publish_version("batch", n, pattern::bytes(LEN, n)).unwrap();
                // An earlier request that is still being hashed keeps the old generation on offer.
                while !holds && owner.stats().total.pins > 0 {
                    std::thread::yield_now();
                }
            }
        })
    }

    fn request() -> Request {
        Request::new(0, "batch").checksum()
    }

    #[test]
    fn a_stream_starts_over_if_its_generation_goes_before_any_delivery() {
        let mut bytes = Vec::new();
        let mut stream = reader(false, |n| n == 1).stream_with(request(), 1000);
        stream.read_to_end(&mut bytes).unwrap();
        assert_eq!((stream.meta().unwrap().version, bytes), (1, pattern::bytes(LEN, 1)));
    }

    #[test]
    fn a_stream_does_not_start_over_for_ever() {
        let mut stream = reader(false, |n| n % 5 != 0).stream_with(request(), 1000);
        assert_eq!(stream.next_piece().unwrap_err().kind(), ErrorKind::Changed);
    }

    #[test]
    fn a_stream_whose_generation_goes_after_a_delivery_fails_and_never_ends() {
        let mut bytes = Vec::new();
        let mut stream = reader(false, |n| n == 7).stream_with(request(), 1000);
        for _ in 0..3 {
            let error = stream.read_to_end(&mut bytes).unwrap_err();
            assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::Changed);
        }
        assert!((3000..=6000).contains(&bytes.len()));
        pattern::verify(&bytes, 0, 0).unwrap();
    }

    #[test]
    fn ranges_come_from_one_generation_though_each_request_meets_a_new_one() {
        let starts = (0..200).map(|n| n * 10);
        // Open ranges are a request each.
        let spans = starts.clone().map(|start| start..);
        let parts = reader(true, |_| true).fetch_ranges(request(), spans).wait().unwrap();
        for (part, start) in parts.iter().zip(starts) {
            pattern::verify(part, parts[0].meta().version, start).unwrap();
        }
    }
}

/// Peak memory of a reader, which needs a process to itself.
mod memory {
    use std::process::Command;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn peak_memory() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    /// Publishes batches of `lens`, and runs the calling test again in a child that calls `read`.
    fn reader_grows_less_than(limit: u64, lens: &[u64], read: fn(&Arc<dyn Transport>) -> u64) {
        let Ok(address) = std::env::var("BT_TEST_OWNER") else {
            let owner = open(fabric_config(), Bootstrap::manual(0)).unwrap();
            for (&len, key) in lens.iter().zip(0..) {
                owner.publish(key, owner.allocate(len as usize).unwrap()).unwrap();
            }
            let child = Command::new(std::env::current_exe().unwrap())
                .args(["--exact", std::thread::current().name().unwrap()])
                .env("BT_TEST_OWNER", owner.address().to_string())
                .output()
                .unwrap();
            assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));
            return assert!(owner.stats().total.served_bytes >= lens.iter().sum());
        };
        let reader = open(fabric_config(), Bootstrap::manual(1)).unwrap();
        reader.connect(Rank(0), &address.parse().unwrap()).unwrap();
        reader.size_of(0, 0).unwrap();
        let (before, total) = (peak_memory(), lens.iter().sum());
        assert_eq!((read(&reader), reader.stats().total.fabric_bytes), (total, total));
        let growth = peak_memory() - before;
        assert!(growth < limit, "the reader grew by {} MiB", growth / MIB);
    }

    #[test]
    fn a_stream_needs_fixed_memory() {
        reader_grows_less_than(64 * MIB, &[256 * MIB], |reader| {
            std::io::copy(&mut reader.stream(Request::new(0, 0)), &mut std::io::sink()).unwrap()
        });
    }

    #[test]
    fn a_prefetch_needs_little_more_than_its_budget() {
        const BUDGET: u64 = 80 * MIB;
        let lens: Vec<_> = (0..10).map(|n| (10 + n * 7 % 40) * MIB).collect();
        reader_grows_less_than(BUDGET + 64 * MIB, &lens, |reader| {
            let batches = reader.prefetch((0..10).map(|key| Request::new(0, key)), BUDGET);
            let consume = |batch: Result<Batch>| {
                // Keeps the batch until the prefetch has run as far ahead as it will.
                while reader.stats().in_flight > 0 {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                batch.unwrap().len() as u64
            };
            batches.map(consume).sum()
        });
    }
}
