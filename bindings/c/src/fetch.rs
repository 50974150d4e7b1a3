//! Starting fetches and barriers.

use std::ffi::c_void;

use crate::args::{handles, required};
use crate::batch::bt_batch;
use crate::callback::{Release, bt_release_fn};
use crate::future::{State, bt_future};
use crate::memory::{Lent, bt_segment};
use crate::request::{bt_request, read, read_all};
use crate::status::{bt_status, give, guard};
use crate::transport::{bt_transport, inner};

/// Fetches a batch, and blocks until it has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_get_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    out: Option<&mut *mut bt_batch>,
    request_size: usize,
) -> bt_status {
    give(out, || {
        // SAFETY: the contract covers `request`.
        inner(transport)?.fetch(unsafe { read(request, request_size) }?).wait().map(bt_batch)
    })
}

/// Starts a fetch. Only a malformed argument fails here; other errors come from the future.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    out: Option<&mut *mut bt_future>,
    request_size: usize,
) -> bt_status {
    give(out, || {
        // SAFETY: the contract covers `request`.
        let (transport, request) =
            (required(transport, "transport")?, unsafe { read(request, request_size) }?);
        Ok(bt_future::new(transport, State::Fetching(transport.inner.fetch(request))))
    })
}

/// Starts `count` fetches with few messages, and fills the array `out`. On failure it starts none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch_many_sized(
    transport: Option<&bt_transport>,
    requests: *const bt_request,
    count: usize,
    out: *mut *mut bt_future,
    request_size: usize,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers both arrays.
        let (out, requests) =
            unsafe { (handles(out, count)?, read_all(requests, count, request_size)?) };
        let transport = required(transport, "transport")?;
        for (out, fetch) in out.iter_mut().zip(transport.inner.fetch_many(requests)) {
            *out = Box::into_raw(Box::new(bt_future::new(transport, State::Fetching(fetch))));
        }
        Ok(())
    })
}

/// Starts a fetch into the caller's memory. More than `capacity` bytes is BT_TOO_LARGE. The
/// future's batch points to the start of `data`.
///
/// The memory is lent until `release` is called: when the future and its batches are freed, or
/// sooner if the fetch fails. A read cannot be cancelled, so after a failure or a cancellation it
/// may also be later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch_into_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    data: *mut c_void,
    capacity: usize,
    release: bt_release_fn,
    context: *mut c_void,
    out: Option<&mut *mut bt_future>,
    request_size: usize,
) -> bt_status {
    // SAFETY: the contract covers the callback.
    let release = unsafe { Release::new(release, context) };
    give(out, || {
        // SAFETY: the contract covers `data`, which is writable, and `request`.
        let (memory, request) =
            unsafe { (Lent::new(data, capacity, release)?, read(request, request_size)?) };
        let transport = required(transport, "transport")?;
        Ok(bt_future::new(transport, State::Filling(transport.inner.fetch_into(request, memory))))
    })
}

/// Starts a fetch into `count` segments of the caller's memory, one after another. The future's
/// batch has only the bt_meta. Nothing is written unless the bytes fill the segments exactly: more
/// is BT_TOO_LARGE, and fewer, or segments that overlap, BT_INVALID_INPUT.
///
/// The memory is lent until `release` is called, and nothing lands in it from then on. That is
/// inside the call that first gives the result or frees the future, or before a bt_done_fn. A read
/// cannot be cancelled, so after a failure or a cancellation it may be later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch_into_many_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    segments: *const bt_segment,
    count: usize,
    release: bt_release_fn,
    context: *mut c_void,
    out: Option<&mut *mut bt_future>,
    request_size: usize,
) -> bt_status {
    // SAFETY: the contract covers the callback.
    let release = unsafe { Release::new(release, context) };
    give(out, || {
        // SAFETY: the contract covers the segments, which are writable, and `request`.
        let (memory, request) =
            unsafe { (Lent::list_until(segments, count, release)?, read(request, request_size)?) };
        let transport = required(transport, "transport")?;
        let fetch = transport.inner.fetch_into_many(request, memory);
        Ok(bt_future::new(transport, State::FillingMany(fetch)))
    })
}

/// Enters the job's next barrier: each rank's nth call meets every other's. The future gives an
/// empty batch when all have entered. A rank has entered even if it frees the future.
///
/// It waits for as long as the others are alive. If one is lost, or shuts down instead, this and
/// every later barrier gives an error, and bt_last_error_peer() is that rank.
#[unsafe(no_mangle)]
pub extern "C" fn bt_barrier(
    transport: Option<&bt_transport>,
    out: Option<&mut *mut bt_future>,
) -> bt_status {
    give(out, || {
        let transport = required(transport, "transport")?;
        Ok(bt_future::new(transport, State::Fetching(transport.inner.barrier().into())))
    })
}
