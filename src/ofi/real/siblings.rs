//! shm endpoints that share a process.
//!
//! One that accepts a sibling's connection uses the sibling's own mapping, and never forgets it.
//! Closing either would leave the other a dangling pointer. So endpoints that have met close
//! together, after the last of them, and the name of one that has closed is refused.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::fork::ForkSafe;
use crate::ofi::calls::{Call, Errno};
use crate::ofi::shm;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Alone,
    Met,
    Closed,
}

struct Siblings {
    by_name: BTreeMap<Vec<u8>, State>,
    /// Endpoints that are no longer polled, and wait to be closed.
    parked: Vec<Box<dyn Send>>,
}

static SIBLINGS: ForkSafe<Siblings> =
    ForkSafe::new(Siblings { by_name: BTreeMap::new(), parked: Vec::new() });

/// One open shm endpoint's place in the table.
pub(super) struct Sibling(Vec<u8>);

impl Sibling {
    pub fn new(name: &[u8]) -> Result<Self> {
        shm::create_peer_list(name)
            .map_err(|error| Error::os("create a file in /dev/shm", error))?;
        SIBLINGS.lock().by_name.insert(name.into(), State::Alone);
        Ok(Self(name.into()))
    }

    /// Called before `name`, of any process, goes into this endpoint's address vector. Returns
    /// what to put before the name.
    ///
    /// An endpoint that connects to a sibling by its own name skips part of the set-up, and
    /// crashes on the sibling's first long message. With a slash, it maps the same file as it
    /// would another process's.
    pub fn meet(&self, name: &[u8]) -> Call<&'static str> {
        shm::claim_places(&self.0, name)?;
        let by_name = &mut SIBLINGS.lock().by_name;
        match by_name.get(name) {
            None => Ok(""),
            Some(State::Closed) => Err(Errno::GONE),
            Some(_) => {
                by_name.extend([name, &self.0].map(|name| (name.into(), State::Met)));
                Ok("/")
            }
        }
    }

    /// Drops `endpoint`, now or when no sibling can reach its memory.
    pub fn close(self, endpoint: Box<dyn Send>) {
        shm::unlink(&self.0);
        let mut siblings = SIBLINGS.lock();
        if siblings.by_name.insert(self.0, State::Closed) == Some(State::Met) {
            siblings.parked.push(endpoint);
        }
        if !siblings.by_name.values().any(|&state| state == State::Met) {
            siblings.parked.clear();
        }
    }
}
