//! The libfabric NIC, in two levels.
//!
//! [`calls`] mirrors the libfabric calls that we make, and `real` implements them over the
//! library. [`FabricNic`] holds all the logic on top. It uses no clock, thread or global state, so
//! it also runs over a simulated provider.
#![allow(unsafe_code)]

pub(crate) mod calls;
pub(crate) mod providers;

mod keys;
pub(crate) mod memlock;
mod names;
mod operations;
mod packets;
mod peers;
mod registry;

mod nic;

mod real;

mod choose;
mod devices;
mod fabric;
mod rdma;
mod share;
mod shm;
mod surroundings;
pub mod survey;

#[cfg(test)]
mod tests;

pub(crate) use choose::{bars_rdma, open};
pub(crate) use fabric::Fabric;
pub(crate) use nic::FabricNic;
pub(crate) use providers::{check_compatible, mix_efa_fabrics};
pub(crate) use surroundings::Surroundings;
