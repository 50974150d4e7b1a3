//! What a fetch gives.

use std::ffi::c_void;
use std::ptr;

use batch_transport::{Batch, Meta, Span};

use crate::args::required;
use crate::request::bt_range;
use crate::sized::put_sized;
use crate::status::{bt_status, field, free, give};

/// Immutable bytes, which may outlive their transport. They are 64-byte aligned, unless they are
/// a slice or memory that this rank lent.
pub struct bt_batch(pub(crate) Batch);

/// What the owner says about the batch that some bytes came from.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bt_meta {
    /// The size of the whole batch, even if only a range was fetched.
    pub size: u64,
    /// The version that it was published with.
    pub version: u64,
    /// Identifies one publish among all of its owner's.
    pub generation: u64,
}

impl From<Meta> for bt_meta {
    fn from(meta: Meta) -> Self {
        Self { size: meta.size, version: meta.version, generation: meta.generation }
    }
}

/// The bytes, valid until the handle is freed. NULL only for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_batch_data(batch: Option<&bt_batch>) -> *const c_void {
    field(batch, ptr::null(), |batch| batch.0.as_ptr().cast())
}

/// How many bytes there are. 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_batch_len(batch: Option<&bt_batch>) -> usize {
    field(batch, 0, |batch| batch.0.len())
}

/// Gives the size, version and generation of the batch that the bytes came from. bt_batch_meta
/// returns them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_batch_meta_sized(
    batch: Option<&bt_batch>,
    out: *mut bt_meta,
    meta_size: usize,
) {
    let meta = field(batch, Meta::default(), |batch| batch.0.meta());
    // SAFETY: the contract covers `out`.
    unsafe { put_sized(out, meta_size, || Ok(meta.into())) };
}

/// Gives another handle to a part of the bytes, or to all of them, with no copy.
#[unsafe(no_mangle)]
pub extern "C" fn bt_batch_slice(
    batch: Option<&bt_batch>,
    range: bt_range,
    out: Option<&mut *mut bt_batch>,
) -> bt_status {
    give(out, || {
        let batch = &required(batch, "batch")?.0;
        let range = Span::from(range).within(batch.len() as u64)?;
        Ok(bt_batch(batch.slice(range.start as usize..range.end as usize)))
    })
}

/// Frees the handle. The memory goes with the last handle to it.
#[unsafe(no_mangle)]
pub extern "C" fn bt_batch_free(batch: Option<Box<bt_batch>>) {
    free(batch);
}
