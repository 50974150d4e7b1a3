//! Keys, ranks, times and request options, from what Python passes.

use std::time::Duration;

use batch_transport::{Key, Rank, Request};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use crate::errors::{invalid, named};

const OPTIONS: &str = "start, end, min_version, generation, checksum, hold, max_len and deadline";

/// An integer that fits the unsigned type `T`, or an error that names the argument.
pub fn whole<T: TryFrom<u64>>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    let py = value.py();
    let outside = || {
        let bits = 8 * size_of::<T>();
        invalid(py, format!("{name} must be between 0 and 2**{bits} - 1, not {value}"))
    };
    match value.extract::<u64>() {
        Ok(number) => T::try_from(number).map_err(|_| outside()),
        Err(error) if error.is_instance_of::<PyOverflowError>(py) => Err(outside()),
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            Err(wrong_type(name, "an integer", value))
        }
        Err(error) => Err(error),
    }
}

fn wrong_type(name: &str, wanted: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(found) => PyTypeError::new_err(format!("{name} must be {wanted}, not {found}")),
        Err(error) => error,
    }
}

pub fn rank(value: &Bound<'_, PyAny>) -> PyResult<Rank> {
    whole("a rank", value).map(Rank)
}

pub fn key(value: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(name) = value.cast::<PyString>() {
        return Ok(name.to_str()?.into());
    }
    if let Ok(name) = value.cast::<PyBytes>() {
        return Ok(name.as_bytes().into());
    }
    whole("an integer key", value).map(Key::Int).map_err(|error| {
        match error.is_instance_of::<PyTypeError>(value.py()) {
            true => wrong_type("a key", "int, str or bytes", value),
            false => error,
        }
    })
}

/// A time limit, where `None` and infinity are none, and a negative one has passed.
pub fn seconds(py: Python<'_>, name: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() => Err(invalid(py, format!("{name} must not be NaN"))),
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())),
    }
}

pub fn request(
    owner: &Bound<'_, PyAny>,
    key: &Bound<'_, PyAny>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Request> {
    let mut request = Request::new(rank(owner)?, self::key(key)?);
    let (set, mut span) = (&mut request.options, batch_transport::Span::default());
    for (name, value) in options.into_iter().flatten() {
        let name = name.cast::<PyString>()?.to_str()?;
        let number = || (!value.is_none()).then(|| whole(name, &value)).transpose();
        match name {
            "start" => span.start = number()?.unwrap_or(0),
            "end" => span.end = number()?,
            "min_version" => set.min_version = number()?,
            "generation" => set.generation = number()?,
            "max_len" => set.max_len = number()?,
            "checksum" => set.checksum = value.is_truthy()?,
            "hold" => set.hold = value.is_truthy()?,
            "deadline" => set.deadline = seconds(value.py(), name, value.extract()?)?,
            _ => {
                let message = format!("unknown option {name:?}; the options are {OPTIONS}");
                return Err(PyTypeError::new_err(message));
            }
        }
    }
    Ok(if set.hold { request.hold() } else { request.select(span) })
}

/// An owner, a key and options.
pub type Spelled<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyDict>);

/// Converts each item, where extracting a `Vec` would abort for lack of memory.
pub fn each<'py, T>(
    items: &Bound<'py, PyList>,
    convert: impl Fn(Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(items.len()).map_err(|_| {
        let message = format!("no memory for a list of {} requests or ranges", items.len());
        named(items.py(), "OutOfMemoryError", &message)
    })?;
    for item in items {
        all.push(convert(item)?);
    }
    Ok(all)
}

pub fn requests(spelled: &Bound<'_, PyList>) -> PyResult<Vec<Request>> {
    each(spelled, |item| {
        let (owner, key, options): Spelled<'_> = item.extract()?;
        request(&owner, &key, Some(&options))
    })
}
