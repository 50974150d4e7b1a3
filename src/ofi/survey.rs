//! What this host offers.

use super::choose::{choose, open_provider};
use super::devices::Search;
use super::providers::{Medium, Provider};
use super::real::{Starting, library, memlock_limit, version};
use crate::config::Config;
use crate::error::Result;

/// What libfabric offers on this host, from [`survey`].
#[derive(Clone, Debug)]
pub struct Survey {
    /// The library, or why it cannot be loaded.
    pub library: Result<Library>,
    /// Every provider that this crate knows, the best first. Empty without a library.
    pub providers: Vec<ProviderSurvey>,
    /// The full name of the provider that [`open`](crate::open) would use, if any.
    pub choice: Option<String>,
    /// Why that one, or why none.
    pub reason: String,
    /// The limit on locked memory in bytes, or `None` if there is no limit.
    pub memlock: Option<u64>,
}

/// The libfabric that this process loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    /// Its file.
    pub path: String,
    /// Its version, such as `2.6`.
    pub version: String,
}

/// One provider on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderSurvey {
    /// The provider's name, as [`Config::provider`] takes it.
    pub name: String,
    /// The interfaces or devices that it offers.
    pub devices: Vec<String>,
    /// Why it cannot be used, or `None` if it can.
    pub unavailable: Option<String>,
}

/// Reports on libfabric and its providers, and which one `config` selects.
///
/// Each provider is opened briefly, to see that it works. tcp listens only on loopback for this,
/// unless `config` names an interface.
pub fn survey(config: &Config) -> Survey {
    let memlock = memlock_limit();
    let (_starting, library) = match Starting::begin().and_then(|it| Ok((it, library()?))) {
        Ok(started) => started,
        Err(error) => {
            let (providers, reason) = (Vec::new(), error.to_string());
            return Survey { library: Err(error), providers, choice: None, reason, memlock };
        }
    };
    let version @ (major, minor) = version(library);
    let try_open = |provider: &Provider, wanted: &[String]| {
        let loopback = ["lo".into()];
        let default = provider.medium == Medium::Sockets && wanted.is_empty();
        open_provider(library, provider, if default { &loopback } else { wanted }, 0)
    };
    let describe = |provider: Provider| {
        let devices = Search { library, provider: &provider, port: 0 }.devices(&[]);
        ProviderSurvey {
            name: provider.alias.into(),
            devices: devices.into_iter().flatten().map(|device| device.name).collect(),
            unavailable: try_open(&provider, &[]).err().map(|error| error.to_string()),
        }
    };
    let providers = Provider::table(version).map(describe).into();
    let (choice, reason) = match choose(config, version, |row| try_open(row, &config.interface)) {
        Ok((fabric, reason)) => (Some(fabric.address.provider), reason + &fabric.reason),
        Err(error) => (None, error.to_string()),
    };
    let path = library.path.display().to_string();
    let library = Ok(Library { path, version: format!("{major}.{minor}") });
    Survey { library, providers, choice, reason, memlock }
}
