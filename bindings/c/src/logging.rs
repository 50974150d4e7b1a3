//! The log.

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::{Arc, Mutex, OnceLock};

use batch_transport::{Config, Error, ErrorKind};
use log::{LevelFilter, Log, Metadata, Record};

use crate::args::c_string;
use crate::callback::{Context, lock};
use crate::fork::between_forks;
use crate::status::{bt_status, guard, invalid};

/// Log level: nothing.
pub const BT_LOG_OFF: c_int = 0;
/// Log level: a transport has stopped working.
pub const BT_LOG_ERROR: c_int = 1;
/// Log level: trouble that no call reports, such as a lost peer or a long wait. It is the default.
pub const BT_LOG_WARN: c_int = 2;
/// Log level: choices, such as that of the provider.
pub const BT_LOG_INFO: c_int = 3;
/// Log level: details for finding faults.
pub const BT_LOG_DEBUG: c_int = 4;
/// Log level: everything.
pub const BT_LOG_TRACE: c_int = 5;

/// Receives one line of the log, without a newline. It runs on any thread, one call at a time,
/// and must not call the library.
pub type bt_log_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, level: c_int, message: *const c_char)>;

/// Sends the whole process's log, up to `level`, to `log`; or to stderr, if that is NULL. When
/// this returns, an earlier function is no longer in use. A program that never calls it logs to
/// stderr, up to BT_LOG_WARN or the level that BATCH_TRANSPORT_LOG names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_set_log(
    level: c_int,
    log: bt_log_fn,
    context: *mut c_void,
) -> bt_status {
    guard(|| {
        let filter = LevelFilter::iter().zip(BT_LOG_OFF..=BT_LOG_TRACE).find(|it| it.1 == level);
        let (filter, _) = filter.ok_or_else(|| invalid(format!("{level} is not a log level")))?;
        if !install() {
            let message = "Rust code in this program has already installed a logger";
            return Err(Error::new(ErrorKind::Failed, message));
        }
        in_turn(|| between_forks(|| *lock(&SINK) = (log, Context(context))));
        log::set_max_level(filter);
        Ok(())
    })
}

/// The first call starts the log at its default. Says whether the logger is ours.
pub(crate) fn install() -> bool {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    // Opening reports a bad level, with the other settings.
    let level = || Config::log_level().ok().flatten().unwrap_or(LevelFilter::Warn);
    let install = || log::set_logger(&Logger).map(|()| log::set_max_level(level())).is_ok();
    between_forks(|| *INSTALLED.get_or_init(install))
}

static SINK: Mutex<(bt_log_fn, Context)> = Mutex::new((None, Context(std::ptr::null_mut())));

/// Runs `work` while no other thread of this process does. The program's log function runs here,
/// so a fork cannot wait for the lock. Each process has its own instead.
fn in_turn(work: impl FnOnce()) {
    static TURN: Mutex<Option<(u32, Arc<Mutex<()>>)>> = Mutex::new(None);
    let process = std::process::id();
    let turn = between_forks(|| {
        let mut turn = lock(&TURN);
        turn.take_if(|(owner, _)| *owner != process);
        turn.get_or_insert_with(|| (process, Arc::default())).1.clone()
    });
    let _turn = lock(&turn);
    work();
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let (level, message) = (record.level(), record.args());
        in_turn(|| match between_forks(|| *lock(&SINK)) {
            // SAFETY: the contract covers the callback, which the turn keeps from being replaced.
            (Some(log), context) => unsafe {
                log(context.0, level as c_int, c_string(message).as_ptr());
            },
            (None, _) if self.enabled(record.metadata()) => {
                // One write, so that the lines of different ranks do not mix.
                let line = format!("batch-transport: {level}: {message}\n");
                // SAFETY: the descriptor is never closed here. `io::stderr` would take a lock that
                // a fork can catch.
                let _ =
                    ManuallyDrop::new(unsafe { File::from_raw_fd(2) }).write_all(line.as_bytes());
            }
            (None, _) => {}
        });
    }

    fn flush(&self) {}
}
