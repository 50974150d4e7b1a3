//! Ranges and strides, from what Python passes.

use std::ops::Range;

use batch_transport::limits::{MAX_BATCH_LEN, MAX_PIECES};
use batch_transport::{Selection, Span};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arguments::{Items, reserved, whole, wrong_type};
use crate::errors::{OrRaise, invalid, named};
use crate::source::{Exported, Integers};

/// `(start, length, stride, count)`.
pub fn strided(value: &Bound<'_, PyAny>) -> PyResult<Selection> {
    let [start, length, stride, count] =
        unpack(value, "strided", "(start, length, stride, count)")?;
    let selection = Selection::strided(
        whole("a stride's start", &start)?,
        whole("a stride's length", &length)?,
        whole("a stride", &stride)?,
        whole("a stride's count", &count)?,
    );
    checked(value.py(), selection)
}

/// The ranges as one selection.
pub fn joined(py: Python<'_>, spans: &[Span]) -> PyResult<Selection> {
    if spans.iter().any(|span| span.end.is_none()) {
        let message = "a range's end may be None only in `request_ranges` without `into`";
        return Err(invalid(py, message));
    }
    let range = |span: &Span| Range { start: span.start, end: span.end.unwrap_or_default() };
    checked(py, Selection::ranges(spans.iter().map(range)))
}

/// Raises now for a selection that no batch could satisfy.
fn checked(py: Python<'_>, selection: Selection) -> PyResult<Selection> {
    selection.len_in(MAX_BATCH_LEN).or_raise(py).map(|_| selection)
}

/// A list or tuple of `(start, end)`, or an N×2 array of integers.
pub fn spans(value: &Bound<'_, PyAny>) -> PyResult<Vec<Span>> {
    let Some(pairs) = Items::of(value) else { return spans_in_array(value) };
    check_count(value.py(), pairs.len())?;
    pairs.convert(|pair| {
        let [start, end] = unpack(&pair, "a range", "(start, end)")?;
        let end = (!end.is_none()).then(|| whole("a range's end", &end)).transpose()?;
        Ok(Span { start: whole("a range's start", &start)?, end })
    })
}

fn spans_in_array(value: &Bound<'_, PyAny>) -> PyResult<Vec<Span>> {
    let py = value.py();
    let refused = || wrong_type("ranges", "a list of (start, end) or an N×2 integer array", value);
    let array = Exported::readable(value).map_err(|_| refused())?;
    let integers = array.integers().ok_or_else(|| match value.getattr("dtype") {
        Ok(dtype) => {
            PyTypeError::new_err(format!("ranges must be an N×2 integer array, not one of {dtype}"))
        }
        Err(_) => refused(),
    })?;
    let &[count, 2] = array.shape() else {
        let message = format!("an array of ranges must be N×2, not of shape {:?}", array.shape());
        return Err(invalid(py, message));
    };
    check_count(py, count as usize)?;
    let mut bytes = reserved(py, array.len())?;
    array.write_to(&mut bytes)?;
    let mut spans = reserved(py, count as usize)?;
    for (index, pair) in bytes.chunks_exact(2 * integers.len).enumerate() {
        let (start, end) = pair.split_at(integers.len);
        let Some((start, end)) = unsigned(start, integers).zip(unsigned(end, integers)) else {
            return Err(invalid(py, format!("range {index} has a negative start or end")));
        };
        spans.push(Span { start, end: Some(end) });
    }
    Ok(spans)
}

/// The integer in `bytes`, unless it is negative.
fn unsigned(bytes: &[u8], kind: Integers) -> Option<u64> {
    let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
    let number = match kind.is_big_endian {
        true => bytes.iter().fold(0, append),
        false => bytes.iter().rfold(0, append),
    };
    (!kind.is_signed || number >> (8 * kind.len - 1) == 0).then_some(number)
}

fn check_count(py: Python<'_>, count: usize) -> PyResult<()> {
    if count <= MAX_PIECES {
        return Ok(());
    }
    let message = format!("there are {count} ranges, and the limit is {MAX_PIECES}");
    Err(named(py, "LimitError", &message))
}

/// The items of a sequence that must have `N`.
fn unpack<'py, const N: usize>(
    value: &Bound<'py, PyAny>,
    name: &str,
    form: &str,
) -> PyResult<[Bound<'py, PyAny>; N]> {
    let len = value.len().map_err(|_| wrong_type(name, form, value))?;
    if len != N {
        return Err(invalid(value.py(), format!("{name} must be {form}, not {len} values")));
    }
    let mut items = std::array::from_fn(|_| value.clone());
    for (index, item) in items.iter_mut().enumerate() {
        *item = value.get_item(index)?;
    }
    Ok(items)
}
