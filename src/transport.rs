//! The trait that backends implement, and the conveniences on top of it.

use crate::address::Address;
use crate::error::Result;
use crate::fetch::{Fetch, FetchInto};
use crate::key::{Key, Rank};
use crate::memory::{Batch, BatchMut, BatchWriter, Deferred, Target};
use crate::request::Request;
use crate::stats::{Info, Stats};

/// One rank's end of a job: a store of its own batches, and a way to fetch everyone's.
///
/// Programs mostly use the conveniences on [`dyn Transport`](#impl-dyn+Transport), such as
/// `publish` and `request`. Dropping a transport stops it at once, and fails the fetches of ranks
/// that still read from it; [`shutdown`](Self::shutdown) waits for them.
pub trait Transport: Send + Sync + 'static {
    /// This rank's number, and what the transport chose when it opened.
    fn info(&self) -> &Info;

    /// What a peer passes to [`connect`](Self::connect). It contains this rank's secret.
    fn address(&self) -> Address;

    /// Says where `rank` is, without waiting for it. A new address for a known rank, as after a
    /// restart, fails the fetches from the old one.
    fn connect(&self, rank: Rank, address: &Address) -> Result<()>;

    /// Forgets `rank`, and fails the fetches from it.
    fn disconnect(&self, rank: Rank);

    /// Zeroed memory to fill and publish. Its pages may be committed at once.
    fn allocate(&self, len: usize) -> Result<BatchMut>;

    /// Publishes `batch` as a new generation of `key`. Readers of an older one finish it.
    fn store(&self, key: Key, version: u64, batch: Batch) -> Result<()>;

    /// Unpublishes `key`, and says whether it was there. Its readers finish.
    fn unpublish(&self, key: &Key) -> bool;

    /// Unpublishes every key, and returns pooled memory to the system.
    fn clear(&self);

    /// Starts a fetch. Every failure, a refused request included, comes from the result.
    fn fetch(&self, request: Request) -> Fetch;

    /// Starts many fetches, with few messages.
    fn fetch_many(&self, requests: Vec<Request>) -> Vec<Fetch> {
        requests.into_iter().map(|request| self.fetch(request)).collect()
    }

    /// The work done so far, and the memory in use now.
    fn stats(&self) -> Stats;

    /// Fails this rank's unfinished fetches, serves until every other rank of the job has called
    /// this too or is lost and no reader is left, then closes. A lost rank is logged, not an error.
    fn shutdown(&self) -> Result<()>;

    /// Stops at once, as dropping the last handle does, and ends a `shutdown` on another thread.
    fn close(&self);

    /// After closing, blocks until the transport's threads have run the last waker and dropped the
    /// last of the program's buffers. From one of those callbacks, it returns at once.
    fn wait_for_callbacks(&self) {}
}

impl dyn Transport {
    /// This rank's number.
    pub fn rank(&self) -> Rank {
        Rank(self.info().rank)
    }

    /// Publishes a [`BatchMut`], a [`Batch`], a `Vec<u8>` or `Bytes` at version 0, with no copy.
    pub fn publish(&self, key: impl Into<Key>, batch: impl Into<Batch>) -> Result<()> {
        self.publish_version(key, 0, batch)
    }

    /// Publishes a batch at `version`, which answers the [requests that wait](Request::min_version)
    /// for it.
    pub fn publish_version(
        &self,
        key: impl Into<Key>,
        version: u64,
        batch: impl Into<Batch>,
    ) -> Result<()> {
        self.store(key.into(), version, batch.into())
    }

    /// Unpublishes `key`, and says whether it was there. Its readers finish.
    pub fn remove(&self, key: impl Into<Key>) -> bool {
        self.unpublish(&key.into())
    }

    /// A writer for a batch whose size is not known in advance.
    pub fn writer(&self) -> Result<BatchWriter> {
        self.allocate(0).map(BatchWriter::new)
    }

    /// Starts fetching the whole batch that `owner` has under `key`.
    pub fn request(&self, owner: impl Into<Rank>, key: impl Into<Key>) -> Fetch {
        self.fetch(Request::new(owner, key))
    }

    /// Starts fetching many of one owner's batches, with few messages.
    pub fn request_many<K: Into<Key>>(
        &self,
        owner: impl Into<Rank>,
        keys: impl IntoIterator<Item = K>,
    ) -> Vec<Fetch> {
        let owner = owner.into();
        self.fetch_many(keys.into_iter().map(|key| Request::new(owner, key)).collect())
    }

    /// Blocks for the size of a batch, without fetching its bytes.
    pub fn size_of(&self, owner: impl Into<Rank>, key: impl Into<Key>) -> Result<u64> {
        Ok(self.fetch(Request::new(owner, key).meta_only()).wait()?.meta().size)
    }

    /// Starts fetching into the start of `buffer`, which comes back with the result. More bytes
    /// than it holds is [`ErrorKind::TooLarge`](crate::ErrorKind::TooLarge).
    pub fn fetch_into<B>(&self, mut request: Request, buffer: B) -> FetchInto<B>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let target = Target::new(buffer);
        let room = request.options.max_len.unwrap_or(u64::MAX).min(target.len() as u64);
        request.target = Some(Deferred::new(target));
        FetchInto::new(self.fetch(request.max_len(room)))
    }
}
