//! The libfabric NIC.

pub mod survey;
