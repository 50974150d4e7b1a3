//! The checks that every backend passes: the contract of [`Transport`], its requests and layers.
//!
//! Each case is one program that every rank runs, fetching from the next rank in a ring. The ranks
//! are threads of this process ([`Suite::new`], [`Suite::with_factory`]) or the processes of a job
//! ([`Suite::join`]). [`conformance_tests!`](crate::conformance_tests) makes each case a test.
//!
//! ```
//! use batch_transport::Config;
//! use batch_transport::testing::conformance::{Path, Suite};
//!
//! let suite = Suite::new(Config { backend: "local".into(), ..Config::default() });
//! suite.expect_path(Path::SameHost).run("a_missing_batch_differs_from_an_empty_one")?;
//! # Ok::<(), batch_transport::Error>(())
//! ```

mod cases;
mod control;
mod job;

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use self::cases::{CASES, Case, Setup};
use self::control::Control;
use self::job::Job;
use crate::{Bootstrap, Config, Error, ErrorKind, Result, Transport, lock};

/// The ranks of a suite in one process: the fewest with which a rank's reader is not its owner.
const RANKS: u32 = 3;
/// A case that takes this long has hung.
const HUNG: Duration = Duration::from_secs(120);

type Ranks = Vec<Arc<dyn Transport>>;
type Factory = dyn Fn(&Config, u32) -> Result<Ranks> + Send + Sync;

/// The way that bytes from other ranks must come, according to [`Transport::stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Through a libfabric provider.
    Fabric,
    /// Through the socket backend.
    Socket,
    /// Shared or copied on one host.
    SameHost,
}

/// The names of the cases, for [`Suite::run`].
pub fn cases() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|case| case.name)
}

/// A backend to check, and the way to open its ranks.
pub struct Suite {
    config: Config,
    factory: Option<Box<Factory>>,
    /// The link to the other processes, if this process is one rank of a job.
    joined: Option<Arc<Control>>,
    path: Option<Path>,
    /// Ranks that earlier cases left clean. Opening them can take seconds.
    open: Mutex<Ranks>,
}

impl Suite {
    /// Checks the backend that `config` names, with three ranks in this process.
    pub fn new(config: Config) -> Self {
        // Several transports are open at a time, so they cannot all have one port.
        let config = Config { port: 0, last_port: None, ..config };
        Self { config, factory: None, joined: None, path: None, open: Mutex::default() }
    }

    /// Checks the ranks that `factory` opens in this process. It takes `config` as a case has
    /// adjusted it and a number of ranks, and returns a connected job in rank order.
    pub fn with_factory(
        config: Config,
        factory: impl Fn(&Config, u32) -> Result<Vec<Arc<dyn Transport>>> + Send + Sync + 'static,
    ) -> Self {
        Self { factory: Some(Box::new(factory)), ..Self::new(config) }
    }

    /// Checks the backend that `config` names, as one rank of a job of two or more. Every rank
    /// runs the same cases in the same order, and then calls [`finish`](Self::finish).
    pub fn join(config: Config, bootstrap: Bootstrap<'_>) -> Result<Self> {
        if bootstrap.ranks().is_none_or(|ranks| ranks < 2) {
            return Err(Error::invalid("the conformance suite needs a job of two or more ranks"));
        }
        let control = Control::new(crate::open(config.clone(), bootstrap)?);
        Ok(Self { joined: Some(control), ..Self::new(config) })
    }

    /// Fails a case in which bytes from another rank came any other way.
    #[must_use]
    pub fn expect_path(self, path: Path) -> Self {
        Self { path: Some(path), ..self }
    }

    /// Runs one of the [`cases`](cases()). The error names the ranks on which it failed, and why.
    pub fn run(&self, name: &str) -> Result<()> {
        let case = CASES.iter().find(|case| case.name == name);
        let case = case.ok_or_else(|| Error::invalid(format!("there is no case {name:?}")))?;
        if case.setup != Setup::Shared {
            return self.run_on(case, Ranks::new()).map(drop);
        }
        let mut open = lock(&self.open);
        *open = self.run_on(case, std::mem::take(&mut open))?;
        Ok(())
    }

    /// Closes what is still open, and in a job waits for the other ranks to do so too.
    pub fn finish(self) -> Result<()> {
        drop(self.open);
        self.joined.map_or(Ok(()), |control| control.transport.shutdown())
    }

    /// Runs `case` on this process's ranks, opening them if there are none, and gives them back.
    fn run_on(&self, case: &'static Case, mut ranks: Ranks) -> Result<Ranks> {
        let config = case.setup.adjust(&self.config);
        if let Some(factory) = self.factory.as_ref().filter(|_| ranks.is_empty()) {
            ranks = factory(&config, RANKS)?;
            if !ranks.iter().map(|transport| transport.rank().0).eq(0..RANKS) {
                return Err(Error::invalid(format!(
                    "the factory must give {RANKS} ranks in order"
                )));
            }
        }
        let controls = match &self.joined {
            Some(control) => vec![control.clone()],
            None => Control::in_process()?,
        };
        let mut ranks = ranks.into_iter();
        let outcomes = controls.iter().map(|control| {
            let job = Job::new(control.clone(), ranks.next(), config.clone(), self.path);
            let (sender, outcome) = mpsc::channel();
            thread::spawn(move || _ = sender.send(job.run(case)));
            outcome
        });
        let outcomes: Vec<_> = outcomes.collect();
        let deadline = Instant::now() + HUNG;
        let outcomes = outcomes.into_iter().map(|outcome| {
            let left = deadline.saturating_duration_since(Instant::now());
            outcome.recv_timeout(left).unwrap_or_else(|_| {
                controls.iter().for_each(|control| control.abandon());
                Err(Error::new(ErrorKind::Timeout, format!("the case hung for {HUNG:?}")))
            })
        });
        // Every rank is awaited, since they need each other's controls to the end.
        let outcomes: Vec<_> = outcomes.collect();
        outcomes.into_iter().filter_map(Result::transpose).collect()
    }
}

/// Makes each conformance case a `#[test]` in the current module, given an expression for a
/// [`Suite`](crate::testing::conformance::Suite).
///
/// ```
/// mod local {
///     use batch_transport::Config;
///     use batch_transport::testing::conformance::Suite;
///
///     batch_transport::conformance_tests!(Suite::new(Config {
///         backend: "local".into(),
///         ..Config::default()
///     }));
/// }
/// ```
#[macro_export]
macro_rules! conformance_tests {
    (@each ($suite:expr) $($module:ident::$name:ident: $setup:ident,)*) => {
        #[cfg(test)]
        static SUITE: ::std::sync::LazyLock<$crate::testing::conformance::Suite> =
            ::std::sync::LazyLock::new(|| $suite);
        $(
            #[test]
            fn $name() {
                SUITE.run(stringify!($name)).unwrap();
            }
        )*
    };
    ($suite:expr) => {
        $crate::conformance_cases!($crate::conformance_tests, @each ($suite));
    };
}
