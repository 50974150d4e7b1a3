//! Settings, and their spelling in the environment.

use std::time::Duration;

use crate::cpus::Cpus;
use crate::error::{Error, Result};
use crate::limits::{MAX_CHUNK_LEN, MAX_RAILS};

const PREFIX: &str = "BATCH_TRANSPORT_";
const NAMES: &str = "backend, provider, interface, port, chunk, window, timeout, lease, \
                     bootstrap_timeout, pool_idle, max_held, cpus";
const MAX_WINDOW: u32 = 256;
const SHORTEST_TERM: Duration = Duration::from_millis(10);
const LONGEST_TERM: Duration = Duration::from_secs(365 * 24 * 3600);

/// The settings of one transport. The defaults are meant for production.
///
/// ```
/// use batch_transport::Config;
///
/// let config = Config { provider: "tcp".into(), ..Config::from_env()? };
/// # Ok::<(), batch_transport::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// `auto`, `fabric`, `host`, `local`, or a name given to
    /// [`register_backend`](crate::register_backend).
    pub backend: String,
    /// `auto`, `tcp`, `shm`, `verbs`, `efa`, `cxi`, or a full name such as `tcp;ofi_rxm`.
    /// With a provider named, every byte from another rank goes through it.
    pub provider: String,
    /// The network interfaces or RDMA devices to use, one rail each. Empty chooses automatically.
    pub interface: Vec<String>,
    /// The port to listen on, for providers that have ports. 0 takes a free one.
    pub port: u16,
    /// The length of each read of this rank's batches. `None` takes the provider's tuned value.
    pub chunk: Option<u64>,
    /// Reads in flight per owner and rail. `None` follows the provider and the round-trip time.
    pub window: Option<u32>,
    /// How long a fetch may go without progress, and a peer without answering.
    pub timeout: Duration,
    /// How long this rank keeps a batch pinned for a silent reader.
    pub lease: Duration,
    /// How long a bootstrap waits for the other ranks.
    pub bootstrap_timeout: Duration,
    /// How long an unused receive buffer stays in the pool.
    pub pool_idle: Duration,
    /// How many bytes may be held for one unresponsive peer before work for it is refused.
    pub max_held: u64,
    /// Where the library's threads run: `auto`, `inherit` for wherever the opening thread may, or
    /// a list such as `0-3,8`.
    pub cpus: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: "auto".into(),
            provider: "auto".into(),
            interface: Vec::new(),
            port: 0,
            chunk: None,
            window: None,
            timeout: Duration::from_secs(30),
            lease: Duration::from_secs(10),
            bootstrap_timeout: Duration::from_secs(120),
            pool_idle: Duration::from_secs(5),
            max_held: 16 << 30,
            cpus: "auto".into(),
        }
    }
}

impl Config {
    /// The defaults, with each `BATCH_TRANSPORT_<FIELD>` variable applied. An empty variable
    /// counts as unset, and an unknown one is an error.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        for (variable, value) in std::env::vars_os() {
            let (variable, value) = (variable.to_string_lossy(), value.to_string_lossy());
            // The loader of libfabric and the directory bootstrap read these two themselves.
            if let Some(name) = variable.strip_prefix(PREFIX)
                && !["LIBFABRIC", "JOB"].contains(&name)
                && !value.trim().is_empty()
            {
                config
                    .set(&name.to_lowercase(), &value)
                    .map_err(|error| Error::invalid(format!("{variable}: {error}")))?;
            }
        }
        Ok(config)
    }

    /// Sets the field called `name` from text. Sizes may have units (`4MiB`). Times are seconds,
    /// or have units (`500ms`). Interfaces are separated by commas.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        let bad = |want: &str| Error::invalid(format!("{name} must be {want}, not {value:?}"));
        let size = || parse_size::parse_size(value).map_err(|_| bad("a size such as 4MiB"));
        let time = || parse_time(value).ok_or_else(|| bad("a time such as 30 or 500ms"));
        let mut next = self.clone();
        match name {
            "backend" => next.backend = value.into(),
            "provider" => next.provider = value.into(),
            "interface" => {
                let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
                next.interface = names.map(String::from).collect();
            }
            "port" => next.port = value.parse().map_err(|_| bad("a number up to 65535"))?,
            "chunk" => next.chunk = Some(size()?),
            "window" => next.window = Some(value.parse().map_err(|_| bad("a whole number"))?),
            "timeout" => next.timeout = time()?,
            "lease" => next.lease = time()?,
            "bootstrap_timeout" => next.bootstrap_timeout = time()?,
            "pool_idle" => next.pool_idle = time()?,
            "max_held" => next.max_held = size()?,
            "cpus" => next.cpus = value.into(),
            "job" => {
                let message = "job is no setting; give the name to the directory bootstrap";
                return Err(Error::invalid(message));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "unknown setting {name:?}; the settings are {NAMES}"
                )));
            }
        }
        next.check()?;
        *self = next;
        Ok(())
    }

    /// Refuses values outside their range.
    pub(crate) fn check(&self) -> Result<()> {
        let require = |holds: bool, rule: String| holds.then_some(()).ok_or(Error::invalid(rule));
        require(
            self.chunk.is_none_or(|chunk| (1..=MAX_CHUNK_LEN).contains(&chunk)),
            "chunk must be between 1 byte and 1 GiB".into(),
        )?;
        require(
            self.window.is_none_or(|window| (1..=MAX_WINDOW).contains(&window)),
            format!("window must be between 1 and {MAX_WINDOW}"),
        )?;
        require(
            self.interface.len() <= MAX_RAILS,
            format!("interface may name at most {MAX_RAILS} interfaces"),
        )?;
        require(
            ["auto", "inherit"].contains(&&*self.cpus) || self.cpus.parse::<Cpus>().is_ok(),
            format!("cpus must be auto, inherit or a list such as 0-3,8, not {:?}", self.cpus),
        )?;
        let terms = [
            ("timeout", self.timeout),
            ("lease", self.lease),
            ("bootstrap_timeout", self.bootstrap_timeout),
        ];
        terms.into_iter().try_for_each(|(name, term)| {
            let holds = (SHORTEST_TERM..=LONGEST_TERM).contains(&term);
            require(holds, format!("{name} must be between 10 ms and a year"))
        })
    }
}

fn parse_time(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // humantime panics on a sum just past 2^64 seconds, which takes more characters to write.
        Err(_) if text.len() > 24 => None,
        Err(_) => humantime::parse_duration(text).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_with_units_and_stray_spaces() {
        let mut config = Config::default();
        config.set("chunk", " 4MiB\r").unwrap();
        config.set("timeout", "1.5").unwrap();
        config.set("lease", "250ms").unwrap();
        config.set("interface", "eth0, eth1,").unwrap();
        assert_eq!(config.chunk, Some(4 << 20));
        assert_eq!(config.timeout, Duration::from_millis(1500));
        assert_eq!(config.lease, Duration::from_millis(250));
        assert_eq!(config.interface, ["eth0", "eth1"]);
    }

    #[test]
    fn a_bad_setting_is_named_and_changes_nothing() {
        let mut config = Config::default();
        let cases = [
            ("chunk", "0"),
            ("chunk", "2GiB"),
            ("timeout", "-1"),
            ("lease", "nan"),
            ("chnk", "1"),
            ("cpus", "all"),
        ];
        for (name, value) in cases {
            let error = config.set(name, value).unwrap_err();
            assert!(error.message().contains(name), "{error}");
        }
        assert_eq!(config, Config::default());
    }
}
