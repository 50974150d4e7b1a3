//! A fetch into the caller's buffers.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::{Fetch, Slot};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffers, Deferred, Destination, Meta};

/// A [`Fetch`] that has borrowed the caller's buffer, and hands it back with the result.
#[must_use = "dropping a fetch cancels it"]
#[derive(Debug)]
pub struct FetchInto<B> {
    fetch: Fetch,
    loan: Loan<B>,
}

/// The caller's buffer, with the fetched bytes at its start.
#[derive(Debug)]
pub struct Filled<B> {
    /// The buffer. Its length is unchanged. So are the bytes past `len`, unless the fetch started
    /// over and found a shorter generation.
    pub buffer: B,
    /// How many bytes were fetched.
    pub len: usize,
    /// What the owner says about the batch.
    pub meta: Meta,
}

/// A failed fetch into the caller's buffer.
pub struct Unfilled<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffer, perhaps partly overwritten. `None` if a read that cannot be cancelled may
    /// still write to it.
    pub buffer: Option<B>,
    /// In that case, the way to get it back later.
    pub loan: Option<Loan<B>>,
}

/// A buffer that a failed or cancelled fetch may still write to.
///
/// It comes back when the last read has ended. From an owner that is stopped or cut off, that can
/// take as long as the connection lasts, and after a close that leaks its reads it never does. If
/// this is dropped first, the transport drops the buffer.
pub struct Loan<B> {
    slot: Arc<Slot<Deferred<Buffers>>>,
    buffer: PhantomData<fn() -> B>,
}

impl<B: Send + 'static> Loan<B> {
    /// Lends the buffers that `list` finds in `owner`.
    pub(crate) fn begin<T: AsMut<[u8]> + 'static>(
        owner: B,
        list: fn(&mut B) -> &mut [T],
    ) -> (Self, Result<Destination>) {
        let slot = Arc::new(Slot::new());
        let loan = Self { slot: slot.clone(), buffer: PhantomData };
        (loan, Destination::new(owner, list, move |buffers| slot.set(buffers)))
    }
}

impl<B: 'static> Loan<B> {
    /// Whether nothing more will be written to the buffer.
    pub fn is_ready(&self) -> bool {
        self.slot.is_ready()
    }

    /// Blocks for at most `timeout`, and says whether nothing more will be written.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        if !self.is_ready() {
            self.slot.sleep(Instant::now().checked_add(timeout));
        }
        self.is_ready()
    }

    /// Like [`wait_timeout`](Self::wait_timeout), but wakes the context's waker instead of blocking.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.slot.add_waker(context.waker(), false);
        if self.is_ready() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The buffer, once, if it has come back.
    pub fn take(&self) -> Option<B> {
        self.take_filled().map(|(buffer, _)| buffer)
    }

    fn take_filled(&self) -> Option<(B, Option<usize>)> {
        let buffers = self.slot.take()?.into_inner();
        let len = buffers.filled;
        Some((buffers.into_inner()?, len))
    }
}

impl<B> Clone for Loan<B> {
    fn clone(&self) -> Self {
        Self { slot: self.slot.clone(), buffer: PhantomData }
    }
}

impl<B> fmt::Debug for Loan<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("ready", &self.slot.is_ready()).finish()
    }
}

impl<B: 'static> FetchInto<B> {
    pub(crate) fn new(fetch: Fetch, loan: Loan<B>) -> Self {
        Self { fetch, loan }
    }

    /// Cancels the fetch, as dropping it does, and gives the way to get the buffer back.
    pub fn cancel(self) -> Loan<B> {
        self.loan
    }

    /// See [`Fetch::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.fetch.is_ready()
    }

    /// See [`Fetch::wait_timeout`].
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.fetch.wait_timeout(timeout)
    }

    /// See [`Fetch::poll_ready`].
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.fetch.poll_ready(context)
    }

    /// Blocks until the fetch ends.
    pub fn wait(self) -> Result<Filled<B>, Unfilled<B>> {
        self.fetch.block(None);
        self.take()
    }

    fn take(&self) -> Result<Filled<B>, Unfilled<B>> {
        let lost = || {
            let message = "the backend did not fill the buffer, or has kept it; a backend that \
                           wraps another must pass on the request itself, and not a clone";
            Error::new(ErrorKind::Failed, message)
        };
        match (self.fetch.slot.take_result(), self.loan.take_filled()) {
            (Ok(batch), Some((buffer, Some(len)))) => {
                Ok(Filled { buffer, len, meta: batch.meta() })
            }
            (result, back) => Err(Unfilled {
                error: result.err().unwrap_or_else(lost),
                loan: back.is_none().then(|| self.loan.clone()),
                buffer: back.map(|(buffer, _)| buffer),
            }),
        }
    }
}

impl<B: 'static> Future for FetchInto<B> {
    type Output = Result<Filled<B>, Unfilled<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.fetch.poll_actively(context).map(|()| self.take())
    }
}

impl<B> fmt::Debug for Unfilled<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Unfilled<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Unfilled<B> {}

impl<B> From<Unfilled<B>> for Error {
    fn from(unfilled: Unfilled<B>) -> Self {
        unfilled.error
    }
}

impl<B> From<Unfilled<B>> for io::Error {
    fn from(unfilled: Unfilled<B>) -> Self {
        unfilled.error.into()
    }
}
