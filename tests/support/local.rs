//! What a closure has to work with inside a child.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use batch_transport::testing::pattern;
use batch_transport::{
    Batch, BatchMut, Bootstrap, Config, Counters, Error, ErrorKind, Fetch, Info, Rank, Request,
    Result, Transport,
};

use super::{LONG, efa};

/// A child's transport, and what one call leaves for the next.
#[derive(Default)]
pub struct Local {
    pub transport: Option<Arc<dyn Transport>>,
    pub fetches: Vec<Fetch>,
    kept: Vec<Box<dyn Any>>,
}

impl Deref for Local {
    type Target = Arc<dyn Transport>;

    fn deref(&self) -> &Self::Target {
        self.transport.as_ref().expect("the rank is open")
    }
}

impl Local {
    /// `settings` are `name=value`, separated by spaces.
    pub fn open(&mut self, settings: &str, bootstrap: Bootstrap<'_>) -> Result<()> {
        let mut config = Config::from_env()?;
        for setting in settings.split_whitespace() {
            let (name, value) = setting.split_once('=').unwrap();
            config.set(name, value)?;
        }
        self.transport = Some(batch_transport::open(config, bootstrap)?);
        Ok(())
    }

    /// Publishes the pattern of `seed`, with `seed` as its version. The memory is private, so if it
    /// is long, the host backend too moves it by reads under a pin.
    pub fn put(&self, key: u64, len: u64, seed: u64) {
        self.fill_and_publish(key, BatchMut::zeroed(len as usize).unwrap(), seed);
    }

    /// Like [`put`](Self::put), in the memory that the transport chooses.
    pub fn put_allocated(&self, key: u64, len: u64, seed: u64) {
        self.fill_and_publish(key, self.allocate(len as usize).unwrap(), seed);
    }

    fn fill_and_publish(&self, key: u64, mut batch: BatchMut, seed: u64) {
        pattern::fill(&mut batch, seed, 0);
        self.publish_version(key, seed, batch).unwrap();
    }

    /// A request that the owner's index cannot meet.
    pub fn for_the_owner(&self, owner: u32, key: u64) -> Request {
        let mut request = Request::new(owner, key);
        request.options.checksum = self.info().backend == "host";
        request
    }

    /// Fetches a batch, and [checks](Self::check) it.
    #[track_caller]
    pub fn expect(&self, owner: u32, key: u64, len: u64, seed: u64) {
        self.check(&self.request(owner, key).wait().unwrap(), len, seed);
    }

    /// Asserts that `batch` is the whole pattern of `seed`, and came the way that was asked for.
    #[track_caller]
    pub fn check(&self, batch: &Batch, len: u64, seed: u64) {
        assert_eq!((batch.len() as u64, batch.meta().version), (len, seed));
        pattern::verify(batch, seed, 0).unwrap();
        self.check_path(len);
    }

    /// Asserts that at least `len` bytes have come, and all of them the way that was asked for.
    #[track_caller]
    pub fn check_path(&self, len: u64) {
        let total = self.stats().total;
        let by_fabric = if self.info().backend == "fabric" { total.fetched_bytes() } else { 0 };
        let by_socket = if self.info().backend == "socket" { total.fetched_bytes() } else { 0 };
        assert!(total.fetched_bytes() >= len, "{total:?}");
        assert_eq!((total.fabric_bytes, total.socket_bytes), (by_fabric, by_socket), "{total:?}");
        if by_fabric > 0 && efa::is_stand_in() && super::provider() == "efa" {
            let count = |name| efa::total(std::process::id(), name);
            let landed = count("read_bytes") + count("received_bytes");
            assert!(landed >= by_fabric, "the devices landed {landed} of {by_fabric} bytes");
        }
    }

    /// Publishes 1 MiB, and fetches the next rank's.
    pub fn ring(&self) -> Result<()> {
        let Info { rank, ranks, .. } = *self.info();
        let next = (rank + 1) % ranks.unwrap();
        self.put_allocated(0, LONG, u64::from(rank) + 1);
        let batch = self.fetch(Request::new(next, 0_u64).min_version(1)).wait()?;
        pattern::verify(&batch, u64::from(next) + 1, 0).unwrap();
        Ok(())
    }

    /// Fetches from rank 0, reads every byte and keeps the batch. Gives the paths used so far.
    pub fn fetch_and_keep(&mut self, (key, seed): (u64, u64)) -> String {
        let batch = self.request(0, key).wait().unwrap();
        pattern::verify(&batch, seed, 0).unwrap();
        self.keep(batch);
        self.paths()
    }

    /// The bytes fetched so far by each path that has any, as in `shared 8, copied 64`.
    pub fn paths(&self) -> String {
        let Counters { shared_bytes, copied_bytes, fabric_bytes, socket_bytes, .. } =
            self.stats().total;
        let paths = [
            ("shared", shared_bytes),
            ("copied", copied_bytes),
            ("fabric", fabric_bytes),
            ("socket", socket_bytes),
        ];
        let used = paths.iter().filter(|(_, bytes)| *bytes > 0);
        used.map(|(path, bytes)| format!("{path} {bytes}")).collect::<Vec<_>>().join(", ")
    }

    /// Waits for the latest of `fetches`.
    pub fn finish(&mut self) -> Result<Batch> {
        self.fetches.pop().expect("a fetch was started").wait()
    }

    pub fn keep(&mut self, value: impl Any) {
        self.kept.push(Box::new(value));
    }

    /// The value that was last kept.
    pub fn take<T: Any>(&mut self) -> T {
        *self.kept.pop().unwrap().downcast().unwrap()
    }
}

/// Asserts that `error` is of one of `kinds`, and names the owner and the key.
#[track_caller]
pub fn assert_error(error: &Error, kinds: &[ErrorKind], owner: u32, key: u64) {
    assert!(kinds.contains(&error.kind()), "{error:?}");
    assert_eq!((error.peer(), error.key()), (Some(Rank(owner)), Some(&key.into())), "{error:?}");
}
