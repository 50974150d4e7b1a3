//! Moves large serialized batches between the ranks of a parallel program.

mod key;
pub mod limits;

mod codec;
mod config;
mod error;

mod address;
mod memory;
mod request;
mod stats;

mod fetch;
mod transport;

mod layers;

mod nic;

mod host;
mod ofi;

mod backend;
mod bootstrap;

#[cfg(feature = "testing")]
pub mod testing;

pub use address::Address;
pub use backend::{open, register_backend};
pub use bootstrap::Bootstrap;
pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use fetch::{Fetch, FetchInto, Filled, Resolver, Unfilled};
pub use key::{Key, Rank};
pub use layers::*;
pub use memory::{Batch, BatchMut, BatchWriter, Meta};
pub use ofi::survey::*;
pub use request::{Options, Request, Span};
pub use stats::{Counters, Info, RailStats, Stats};
pub use transport::Transport;

/// Locks a mutex whose contents stay valid through a panic.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Bytes from the operating system's random source.
fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::Failed, format!("no random numbers: {error}")))?;
    Ok(bytes)
}
