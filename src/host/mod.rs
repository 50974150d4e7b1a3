//! The same-host NIC.
