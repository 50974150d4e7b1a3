//! A fetch into the caller's buffer.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use super::Fetch;
use crate::error::{Error, ErrorKind};
use crate::memory::Meta;

/// A [`Fetch`] that owns the caller's buffer, and hands it back with the result.
#[must_use = "dropping a fetch cancels it"]
#[derive(Debug)]
pub struct FetchInto<B> {
    fetch: Fetch,
    buffer: PhantomData<fn() -> B>,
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
    /// still write to it: the transport then drops it when that read ends.
    pub buffer: Option<B>,
}

impl<B: 'static> FetchInto<B> {
    pub(crate) fn new(fetch: Fetch) -> Self {
        Self { fetch, buffer: PhantomData }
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
        let target = self.fetch.slot.take_target();
        let len = target.as_ref().map_or(0, |target| target.filled);
        match (self.fetch.slot.take(), target.and_then(|target| target.into_inner())) {
            (Ok(batch), Some(buffer)) => Ok(Filled { buffer, len, meta: batch.meta() }),
            (Err(error), buffer) => Err(Unfilled { error, buffer }),
            (Ok(_), None) => {
                let error = Error::new(ErrorKind::Failed, "the backend lost the buffer");
                Err(Unfilled { error, buffer: None })
            }
        }
    }
}

impl<B: 'static> Future for FetchInto<B> {
    type Output = Result<Filled<B>, Unfilled<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.fetch.poll_with(context, true).map(|()| self.take())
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
