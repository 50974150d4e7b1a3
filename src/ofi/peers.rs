//! The address vector, and each peer's share of the transmit queue.

use rustc_hash::FxHashMap;

use super::calls::{Endpoint, Errno};
use super::names;
use super::providers::Provider;
use crate::error::{Error, ErrorKind, Result};
use crate::nic::Handle;

pub(super) struct AddressEntry {
    /// Its `fi_addr_t`.
    pub address: u64,
    pub sends: usize,
    /// The length of those sends.
    pub unsent_bytes: usize,
    pub reads: usize,
    /// Packets injected since a send to it last completed.
    pub injected: usize,
    insertions: usize,
    name: Vec<u8>,
}

impl AddressEntry {
    pub fn is_idle(&self) -> bool {
        self.sends == 0 && self.reads == 0
    }
}

/// A limit on one kind of operation.
pub(super) struct Budget {
    pub total: usize,
    pub per_peer: usize,
    pub used: usize,
}

impl Budget {
    pub fn new(total: usize, per_peer: usize) -> Self {
        Self { total: total.max(1), per_peer: per_peer.min(total / 4).max(1), used: 0 }
    }

    /// Whether a peer that has `held` may start another. Half the budget goes only to peers that
    /// hold nothing, so it takes that many stuck peers to stop a healthy one.
    pub fn admits(&self, held: usize) -> bool {
        match held {
            0 => self.used < self.total,
            _ => held < self.per_peer && self.used < self.total / 2,
        }
    }
}

/// Each name is in the provider's vector once, however often it was inserted here.
#[derive(Default)]
pub(super) struct Peers {
    by_handle: FxHashMap<Handle, AddressEntry>,
    by_name: FxHashMap<Vec<u8>, Handle>,
    handles_made: u64,
}

impl Peers {
    pub fn get(&mut self, handle: Handle) -> Option<&mut AddressEntry> {
        self.by_handle.get_mut(&handle)
    }

    pub fn unsent_bytes(&self, handle: Handle) -> usize {
        self.by_handle.get(&handle).map_or(0, |peer| peer.unsent_bytes)
    }

    pub fn insert(
        &mut self,
        endpoint: &mut impl Endpoint,
        provider: &Provider,
        name: &[u8],
    ) -> Result<Handle> {
        if let Some(&handle) = self.by_name.get(name) {
            self.by_handle.entry(handle).and_modify(|peer| peer.insertions += 1);
            return Ok(handle);
        }
        if !names::is_well_formed(provider.naming, name, &endpoint.attributes().name) {
            let message = format!("the peer's endpoint name is not one of {}'s", provider.name);
            return Err(Error::invalid(message));
        }
        // SAFETY: the name was just checked.
        let address = unsafe { endpoint.av_insert(name) }.map_err(|error| {
            let (name, count) = (provider.name, self.by_name.len());
            let full = |whose| {
                let limit = super::shm::MAX_PEERS;
                format!(
                    "{whose} has had {limit} peers, departed ones included, which is the limit of \
                     {name}; the default backend has no such limit"
                )
            };
            let message = match error {
                Errno::GONE => return Error::new(ErrorKind::PeerLost, "the peer has shut down"),
                Errno::PEER_IS_FULL => full("it"),
                Errno::FULL => full("this rank"),
                _ => format!("{name} has {count} peers on this rank, and refused another: {error}"),
            };
            Error::new(ErrorKind::Limit, message)
        })?;
        self.handles_made += 1;
        let handle = Handle(self.handles_made);
        let peer = AddressEntry {
            address,
            sends: 0,
            unsent_bytes: 0,
            reads: 0,
            injected: 0,
            insertions: 1,
            name: name.into(),
        };
        self.by_handle.insert(handle, peer);
        self.by_name.insert(name.into(), handle);
        Ok(handle)
    }

    /// Applies `change`, then forgets the peer if neither the engine nor an operation needs it.
    pub fn update(
        &mut self,
        endpoint: &mut impl Endpoint,
        provider: &Provider,
        handle: Handle,
        change: impl FnOnce(&mut AddressEntry),
    ) {
        let Some(peer) = self.by_handle.get_mut(&handle) else { return };
        change(peer);
        if peer.insertions == 0 && peer.is_idle() && provider.removes_peers {
            // SAFETY: the address is in the vector, and the peer is idle.
            if let Err(error) = unsafe { endpoint.av_remove(peer.address) } {
                crate::log_later!(Debug, "fi_av_remove failed: {error}");
            }
            self.by_name.remove(&peer.name);
            self.by_handle.remove(&handle);
        }
    }

    pub fn remove(&mut self, endpoint: &mut impl Endpoint, provider: &Provider, handle: Handle) {
        self.update(endpoint, provider, handle, |peer| {
            peer.insertions = peer.insertions.saturating_sub(1);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stuck_peers_leave_room_until_half_the_budget_is_one_each() {
        let mut budget = Budget::new(128, 64);
        let mut stuck = 0;
        while budget.admits(0) {
            let held = (0..).take_while(|&held| {
                budget.admits(held) && {
                    budget.used += 1;
                    true
                }
            });
            assert!(held.count() <= 32);
            stuck += 1;
        }
        assert_eq!((stuck, budget.used), (2 + 64, 128));
    }
}
