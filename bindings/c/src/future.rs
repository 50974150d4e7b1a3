//! Starting fetches, and completing them by wait, test or callback.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{self, Wake, Waker};
use std::time::Duration;
use std::{mem, ptr};

use batch_transport::{Batch, Fetch, FetchInto, Result};

use crate::args::{duration, handles, required};
use crate::batch::bt_batch;
use crate::callback::{
    Context, Lent, Outstanding, Release, Ticket, bt_release_fn, call_back, lock,
};
use crate::request::{bt_request, read, read_all};
use crate::status::{bt_status, free, give, give_or, guard, put};
use crate::transport::{bt_transport, inner};

/// A fetch in flight, and then its result. The bytes move whether or not anyone waits.
pub struct bt_future {
    state: State,
    callbacks: Arc<Outstanding>,
}

/// Receives the result of a fetch. On BT_OK it owns `batch`, and frees it when it likes. Otherwise
/// `batch` is NULL, and bt_last_error() has the message.
///
/// It runs on one of the library's helper threads; or inside bt_future_then, if the fetch has
/// already ended; or inside the call that closes the transport. Several may run at once. It may
/// publish and start fetches, but must not block, since other callbacks may be queued behind it.
pub type bt_done_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, status: bt_status, batch: *mut bt_batch)>;

enum State {
    Fetching(Fetch),
    Filling(FetchInto<Lent>),
    Ended(Result<Batch>),
}

impl State {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        match self {
            Self::Fetching(fetch) if timeout.is_zero() => fetch.is_ready(),
            Self::Filling(fetch) if timeout.is_zero() => fetch.is_ready(),
            Self::Fetching(fetch) => fetch.wait_timeout(timeout),
            Self::Filling(fetch) => fetch.wait_timeout(timeout),
            Self::Ended(_) => true,
        }
    }

    fn is_ready_or_wakes(&self, waker: &Waker) -> bool {
        let context = &mut task::Context::from_waker(waker);
        match self {
            Self::Fetching(fetch) => fetch.poll_ready(context).is_ready(),
            Self::Filling(fetch) => fetch.poll_ready(context).is_ready(),
            Self::Ended(_) => true,
        }
    }

    fn wait(self) -> Result<Batch> {
        match self {
            Self::Fetching(fetch) => fetch.wait(),
            Self::Filling(fetch) => {
                let filled = fetch.wait()?;
                Ok(Batch::from_owner(filled.buffer).slice(..filled.len).with_meta(filled.meta))
            }
            Self::Ended(result) => result,
        }
    }
}

impl bt_future {
    fn new(transport: &bt_transport, state: State) -> Self {
        Self { state, callbacks: transport.running.callbacks.clone() }
    }
}

/// Fetches a batch, and blocks until it has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_get(
    transport: Option<&bt_transport>,
    request: Option<&bt_request>,
    out: Option<&mut *mut bt_batch>,
) -> bt_status {
    // SAFETY: the contract covers `request`.
    give(out, || inner(transport)?.fetch(unsafe { read(request) }?).wait().map(bt_batch))
}

/// Starts a fetch. Only a malformed argument fails here; other errors come from the future.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch(
    transport: Option<&bt_transport>,
    request: Option<&bt_request>,
    out: Option<&mut *mut bt_future>,
) -> bt_status {
    give(out, || {
        // SAFETY: the contract covers `request`.
        let (transport, request) = (required(transport, "transport")?, unsafe { read(request) }?);
        Ok(bt_future::new(transport, State::Fetching(transport.inner.fetch(request))))
    })
}

