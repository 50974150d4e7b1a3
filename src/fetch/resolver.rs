//! A backend's end of a future.

use std::sync::Arc;

use super::Slot;
use crate::error::{Error, ErrorKind, Result};
use crate::key::{Key, Rank};
use crate::memory::{Batch, Destination, Meta};

/// A backend's end of a [`Fetch`](crate::Fetch) or a [`Barrier`](crate::Barrier). Dropping it
/// unresolved fails that.
pub struct Resolver {
    pub(super) slot: Arc<Slot>,
    /// The owner and key that errors name. A barrier has none.
    pub(super) about: Option<(Rank, Key)>,
    pub(crate) destination: Option<Destination>,
}

impl Resolver {
    /// The caller's buffers, if it lent any, for a backend that writes to them itself. It then ends
    /// the fetch with [`resolve_in_place`](Self::resolve_in_place), or with an error.
    pub fn take_destination(&mut self) -> Option<Destination> {
        self.destination.take()
    }

    /// Ends the fetch with the selected bytes, which are copied to the caller's buffers if it lent
    /// any. An error is given the request's owner and key.
    pub fn resolve(mut self, result: Result<Batch>) {
        match (result, self.destination.take()) {
            (Ok(batch), Some(mut destination)) if batch.len() <= destination.len() => {
                let mut bytes = &batch[..];
                for buffer in destination.buffers(0..batch.len()) {
                    buffer.copy_from_slice(bytes.split_off(..buffer.len()).expect("they fit"));
                }
                self.resolve_in_place(destination, batch.len(), batch.meta());
            }
            (Ok(_), Some(destination)) => {
                drop(destination);
                self.set(Err(Error::new(ErrorKind::TooLarge, "the buffer is too small")));
            }
            (result, destination) => {
                drop(destination);
                self.set(result);
            }
        }
    }

    /// Ends a fetch whose first `len` bytes the backend has written to `destination`.
    pub fn resolve_in_place(mut self, mut destination: Destination, len: usize, meta: Meta) {
        destination.set_filled(len.min(destination.len()));
        drop(destination);
        self.set(Ok(Batch::default().with_meta(meta)));
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.about.as_ref().map(|(_, key)| key)
    }

    /// Ends the fetch, and gives back the caller's buffers as they are.
    #[inline(always)]
    pub(crate) fn set(&mut self, result: Result<Batch>) {
        self.destination = None;
        self.slot.set(result.map_err(|error| match &self.about {
            Some((owner, key)) => error.with_peer(*owner).with_key(key.clone()),
            None => error,
        }));
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        if !self.slot.is_ready() {
            self.set(Err(Error::new(ErrorKind::Failed, "the backend gave up the fetch")));
        }
    }
}
