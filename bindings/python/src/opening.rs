//! Opening a transport on a thread of its own, so that the caller's can answer Ctrl-C.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use batch_transport::{Bootstrap, Config, Error, ErrorKind, Rank, Result, Transport};
use pyo3::prelude::*;

use crate::arguments;
use crate::errors::{OrRaise, invalid};
use crate::lock;
use crate::waiting::block;

/// A rank that waits in a directory looks up at least once a second, unless its file system hangs.
const LEAVING: Duration = Duration::from_secs(2);

/// Starts a thread, and gives what it sends.
pub fn in_background<T: Send + 'static>(
    name: &str,
    work: impl FnOnce(Sender<T>) + Send + 'static,
) -> PyResult<Messages<T>> {
    let (sender, receiver) = channel();
    std::thread::Builder::new().name(name.into()).spawn(move || work(sender))?;
    Ok(Messages(Mutex::new(receiver)))
}

pub struct Messages<T>(Mutex<Receiver<T>>);

impl<T: Send> Messages<T> {
    pub fn next(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<T> {
        let received = block(py, timeout, |slice| match lock(&self.0).recv_timeout(slice) {
            Err(RecvTimeoutError::Timeout) => None,
            received => Some(received),
        });
        received?.map_err(|_| Error::new(ErrorKind::Failed, "a thread has panicked")).or_raise(py)
    }
}

/// A [`Bootstrap`] cannot move between threads, so this says which to make.
enum Meeting {
    Automatic,
    Launcher,
    Directory(PathBuf, Option<(Rank, u32)>),
    AllGather(Rank, u32),
    Manual(Rank, Option<u32>),
}

enum Event {
    Gather(Vec<u8>),
    Opened(Result<Arc<dyn Transport>>),
}

type Gathered = Vec<Vec<u8>>;

impl Meeting {
    fn bootstrap<'a>(
        self,
        events: &'a Sender<Event>,
        answers: &'a Receiver<Gathered>,
    ) -> Result<Bootstrap<'a>> {
        Ok(match self {
            Self::Automatic => Bootstrap::from_launcher()?
                .unwrap_or_else(|| Bootstrap::in_process(1).remove(0).into()),
            Self::Launcher => Bootstrap::from_launcher()?.ok_or_else(|| {
                let message = "no launcher started this process; use mpirun or `srun --mpi=pmix`";
                Error::new(ErrorKind::Bootstrap, message)
            })?,
            Self::Directory(path, None) => Bootstrap::directory_from_env(path)?,
            Self::Directory(path, Some((rank, ranks))) => Bootstrap::directory(path, rank, ranks),
            Self::Manual(rank, None) => Bootstrap::manual(rank),
            Self::Manual(rank, Some(ranks)) => Bootstrap::manual_in_job(rank, ranks),
            Self::AllGather(rank, ranks) => Bootstrap::all_gather(rank, ranks, |mine| {
                let asked = events.send(Event::Gather(mine.to_vec())).ok();
                asked.and_then(|()| answers.recv().ok()).ok_or("the caller has given up")
            }),
        })
    }
}

fn config(settings: &[(String, String)]) -> Result<Config> {
    let mut config = Config::from_env()?;
    settings.iter().try_for_each(|(name, value)| config.set(name, value)).map(|()| config)
}

/// In seconds. Opening reports a bad setting.
#[pyfunction]
pub fn bootstrap_timeout(settings: Vec<(String, String)>) -> f64 {
    config(&settings).unwrap_or_default().bootstrap_timeout.as_secs_f64()
}

fn open(settings: &[(String, String)], mut bootstrap: Bootstrap<'_>) -> Result<Arc<dyn Transport>> {
    match config(settings) {
        Ok(config) => batch_transport::open(config, bootstrap),
        Err(error) => {
            // The other ranks hear why, where they would have waited for this one.
            let _ = bootstrap.exchange(Err(error.clone()), Config::default().bootstrap_timeout);
            Err(error)
        }
    }
}

/// An `open` under way. If this is dropped, its thread closes whatever it goes on to open.
#[pyclass(frozen, module = "batch_transport._native")]
pub struct Opening {
    events: Messages<Event>,
    answers: Sender<Gathered>,
    cancelled: Arc<AtomicBool>,
    is_in_directory: bool,
    pub opened: Mutex<Option<Arc<dyn Transport>>>,
}

#[pymethods]
impl Opening {
    #[new]
    fn new(
        py: Python<'_>,
        settings: Vec<(String, String)>,
        kind: &str,
        rank: Option<&Bound<'_, PyAny>>,
        ranks: Option<&Bound<'_, PyAny>>,
        path: Option<PathBuf>,
        job: Option<String>,
    ) -> PyResult<Self> {
        let rank = rank.map(arguments::rank).transpose()?;
        let ranks = ranks.map(|ranks| arguments::whole("ranks", ranks)).transpose()?;
        let meeting = match (kind, rank, ranks, path) {
            ("automatic", ..) => Meeting::Automatic,
            ("launcher", ..) => Meeting::Launcher,
            ("directory", rank, ranks, Some(path)) if rank.is_some() == ranks.is_some() => {
                Meeting::Directory(path, rank.zip(ranks))
            }
            ("all_gather", Some(rank), Some(ranks), _) => Meeting::AllGather(rank, ranks),
            ("manual", Some(rank), ranks, _) => Meeting::Manual(rank, ranks),
            _ => return Err(invalid(py, format!("the {kind} bootstrap lacks `rank` or `ranks`"))),
        };
        let is_in_directory = matches!(meeting, Meeting::Directory(..));
        let (answers, answered) = channel();
        let cancelled = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&cancelled);
        let events = in_background("bt-open", move |events| {
            let opened = meeting.bootstrap(&events, &answered).and_then(|bootstrap| {
                let bootstrap = bootstrap.cancel_on(flag);
                match job {
                    Some(name) => open(&settings, bootstrap.job(name)),
                    None => open(&settings, bootstrap),
                }
            });
            let _ = events.send(Event::Opened(opened));
        })?;
        Ok(Self { events, answers, cancelled, is_in_directory, opened: Mutex::new(None) })
    }

    /// Stops the `open`. It waits for the rank to leave its directory, where it would otherwise be
    /// a rival to a retry, or leave its files behind if the process exits.
    fn cancel(&self, py: Python<'_>) {
        self.cancelled.store(true, Relaxed);
        if self.is_in_directory {
            py.detach(|| drop(lock(&self.events.0).recv_timeout(LEAVING)));
        }
    }

    /// Blocks for bytes to all-gather and `answer` with. `None` says that the transport is open.
    fn next(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        match self.events.next(py, None)? {
            Event::Gather(mine) => Ok(Some(mine)),
            Event::Opened(opened) => {
                *lock(&self.opened) = Some(opened.or_raise(py)?);
                Ok(None)
            }
        }
    }

    fn answer(&self, all: Gathered) {
        // If the thread has gone, `next` says so.
        let _ = self.answers.send(all);
    }
}
