//! What the kernel says about this process.

use std::ffi::c_int;
use std::{fs, io};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// The first word after `name:` in a file such as `/proc/self/status`.
fn field(path: &str, name: &str) -> io::Result<String> {
    let text = fs::read_to_string(path)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let word = value.and_then(|value| value.split_whitespace().next());
    word.map(String::from).ok_or_else(|| io::Error::other(format!("{path} has no {name}")))
}

/// A field that `/proc` gives in KiB.
pub fn bytes_in(path: &str, name: &str) -> io::Result<u64> {
    Ok(field(path, name)?.parse::<u64>().map_err(io::Error::other)? << 10)
}

pub fn peak_memory() -> io::Result<u64> {
    bytes_in("/proc/self/status", "VmHWM")
}

/// Starts the peak again from the memory in use now. Where that is refused, it stays an upper bound.
pub fn reset_peak_memory() {
    _ = fs::write("/proc/self/clear_refs", "5");
}

/// The signals that ask a command to end. Under `nohup`, SIGHUP is not one.
pub fn ending_signals() -> Vec<c_int> {
    let ignored = field("/proc/self/status", "SigIgn").ok();
    let ignored = ignored.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let hangup = (ignored & 1 << (SIGHUP - 1) == 0).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hangup).collect()
}
