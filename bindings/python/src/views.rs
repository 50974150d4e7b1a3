//! Keeps a draft's memory for as long as one of its views exists, even a released one.
//!
//! `torch.frombuffer(view)` keeps the view and its address, but does not stop `view.release()`,
//! after which the view no longer refers to its exporter. It does refer to its managed buffer until
//! it is freed, as do its slices and casts, so that object's reference count shows whether any is
//! left. Nothing reports when the count falls, so it is looked at from time to time.

use std::sync::{Arc, Mutex};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;

use crate::contents::Exposed;
use crate::{lock, service};

static GET_REFERENTS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
/// Drafts that are finished or dropped, oldest first. Locked only with the GIL, so never at a fork.
static KEPT: Mutex<Vec<(Views, Arc<Exposed>)>> = Mutex::new(Vec::new());

/// What a view shares with every view that is made from it.
pub struct ManagedBuffer(Py<PyAny>);

impl ManagedBuffer {
    pub fn of(view: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let referents = GET_REFERENTS.import(view.py(), "gc", "get_referents")?.call1((view,))?;
        Ok(Self(referents.get_item(0)?.unbind()))
    }

    fn has_views(&self, _: Python<'_>) -> bool {
        // SAFETY: the object is alive, and the GIL is held.
        unsafe { ffi::Py_REFCNT(self.0.as_ptr()) > 1 }
    }
}

/// The views that one draft has given out.
#[derive(Default)]
pub struct Views(Vec<ManagedBuffer>);

impl Views {
    pub fn add(&mut self, py: Python<'_>, buffer: ManagedBuffer) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|buffer| buffer.has_views(py));
            // The next scan is as many additions away as this one was long.
            self.0.reserve(self.0.len());
        }
        self.0.push(buffer);
    }

    pub fn any_exists(&mut self, py: Python<'_>) -> bool {
        while self.0.pop_if(|buffer| !buffer.has_views(py)).is_some() {}
        !self.0.is_empty()
    }

    /// Frees `memory` when the last of these views has gone.
    pub fn keep(mut self, py: Python<'_>, memory: Arc<Exposed>) {
        if self.any_exists(py) {
            let mut kept = lock(&KEPT);
            if kept.is_empty() {
                service::wake();
            }
            kept.push((self, memory));
        }
    }
}

/// Looks at the `newest` drafts that are kept, and says whether any at all is left.
fn free(py: Python<'_>, newest: usize) -> bool {
    let mut kept = lock(&KEPT);
    let first = kept.len().saturating_sub(newest);
    kept.extract_if(first.., |(views, _)| !views.any_exists(py)).for_each(drop);
    !kept.is_empty()
}

/// Keeps a loop that fills one draft after another from running ahead of [`free_drafts`].
pub fn free_recent_drafts(py: Python<'_>) {
    free(py, 16);
}

/// Frees the memory whose last view has gone, and says whether any is still kept.
#[pyfunction]
pub fn free_drafts(py: Python<'_>) -> bool {
    free(py, usize::MAX)
}
