//! Sends log records to the service thread of `package/batch_transport/_service.py`, from any thread.
//!
//! A datagram socket is the queue: it is bounded, and has no lock for a fork to catch.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use batch_transport::Config;
use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;
use rustix::net::SendFlags;

/// Above every level of `logging`.
const OFF: u8 = 100;

static SOCKET: AtomicI32 = AtomicI32::new(-1);
static LOST: AtomicU64 = AtomicU64::new(0);

/// Takes over a socket, which must stay open for good. With -1, nothing is sent.
#[pyfunction]
pub fn set_service_socket(socket: RawFd) {
    SOCKET.store(socket, Relaxed);
}

/// The level of `logging` that `BATCH_TRANSPORT_LOG` names. Opening reports a bad one.
#[pyfunction]
pub fn log_level() -> Option<u8> {
    Some(Config::log_level().ok()??.to_level().map_or(OFF, python_level))
}

fn python_level(level: Level) -> u8 {
    match level {
        Level::Error => 40,
        Level::Warn => 30,
        Level::Info => 20,
        Level::Debug | Level::Trace => 10,
    }
}

/// How many records have not fitted the socket since the last call.
#[pyfunction]
pub fn lost_logs() -> u64 {
    LOST.swap(0, Relaxed)
}

fn send(datagram: &[u8]) -> bool {
    let socket @ 0.. = SOCKET.load(Relaxed) else { return false };
    // SAFETY: `set_service_socket`'s caller never closes the socket.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    rustix::net::send(socket, datagram, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok()
}

/// Has the service thread look for memory to free. If the socket is full, it is about to do so anyway.
pub fn wake() {
    send(&[]);
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = python_level(record.level());
        if !send(format!("{level} {}", record.args()).as_bytes()) {
            LOST.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// Passes on every level but trace, so that `logging` may change its own at any time. A healthy
/// fetch logs nothing.
pub fn install_logger() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}
