//! The future of a barrier.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Fetch, Resolver};
use crate::error::Result;

/// Ends when every rank of the job has entered the barrier. Block on it with [`wait`](Self::wait),
/// or `.await` it. A rank has entered even if it drops this.
#[must_use = "a barrier waits for nobody until it is awaited"]
#[derive(Debug)]
pub struct Barrier(pub(crate) Fetch);

impl Barrier {
    /// For backends: an unresolved barrier, and the handle that resolves it, with any batch.
    pub fn pending() -> (Self, Resolver) {
        let (fetch, resolver) = Fetch::unresolved(None, None);
        (Self(fetch), resolver)
    }

    /// See [`Fetch::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Blocks until every rank has entered, or one cannot. The error's
    /// [`peer`](crate::Error::peer) is that rank.
    pub fn wait(self) -> Result<()> {
        self.0.wait().map(drop)
    }

    /// See [`Fetch::wait_timeout`].
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait_timeout(timeout)
    }

    /// See [`Fetch::poll_ready`].
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.0.poll_ready(context)
    }
}

impl Future for Barrier {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_ok(drop)
    }
}

/// A fetch of no bytes, to wait for together with other fetches.
impl From<Barrier> for Fetch {
    fn from(barrier: Barrier) -> Self {
        barrier.0
    }
}
