//! Requests, from an owner, a key and keyword arguments.

use batch_transport::limits::MAX_BATCH_LEN;
use batch_transport::{Request, Span};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::arguments::{self, seconds, whole};
use crate::destination::Destination;
use crate::errors::{OrRaise, invalid};
use crate::selection;

const OPTIONS: &str = "start, end, strided, ranges, into, version, min_version, generation, \
                       checksum, hold, max_len and deadline";

/// An owner, a key and options.
pub type Spelled<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyDict>);

/// A request, and where its bytes go if the caller has said.
pub struct Parsed<'py> {
    pub request: Request,
    pub into: Option<Destination<'py>>,
}

impl<'py> Parsed<'py> {
    pub fn new(
        owner: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Self> {
        let py = owner.py();
        let mut request = Request::new(arguments::rank(owner)?, arguments::key(key)?);
        let set = &mut request.options;
        let (mut start, mut end, mut strided, mut ranges, mut into) =
            (None, None, None, None, None);
        for (name, value) in options.into_iter().flatten() {
            let name = name.cast::<PyString>()?.to_str()?;
            let given = (!value.is_none()).then_some(&value);
            let number = || given.map(|value| whole(name, value)).transpose();
            match name {
                "start" => start = number()?,
                "end" => end = number()?,
                "strided" => strided = given.map(selection::strided).transpose()?,
                "ranges" => ranges = given.map(selection::spans).transpose()?,
                "into" => into = given.map(Destination::new).transpose()?,
                "version" => set.version = number()?,
                "min_version" => set.min_version = number()?,
                "generation" => set.generation = number()?,
                "max_len" => set.max_len = number()?,
                "checksum" => set.checksum = value.is_truthy()?,
                "hold" => set.hold = value.is_truthy()?,
                "deadline" => set.deadline = seconds(py, name, value.extract()?)?,
                _ => {
                    let message = format!("unknown option {name:?}; the options are {OPTIONS}");
                    return Err(PyTypeError::new_err(message));
                }
            }
        }
        if set.version.is_some() && set.min_version.is_some() {
            let message = "give `version` for exactly that one, or `min_version` for that or a \
                           later one, not both";
            return Err(invalid(py, message));
        }
        if set.hold && into.is_some() {
            return Err(invalid(py, "a hold fetches no bytes, so it takes no `into`"));
        }
        let is_len_known = end.is_some() || strided.is_some() || ranges.is_some();
        let selection = match (start.or(end), strided, ranges) {
            (_, None, None) => Span { start: start.unwrap_or(0), end }.into(),
            (None, Some(strided), None) => strided,
            (None, None, Some(spans)) => selection::joined(py, &spans)?,
            _ => {
                return Err(invalid(
                    py,
                    "give only one of `start` and `end`, `strided` or `ranges`",
                ));
            }
        };
        let request = if set.hold { request.hold() } else { request.select(selection) };
        let this = Self { request, into };
        if is_len_known { this.with_len_checked(py) } else { Ok(this) }
    }

    pub fn from_spelled((owner, key, options): &Spelled<'py>) -> PyResult<Self> {
        Self::new(owner, key, Some(options))
    }

    /// Refuses a destination of the wrong size for a selection whose length no batch can change.
    pub fn with_len_checked(mut self, py: Python<'_>) -> PyResult<Self> {
        if let Some(into) = &self.into {
            self.request.options.exact_len = Some(into.len());
            self.request.len_in(MAX_BATCH_LEN).or_raise(py)?;
        }
        Ok(self)
    }

    /// For a stream or a prefetch, which gives batches of its own.
    pub fn without_into(self, py: Python<'_>) -> PyResult<Request> {
        let message = "only `request`, `request_many` and `request_ranges` take `into`";
        if self.into.is_some() { Err(invalid(py, message)) } else { Ok(self.request) }
    }
}
