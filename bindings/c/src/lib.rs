//! The C interface of `batch-transport`. cbindgen makes `include/batch_transport.h` from it, so
//! the documentation of public items is written for C.
//!
//! Handles and results cross as `Option<&T>`, `Option<&mut T>` and `Option<Box<T>>`, which are
//! nullable pointers in C. The caller's side of every `unsafe` function is the header's preamble,
//! in `cbindgen.toml`, which the safety comments here call "the contract".
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

// The header lists functions in this order.
mod status;

mod args;
mod callback;
/// cbindgen:ignore
mod fork;
mod memory;
/// cbindgen:ignore
mod sized;

mod open;
mod transport;

mod request;

mod publish;

mod keys;

mod batch;
mod fetch;
mod future;
mod wait_any;

mod device;

mod layers;
mod report;

mod pending;

mod logging;

/// cbindgen:ignore
mod first_abi;

pub use self::{
    args::*, batch::*, callback::*, device::*, fetch::*, future::*, keys::*, layers::*, logging::*,
    memory::*, open::*, pending::*, publish::*, report::*, request::*, status::*, transport::*,
    wait_any::*,
};
