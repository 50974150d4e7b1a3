//! Which rank owns a key.

use pyo3::prelude::*;

use crate::arguments::{self, whole};
use crate::errors::OrRaise;

/// Finds a key's owner among `ranks` ranks: in a table, or else by a hash that is the same in every
/// process, language and release. Each rank builds its own, with the same entries.
#[pyclass(module = "batch_transport")]
pub struct Placement(batch_transport::Placement);

#[pymethods]
impl Placement {
    #[new]
    fn new(py: Python<'_>, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        batch_transport::Placement::new(whole("ranks", ranks)?).map(Self).or_raise(py)
    }

    /// Enters `owner` in the table for `key`.
    fn assign(&mut self, key: &Bound<'_, PyAny>, owner: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.assign(arguments::key(key)?, arguments::rank(owner)?);
        Ok(())
    }

    /// Empties the table, so that every key is hashed again.
    fn clear(&mut self) {
        self.0.clear();
    }

    /// The rank that publishes `key`.
    fn owner(&self, key: &Bound<'_, PyAny>) -> PyResult<u32> {
        Ok(self.0.owner(arguments::key(key)?).0)
    }
}
