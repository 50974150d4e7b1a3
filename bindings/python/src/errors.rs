//! The library's errors as the exceptions of `package/batch_transport/_errors.py`.

use batch_transport::{Error, ErrorKind};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::{process, report};

static CLASSES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

/// Runs when the module loads, since nothing can be imported while the interpreter ends.
pub fn import(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    let import = || py.import("batch_transport._errors").map(Bound::unbind);
    Ok(CLASSES.get_or_try_init(py, import)?.bind(py))
}

fn class_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::Timeout => "FetchTimeoutError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::UnknownRank => "UnknownRankError",
        ErrorKind::Changed => "ChangedError",
        ErrorKind::OutOfRange => "OutOfRangeError",
        ErrorKind::TooLarge => "TooLargeError",
        ErrorKind::Checksum => "ChecksumError",
        ErrorKind::Closing => "ClosingError",
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::Incompatible => "IncompatibleError",
        ErrorKind::Bootstrap => "BootstrapError",
        ErrorKind::Protocol => "ProtocolError",
        _ => "Error",
    }
}

fn instance<'py>(py: Python<'py>, class: &str, message: &str) -> PyResult<Bound<'py, PyAny>> {
    import(py)?.getattr(class)?.call1((message,))
}

/// An exception of one of our classes.
pub fn named(py: Python<'_>, class: &str, message: &str) -> PyErr {
    instance(py, class, message).map_or_else(|failure| failure, PyErr::from_value)
}

pub fn invalid(py: Python<'_>, message: impl AsRef<str>) -> PyErr {
    named(py, "InvalidInputError", message.as_ref())
}

fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    if process::is_left_behind() {
        // `threading` ends a thread silently on this, where another would print a traceback.
        return Ok(PySystemExit::new_err(()));
    }
    let exception = instance(py, class_name(error.kind()), &error.to_string())?;
    exception.setattr("peer", error.peer().map(|peer| peer.0))?;
    exception.setattr("key", error.key().map(|key| report::key(py, key)).transpose()?)?;
    Ok(PyErr::from_value(exception))
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error).unwrap_or_else(|failure| failure))
    }
}

/// The library's `Read` and `Write` wrap its own error.
impl<T> OrRaise<T> for std::io::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| Err(error.downcast::<Error>()?).or_raise(py))
    }
}