/// Starts `count` fetches with few messages, and fills the array `out`. On failure it starts none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_fetch_many(
    transport: Option<&bt_transport>,
    requests: *const bt_request,
    count: usize,
    out: *mut *mut bt_future,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers both arrays.
        let (out, requests) = unsafe { (handles(out, count)?, read_all(requests, count)?) };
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
pub unsafe extern "C" fn bt_fetch_into(
    transport: Option<&bt_transport>,
    request: Option<&bt_request>,
    data: *mut c_void,
    capacity: usize,
    release: bt_release_fn,
    context: *mut c_void,
    out: Option<&mut *mut bt_future>,
) -> bt_status {
    // SAFETY: the contract covers the callback.
    let release = unsafe { Release::new(release, context) };
    give(out, || {
        // SAFETY: the contract covers `data`, which is writable, and `request`.
        let (memory, request) = unsafe { (Lent::new(data, capacity, release)?, read(request)?) };
        let transport = required(transport, "transport")?;
        Ok(bt_future::new(transport, State::Filling(transport.inner.fetch_into(request, memory))))
    })
}

/// Tells `out` whether the fetch has ended, without blocking.
#[unsafe(no_mangle)]
pub extern "C" fn bt_future_test(future: Option<&bt_future>, out: Option<&mut bool>) -> bt_status {
    put(out, || Ok(required(future, "future")?.state.wait_timeout(Duration::ZERO)))
}

/// Blocks for at most `timeout`. Gives the batch, the fetch's error, or BT_PENDING if the fetch
/// goes on. It may be called again, and each BT_OK gives a new handle to the same bytes.
#[unsafe(no_mangle)]
pub extern "C" fn bt_future_wait(
    future: Option<&mut bt_future>,
    timeout: f64,
    out: Option<&mut *mut bt_batch>,
) -> bt_status {
    give_or(out, || {
        let state = &mut required(future, "future")?.state;
        if !state.wait_timeout(duration(timeout, "timeout")?) {
            return Ok(Err(bt_status::BT_PENDING));
        }
        let placeholder = State::Ended(Ok(Batch::default()));
        let result = mem::replace(state, placeholder).wait();
        *state = State::Ended(result.clone());
        Ok(Ok(bt_batch(result?)))
    })
}

/// Takes the future, and calls `done` exactly once when the fetch ends; never, if this call
/// fails. The fetch can no longer be cancelled, except by its deadline or by closing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_future_then(
    future: Option<Box<bt_future>>,
    done: bt_done_fn,
    context: *mut c_void,
) -> bt_status {
    guard(|| {
        let bt_future { state, callbacks } = *required(future, "future")?;
        let (done, context) = (required(done, "done")?, Context(context));
        let ticket = callbacks.ticket();
        let (waiting, is_half_way) = Default::default();
        let completion = Arc::new(Completion { waiting, is_half_way, done, context });
        // Polled with no lock held, since a backend may run the waker inside the call.
        let has_ended = state.is_ready_or_wakes(&completion.clone().into());
        // The fetch owns its waker, which owns the fetch, until `call` takes it out.
        *lock(&completion.waiting) = Some((state, ticket));
        if has_ended {
            completion.call()
        } else {
            completion.wake()
        }
        Ok(())
    })
}

/// Frees the future, and cancels the fetch if it has not ended. It does not block.
#[unsafe(no_mangle)]
pub extern "C" fn bt_future_free(future: Option<Box<bt_future>>) {
    free(future);
}

struct Completion {
    waiting: Mutex<Option<(State, Ticket)>>,
    /// The fetch wakes this once, and so does `bt_future_then`. Whichever is second calls back.
    is_half_way: AtomicBool,
    done: unsafe extern "C" fn(*mut c_void, bt_status, *mut bt_batch),
    context: Context,
}

impl Wake for Completion {
    fn wake(self: Arc<Self>) {
        if self.is_half_way.swap(true, Ordering::AcqRel) {
            self.call();
        }
    }
}

impl Completion {
    fn call(&self) {
        let Some((state, _ticket)) = lock(&self.waiting).take() else { return };
        let mut batch = ptr::null_mut();
        let status = give(Some(&mut batch), || state.wait().map(bt_batch));
        // SAFETY: the contract covers the callback, and only one call finds the state.
        call_back(|| unsafe { (self.done)(self.context.0, status, batch) });
    }
}
