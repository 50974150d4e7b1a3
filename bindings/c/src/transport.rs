//! The transport's handle, its peers and its end.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use batch_transport::{Rank, Result, Transport};

use crate::args::{c_string, required, string};
use crate::callback::{Outstanding, is_in_callback};
use crate::report::InfoText;
use crate::status::{bt_status, guard, put};

/// One rank's end of a job: a store of its own batches, and a way to fetch everyone's.
pub struct bt_transport {
    pub(crate) inner: Arc<dyn Transport>,
    pub(crate) running: Arc<Running>,
    pub(crate) info: InfoText,
    address: CString,
}

impl bt_transport {
    pub(crate) fn new(inner: Arc<dyn Transport>) -> Self {
        let (info, address) = (InfoText::new(inner.info()), c_string(inner.address()));
        let running = Arc::new(Running {
            callbacks: Outstanding::new(),
            users: AtomicUsize::new(1),
            closed_handle: AtomicPtr::default(),
        });
        Self { inner, running, info, address }
    }

    /// Call only when the rank has stopped.
    fn wait_for_callbacks(&self) {
        // A callback would wait for itself.
        if !is_in_callback() {
            self.running.callbacks.wait();
            self.inner.wait_for_callbacks();
        }
    }

    pub(crate) fn keep_running(&self) -> User {
        self.running.users.fetch_add(1, Ordering::Relaxed);
        User(self.running.clone())
    }
}

/// What a transport's handle shares with its streams and prefetches.
pub(crate) struct Running {
    pub callbacks: Arc<Outstanding>,
    /// The handle until `bt_close`, and each [`User`].
    users: AtomicUsize,
    /// The handle after `bt_close`. Callbacks may use it until the last of them has returned.
    closed_handle: AtomicPtr<bt_transport>,
}

/// Keeps a rank running. The last one to go closes it, and waits for its callbacks.
pub(crate) struct User(Arc<Running>);

impl Drop for User {
    fn drop(&mut self) {
        if self.0.users.fetch_sub(1, Ordering::AcqRel) > 1 {
            return;
        }
        // It is null for a stream that a callback has started during closing.
        let handle = self.0.closed_handle.swap(ptr::null_mut(), Ordering::Relaxed);
        // SAFETY: the handle is live, since only the thread that has swapped it out frees it.
        if let Some(transport) = unsafe { handle.as_ref() } {
            transport.inner.close();
            transport.wait_for_callbacks();
            // SAFETY: the handle came from a box, and the program has given it up.
            drop(unsafe { Box::from_raw(handle) });
        }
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
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_close(transport: *mut bt_transport) {
    guard(|| {
        // SAFETY: the handle is null or live.
        if let Some(running) = unsafe { transport.as_ref() }.map(|open| open.running.clone()) {
            running.closed_handle.store(transport, Ordering::Relaxed);
            // The handle has counted as a user since it was made.
            drop(User(running));
        }
        Ok(())
    });
}
