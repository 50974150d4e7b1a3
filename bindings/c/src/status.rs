//! Errors as C sees them, and the guard that keeps panics on this side.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use batch_transport::{Error, ErrorKind, Result};

use self::bt_status::*;
use crate::args::{c_string, required, string};

/// How a call ended. Errors are negative.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum bt_status {
    /// It succeeded.
    BT_OK = 0,
    /// The wait ended first. The work goes on.
    BT_PENDING = 1,
    /// A stream, a prefetch or a list of futures has given everything.
    BT_END = 2,
    /// The owner has no batch under the key. An empty batch is not this.
    BT_NOT_FOUND = -1,
    /// Progress stopped, or a request's deadline passed.
    BT_TIMEOUT = -2,
    /// The peer has exited, or was replaced by a new process.
    BT_PEER_LOST = -3,
    /// No address is known for the rank.
    BT_UNKNOWN_RANK = -4,
    /// The version or generation that was asked for is gone.
    BT_CHANGED = -5,
    /// A selection ends past the end of the batch.
    BT_OUT_OF_RANGE = -6,
    /// The bytes do not fit the caller's memory or the request's max_len.
    BT_TOO_LARGE = -7,
    /// The bytes that arrived do not match the owner's checksum.
    BT_BAD_CHECKSUM = -8,
    /// This transport or the owner is shutting down.
    BT_CLOSING = -9,
    /// A setting, an address or an argument is not valid.
    BT_INVALID_INPUT = -10,
    /// A stated limit, such as that on a key's length, was passed.
    BT_LIMIT = -11,
    /// Memory could not be allocated or registered.
    BT_OUT_OF_MEMORY = -12,
    /// libfabric, or the provider that was asked for, cannot be used on this host.
    BT_UNAVAILABLE = -13,
    /// The peer uses another provider or wire version, or cannot be reached from this host.
    BT_INCOMPATIBLE = -14,
    /// The ranks could not exchange their addresses.
    BT_BOOTSTRAP = -15,
    /// The peer sent an answer that makes no sense.
    BT_PROTOCOL = -16,
    /// A call to libfabric or the operating system failed, or the library met a bug of its own.
    BT_FAILED = -17,
}

impl From<ErrorKind> for bt_status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::NotFound => BT_NOT_FOUND,
            ErrorKind::Timeout => BT_TIMEOUT,
            ErrorKind::PeerLost => BT_PEER_LOST,
            ErrorKind::UnknownRank => BT_UNKNOWN_RANK,
            ErrorKind::Changed => BT_CHANGED,
            ErrorKind::OutOfRange => BT_OUT_OF_RANGE,
            ErrorKind::TooLarge => BT_TOO_LARGE,
            ErrorKind::Checksum => BT_BAD_CHECKSUM,
            ErrorKind::Closing => BT_CLOSING,
            ErrorKind::InvalidInput => BT_INVALID_INPUT,
            ErrorKind::Limit => BT_LIMIT,
            ErrorKind::OutOfMemory => BT_OUT_OF_MEMORY,
            ErrorKind::Unavailable => BT_UNAVAILABLE,
            ErrorKind::Incompatible => BT_INCOMPATIBLE,
            ErrorKind::Bootstrap => BT_BOOTSTRAP,
            ErrorKind::Protocol => BT_PROTOCOL,
            _ => BT_FAILED,
        }
    }
}

impl From<()> for bt_status {
    fn from((): ()) -> Self {
        BT_OK
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
    static PEER: Cell<i64> = const { Cell::new(-1) };
}

/// The message of this thread's latest error, or "". It is valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn bt_last_error() -> *const c_char {
    // An `atexit` handler runs after its thread's locals have gone.
    let gone = c"no message is kept once the thread is exiting".as_ptr();
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(gone)
}

/// The rank that this thread's latest error is about, or -1: the owner of a fetch, or the rank that
/// a barrier has lost.
#[unsafe(no_mangle)]
pub extern "C" fn bt_last_error_peer() -> i64 {
    PEER.get()
}

/// For wrappers that check arguments of their own: makes `message` this thread's latest error, and
/// returns BT_INVALID_INPUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_refuse(message: *const c_char) -> bt_status {
    // SAFETY: the contract covers `message`.
    guard::<()>(|| Err(invalid(unsafe { string(message, "message") }?.to_string_lossy())))
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn bt_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The error inside one from a writer or a stream.
pub(crate) fn from_io(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::new(ErrorKind::Failed, other.to_string()))
}

/// Runs the body of an exported function. An error or a panic becomes a status and a message.
pub(crate) fn guard<S: Into<bt_status>>(body: impl FnOnce() -> Result<S>) -> bt_status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or("no message");
        Err(Error::new(ErrorKind::Failed, format!("a bug in batch-transport: {text}")))
    });
    result.map(Into::into).unwrap_or_else(|error| {
        let _ = MESSAGE.try_with(|message| message.replace(c_string(&error)));
        PEER.set(error.peer().map_or(-1, |peer| peer.0.into()));
        error.kind().into()
    })
}

/// Guards a function that gives a new handle, or else a status that is not an error.
pub(crate) fn give_or<T>(
    out: Option<&mut *mut T>,
    body: impl FnOnce() -> Result<Result<T, bt_status>>,
) -> bt_status {
    guard(|| {
        let out = required(out, "out")?;
        *out = ptr::null_mut();
        Ok(body()?.map_or_else(
            |status| status,
            |handle| {
                *out = Box::into_raw(Box::new(handle));
                BT_OK
            },
        ))
    })
}

/// Guards a function that gives a new handle.
pub(crate) fn give<T>(out: Option<&mut *mut T>, body: impl FnOnce() -> Result<T>) -> bt_status {
    give_or(out, || body().map(Ok))
}

/// Guards a function that gives a plain value.
pub(crate) fn put<T: Copy>(out: Option<&mut T>, body: impl FnOnce() -> Result<T>) -> bt_status {
    guard(|| {
        let out = required(out, "out")?;
        body().map(|value| *out = value)
    })
}

/// Guards a function that returns a field of a handle, or `otherwise` for NULL.
pub(crate) fn field<H, T>(handle: Option<H>, otherwise: T, read: impl FnOnce(H) -> T) -> T {
    let mut value = otherwise;
    guard(|| required(handle, "the handle").map(|handle| value = read(handle)));
    value
}

/// Guards a destructor.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let mut out = ptr::dangling_mut::<u8>();
        assert_eq!(give(Some(&mut out), || panic!("out of\0luck")), BT_FAILED);
        assert!(out.is_null());
        MESSAGE.with_borrow(|message| {
            assert_eq!(message.as_c_str(), c"a bug in batch-transport: out of\\0luck");
        });
    }
}
