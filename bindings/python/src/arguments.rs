//! Keys, ranks, times and lists, from what Python passes.

use std::time::Duration;

use batch_transport::{Key, Rank};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::errors::{invalid, named};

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

pub fn wrong_type(name: &str, wanted: &str, value: &Bound<'_, PyAny>) -> PyErr {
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

/// An empty vector with room for `len` items, where `with_capacity` would abort for lack of memory.
pub fn reserved<T>(py: Python<'_>, len: usize) -> PyResult<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(len).map_err(|_| {
        let message = format!("no memory for a list of {len} requests, ranges or buffers");
        named(py, "OutOfMemoryError", &message)
    })?;
    Ok(all)
}

/// A list or a tuple. Iterating over anything else might run the user's code.
pub enum Items<'a, 'py> {
    List(&'a Bound<'py, PyList>),
    Tuple(&'a Bound<'py, PyTuple>),
}

impl<'a, 'py> Items<'a, 'py> {
    pub fn of(value: &'a Bound<'py, PyAny>) -> Option<Self> {
        value.cast().map(Self::List).ok().or_else(|| value.cast().map(Self::Tuple).ok())
    }

    pub fn len(&self) -> usize {
        match self {
            Self::List(list) => list.len(),
            Self::Tuple(tuple) => tuple.len(),
        }
    }

    pub fn convert<T>(
        &self,
        convert: impl Fn(Bound<'py, PyAny>) -> PyResult<T>,
    ) -> PyResult<Vec<T>> {
        let (py, items): (_, &mut dyn Iterator<Item = _>) = match self {
            Self::List(list) => (list.py(), &mut list.iter()),
            Self::Tuple(tuple) => (tuple.py(), &mut tuple.iter()),
        };
        let mut all = reserved(py, self.len())?;
        for (index, item) in items.enumerate() {
            all.push(convert(item).inspect_err(|error| {
                let _ = error
                    .value(py)
                    .call_method1("add_note", (format!("at index {index} of the list"),));
            })?);
        }
        Ok(all)
    }
}
