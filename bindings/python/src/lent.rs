//! `bytes` objects that the library uses with no copy.
//!
//! Its threads cannot release a Python object. PyO3 would queue it under a lock, which a forked
//! child might inherit locked and then wait for in every call. This queue has no lock.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::service;

struct Node {
    _object: Py<PyBytes>,
    next: *mut Node,
}

/// A list of the objects that the library has finished with.
static RETURNED: AtomicPtr<Node> = AtomicPtr::new(ptr::null_mut());

struct Lent {
    bytes: NonNull<[u8]>,
    node: ManuallyDrop<Box<Node>>,
}

// SAFETY: the bytes never change, and the node that keeps them is dropped only with the GIL.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the node keeps the object alive.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let node = Box::into_raw(unsafe { ManuallyDrop::take(&mut self.node) });
        let mut first = RETURNED.load(Relaxed);
        loop {
            // SAFETY: no other thread sees the node until the exchange succeeds.
            unsafe { (*node).next = first };
            match RETURNED.compare_exchange_weak(first, node, Release, Relaxed) {
                Ok(_) => return service::wake(),
                Err(newer) => first = newer,
            }
        }
    }
}

pub fn batch(object: &Bound<'_, PyBytes>) -> batch_transport::Batch {
    let node = Box::new(Node { _object: object.clone().unbind(), next: ptr::null_mut() });
    let lent = Lent { bytes: object.as_bytes().into(), node: ManuallyDrop::new(node) };
    batch_transport::Batch::from_owner(lent)
}

/// Releases the objects that the library has finished with.
#[pyfunction]
pub fn release_bytes(_py: Python<'_>) {
    let mut next = RETURNED.swap(ptr::null_mut(), Acquire);
    while !next.is_null() {
        // SAFETY: each node came from a box, and the swap gave the whole list to this thread.
        next = unsafe { Box::from_raw(next) }.next;
    }
}
