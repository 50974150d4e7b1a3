//! The library's promises, between real processes that are stopped, killed and restarted.
//!
//! `BT_TEST_PROVIDER` names the provider. Parts of a test's name say where it applies:
//!
//! | Part | Meaning |
//! |---|---|
//! | `::host`, `::socket` | uses no provider, so one run is enough |
//! | `connections::` | needs TCP: the socket backend, `tcp` or `tcp;ofi_rxm` |
//! | `footprint::` | measures memory or processor time, which a sanitizer changes |

#[path = "../support/mod.rs"]
mod support;

mod abandoned;
mod callbacks;
mod connections;
mod footprint;
mod forks;
mod guest;
mod logs;
mod owner_faults;
mod reader_faults;
mod refusals;
mod relays;
mod reports;
mod serving;
mod waits;
