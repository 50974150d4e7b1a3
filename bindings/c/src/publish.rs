//! The owner's side: filling, publishing and removing batches.

use std::ffi::c_void;
use std::io::Write;
use std::ptr;

use batch_transport::{Batch, BatchMut, BatchWriter, Result, Transport};

use crate::args::{required, slice};
use crate::batch::bt_batch;
use crate::callback::{Lent, Release, bt_release_fn};
use crate::request::bt_key;
use crate::status::{bt_status, field, free, from_io, give, guard};
use crate::transport::{bt_transport, inner};

/// Zeroed, 64-byte aligned memory to fill in place and then publish.
pub struct bt_buffer(BatchMut);

/// A batch that grows as it is written, for a size that is not known in advance.
pub struct bt_writer(BatchWriter);

/// # Safety
/// As for [`bt_key::read`].
unsafe fn publish(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    batch: impl FnOnce(&dyn Transport) -> Result<Batch>,
) -> bt_status {
    guard(|| {
        // SAFETY: passed on from the caller.
        let (transport, key) = (inner(transport)?, unsafe { key.read() }?);
        transport.publish_version(key, version, batch(&**transport)?)
    })
}

/// Publishes a copy of `data` under `key`. It replaces an older generation, whose readers finish.
/// `version` is 0, or a number that requests with BT_MIN_VERSION wait for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_publish_copy(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    data: *const c_void,
    len: usize,
) -> bt_status {
    let copy = |transport: &dyn Transport| {
        // SAFETY: the contract covers `data`.
        let bytes = unsafe { slice(data.cast(), len, "data") }?;
        let mut batch = transport.allocate(len)?;
        batch.copy_from_slice(bytes);
        Ok(batch.freeze())
    };
    // SAFETY: the contract covers `key`.
    unsafe { publish(transport, key, version, copy) }
}

/// Like bt_publish_copy, with no copy. The memory must stay valid and unchanged until `release`
/// is called: on failure, or once the batch is unpublished and no reader or bt_batch uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_publish_memory(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    data: *const c_void,
    len: usize,
    release: bt_release_fn,
    context: *mut c_void,
) -> bt_status {
    // SAFETY: the contract covers the pointers, and the memory is only read.
    unsafe {
        let release = Release::new(release, context);
        publish(transport, key, version, |_| Lent::new(data, len, release).map(Batch::from_owner))
    }
}

/// Like bt_publish_copy, for a buffer, which it takes and does not copy. The buffer's memory must
/// not be touched again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_publish_buffer(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    buffer: Option<Box<bt_buffer>>,
) -> bt_status {
    // SAFETY: the contract covers `key`.
    unsafe { publish(transport, key, version, |_| Ok(required(buffer, "buffer")?.0.freeze())) }
}

/// Like bt_publish_copy, for what a writer holds. It takes the writer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_publish_writer(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    writer: Option<Box<bt_writer>>,
) -> bt_status {
    // SAFETY: the contract covers `key`.
    unsafe { publish(transport, key, version, |_| required(writer, "writer")?.0.finish()) }
}

/// Like bt_publish_copy, for a fetched batch, whose memory it shares. The caller keeps its handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_publish_batch(
    transport: Option<&bt_transport>,
    key: bt_key,
    version: u64,
    batch: Option<&bt_batch>,
) -> bt_status {
    // SAFETY: the contract covers `key`.
    unsafe { publish(transport, key, version, |_| Ok(required(batch, "batch")?.0.clone())) }
}

/// Unpublishes `key`. Its readers finish. `existed`, unless NULL, is told whether it was there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_remove(
    transport: Option<&bt_transport>,
    key: bt_key,
    existed: Option<&mut bool>,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers `key`.
        let removed = inner(transport)?.remove(&unsafe { key.read() }?);
        if let Some(existed) = existed {
            *existed = removed;
        }
        Ok(())
    })
}

/// Unpublishes every key, and returns pooled memory to the system.
#[unsafe(no_mangle)]
pub extern "C" fn bt_clear(transport: Option<&bt_transport>) -> bt_status {
    guard(|| inner(transport).map(|transport| transport.clear()))
}

/// Gives a buffer of `len` bytes. From 1 MiB, readers on this host can map it instead of copying.
#[unsafe(no_mangle)]
pub extern "C" fn bt_buffer_new(
    transport: Option<&bt_transport>,
    len: usize,
    out: Option<&mut *mut bt_buffer>,
) -> bt_status {
    give(out, || inner(transport)?.allocate(len).map(bt_buffer))
}

/// The buffer's memory, valid until it is resized, published or freed. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_buffer_data(buffer: Option<&mut bt_buffer>) -> *mut c_void {
    field(buffer, ptr::null_mut(), |buffer| buffer.0.as_mut_ptr().cast())
}

/// The buffer's length. 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_buffer_len(buffer: Option<&bt_buffer>) -> usize {
    field(buffer, 0, |buffer| buffer.0.len())
}

/// Shortens the buffer, or extends it with zeros. Its memory may move.
#[unsafe(no_mangle)]
pub extern "C" fn bt_buffer_resize(buffer: Option<&mut bt_buffer>, len: usize) -> bt_status {
    guard(|| required(buffer, "buffer")?.0.resize(len))
}

/// Frees a buffer that was not published.
#[unsafe(no_mangle)]
pub extern "C" fn bt_buffer_free(buffer: Option<Box<bt_buffer>>) {
    free(buffer);
}

/// Gives an empty writer.
#[unsafe(no_mangle)]
pub extern "C" fn bt_writer_new(
    transport: Option<&bt_transport>,
    out: Option<&mut *mut bt_writer>,
) -> bt_status {
    give(out, || inner(transport)?.writer().map(bt_writer))
}

/// Appends `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_writer_write(
    writer: Option<&mut bt_writer>,
    data: *const c_void,
    len: usize,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers `data`.
        let bytes = unsafe { slice(data.cast(), len, "data") }?;
        required(writer, "writer")?.0.write_all(bytes).map_err(from_io)
    })
}

/// Frees a writer that was not published.
#[unsafe(no_mangle)]
pub extern "C" fn bt_writer_free(writer: Option<Box<bt_writer>>) {
    free(writer);
}
