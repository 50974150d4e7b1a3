//! The transport's handle, its peers and its end.

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use batch_transport::{Rank, Result, Transport};

use crate::args::{c_string, required, string};
use crate::callback::is_in_callback;
use crate::report::InfoText;
use crate::status::{bt_status, guard, put};

/// One rank's end of a job: a store of its own batches, and a way to fetch everyone's.
pub struct bt_transport {
    pub(crate) inner: Arc<dyn Transport>,
    pub(crate) info: InfoText,
    address: CString,
    /// The program's pointer is an `Arc`. The last [`User`] or [`Ticket`] to go frees it.
    pub(crate) this: Weak<Self>,
    /// The program's pointer until `bt_close`, and each [`User`].
    users: AtomicUsize,
    is_closed: AtomicBool,
    /// A count and not a lock, which a fork could catch.
    tickets: AtomicUsize,
    process: u32,
}

impl bt_transport {
    /// The pointer that `bt_close` takes.
    pub(crate) fn new_handle(inner: Arc<dyn Transport>) -> *mut Self {
        let handle = Arc::new_cyclic(|this| Self {
            info: InfoText::new(inner.info()),
            address: c_string(inner.address()),
            inner,
            this: this.clone(),
            users: AtomicUsize::new(1),
            is_closed: AtomicBool::new(false),
            tickets: AtomicUsize::new(0),
            process: std::process::id(),
        });
        Arc::into_raw(handle).cast_mut()
    }

    /// Call only when the rank has stopped.
    fn wait_for_callbacks(&self) {
        // A callback would wait for itself, and a forked child for threads that it does not have.
        if !is_in_callback() && self.process == std::process::id() {
            while self.tickets.load(Ordering::Acquire) > 0 {
                thread::sleep(Duration::from_micros(200));
            }
            self.inner.wait_for_callbacks();
        }
    }

    pub(crate) fn keep_running(&self) -> User {
        self.users.fetch_add(1, Ordering::Relaxed);
        User(self.this.upgrade().expect("a handle that is in use is live"))
    }
}

/// Keeps a rank running. The last one to go closes it, and waits for its callbacks.
pub(crate) struct User(Arc<bt_transport>);

impl Drop for User {
    fn drop(&mut self) {
        let is_last = self.0.users.fetch_sub(1, Ordering::AcqRel) == 1;
        // A stream that a callback has started during closing is the last for a second time.
        if is_last && !self.0.is_closed.swap(true, Ordering::Relaxed) {
            self.0.inner.close();
            self.0.wait_for_callbacks();
        }
    }
}

/// A `bt_done_fn` that has yet to return. Closing waits for it, unless that too is in a callback.
/// Either way the handle stays valid for it.
pub(crate) struct Ticket(Arc<bt_transport>);

impl Ticket {
    pub fn new(transport: Arc<bt_transport>) -> Self {
        transport.tickets.fetch_add(1, Ordering::Relaxed);
        Self(transport)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.tickets.fetch_sub(1, Ordering::Release);
    }
}

pub(crate) fn inner(transport: Option<&bt_transport>) -> Result<&Arc<dyn Transport>> {
    Ok(&required(transport, "transport")?.inner)
}

/// Gives the line of text that a peer passes to bt_connect, valid until bt_close. It contains
/// this rank's secret.
#[unsafe(no_mangle)]
pub extern "C" fn bt_address(
    transport: Option<&bt_transport>,
    out: Option<&mut *const c_char>,
) -> bt_status {
    put(out, || Ok(required(transport, "transport")?.address.as_ptr()))
}

/// Says where `rank` is, without waiting for it. A new address for a known rank, as after a
/// restart, fails the fetches from the old one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_connect(
    transport: Option<&bt_transport>,
    rank: u32,
    address: *const c_char,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers `address`.
        let address = unsafe { string(address, "address") }?.to_string_lossy().parse()?;
        inner(transport)?.connect(Rank(rank), &address)
    })
}

/// Forgets `rank`, and fails the fetches from it.
#[unsafe(no_mangle)]
pub extern "C" fn bt_disconnect(transport: Option<&bt_transport>, rank: u32) -> bt_status {
    guard(|| inner(transport).map(|transport| transport.disconnect(Rank(rank))))
}

/// Fails this rank's unfinished fetches, and keeps serving until every other rank of the job has
/// called this too or is lost. Every callback on the library's threads has returned when it does,
/// unless it is called from a callback. The handle still needs bt_close.
#[unsafe(no_mangle)]
pub extern "C" fn bt_shutdown(transport: Option<&bt_transport>) -> bt_status {
    guard(|| {
        let transport = required(transport, "transport")?;
        let result = transport.inner.shutdown();
        transport.wait_for_callbacks();
        result
    })
}

/// Frees the handle. Without bt_shutdown, the rank stops at once, which fails its fetches and its
/// readers', and it waits for callbacks as bt_shutdown does. A stream or a prefetch that is not yet
/// freed keeps the rank running, and freeing the last of them stops it and waits instead. Other
/// handles stay valid, and still need freeing.
///
/// From a callback it does not wait. Each bt_done_fn of the transport can still use the handle,
/// which is freed when the last of them has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_close(transport: *mut bt_transport) {
    guard(|| {
        if !transport.is_null() {
            // SAFETY: the handle came from `new_handle`, and has counted as a user since then.
            drop(User(unsafe { Arc::from_raw(transport) }));
        }
        Ok(())
    });
}
