//! Opening a transport by its backend's name.

mod address_file;
mod built_in;
mod routing;
mod wiring;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::built_in::BuiltIn;
use self::wiring::Kind;
use crate::bootstrap::Bootstrap;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::fork::ForkSafe;
use crate::transport::Transport;

type Opener = dyn Fn(Config, Bootstrap<'_>) -> Result<Arc<dyn Transport>> + Send + Sync;

static REGISTERED: ForkSafe<BTreeMap<String, Arc<Opener>>> = ForkSafe::new(BTreeMap::new());

/// Opens this rank's transport, with the backend that `config` names. Every rank of the job
/// calls it, and it returns when all have.
pub fn open(config: Config, bootstrap: Bootstrap<'_>) -> Result<Arc<dyn Transport>> {
    let opener = REGISTERED.lock().get(&config.backend).cloned();
    match opener {
        Some(opener) => opener(config, bootstrap),
        None => Ok(Arc::new(BuiltIn::open(config, bootstrap)?)),
    }
}

fn unknown(backend: &str) -> Error {
    let registered = REGISTERED.lock();
    let built_in = Kind::NAMES.into_iter().map(|(name, _)| name);
    let names: Vec<_> = built_in.chain(registered.keys().map(String::as_str)).collect();
    Error::invalid(format!("unknown backend {backend:?}; the backends are {}", names.join(", ")))
}

/// Offers a backend of your own to [`open`], under a name that is not yet taken.
pub fn register_backend(
    name: &str,
    opener: impl Fn(Config, Bootstrap<'_>) -> Result<Arc<dyn Transport>> + Send + Sync + 'static,
) -> Result<()> {
    let mut registered = REGISTERED.lock();
    if Kind::NAMES.iter().any(|(taken, _)| *taken == name) || registered.contains_key(name) {
        return Err(Error::invalid(format!("there is already a backend called {name:?}")));
    }
    registered.insert(name.into(), Arc::new(opener));
    Ok(())
}
