//! The shm provider's files, which a killed rank leaves behind.
//!
//! Each name says which process made it, so a later rank can tell that it is safe to remove.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, geteuid, test_kill_process};

use super::calls::{Call, Errno};
use super::names::FILE_PREFIX;
use crate::address::HostId;
use crate::error::{Error, Result};

const DIRECTORY: &str = "/dev/shm";
/// The size of the provider's table of peers.
pub(super) const MAX_PEERS: usize = 256;

/// Starts the names of processes whose ids mean to us what they mean to them.
fn prefix() -> Result<String> {
    let namespace = fs::metadata("/proc/self/ns/pid")
        .map_err(|error| Error::os("identify the process id namespace", error))?;
    Ok(format!("{FILE_PREFIX}{:x}-{:x}-", HostId::current().boot, namespace.ino()))
}

/// Removes dead ranks' files, and gives a name that no endpoint has had.
pub(super) fn new_name() -> Result<CString> {
    let prefix = prefix()?;
    sweep(Path::new(DIRECTORY), &prefix);
    let unique = u64::from_le_bytes(crate::random()?);
    Ok(CString::new(format!("{prefix}{}-{unique:x}", std::process::id())).unwrap_or_default())
}

fn file_of(name: &[u8], suffix: &str) -> PathBuf {
    let name = String::from_utf8_lossy(name);
    Path::new(DIRECTORY).join(format!("{}{suffix}", name.trim_end_matches('\0')))
}

/// Lists the peers of the endpoint called `name`, as hashes of their names, in order of arrival.
fn peer_list(name: &[u8]) -> PathBuf {
    file_of(name, "-peers")
}

pub(super) fn create_peer_list(name: &[u8]) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(peer_list(name)).map(drop)
}

/// Takes a place for each of two endpoints among the other's peers.
///
/// The provider does not refuse a peer past its limit: that peer overwrites another's entry as soon
/// as it calls. So the ranks keep count themselves, before they call.
pub(super) fn claim_places(ours: &[u8], theirs: &[u8]) -> Call {
    let errno = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Errno::GONE,
        _ => Errno(error.raw_os_error().unwrap_or(libc::EIO)),
    };
    let open = |name| File::options().read(true).append(true).open(peer_list(name)).map_err(errno);
    let (our_list, their_list) = (open(ours)?, open(theirs)?);
    claim_place(our_list, theirs).map_err(errno)?.then_some(()).ok_or(Errno::FULL)?;
    claim_place(their_list, ours).map_err(errno)?.then_some(()).ok_or(Errno::PEER_IS_FULL)
}

/// Says whether `name` is among the first in `list`. Appending is atomic, so this needs no lock.
fn claim_place(mut list: File, name: &[u8]) -> io::Result<bool> {
    let hash = twox_hash::XxHash3_64::oneshot(name).to_le_bytes();
    loop {
        // Two ranks that meet may both write each one's name.
        let mut bytes = [0; 2 * MAX_PEERS * 8];
        let len = list.read_at(&mut bytes, 0)?;
        let mut seen = std::collections::BTreeSet::new();
        let peers = bytes[..len].as_chunks().0.iter().filter(|&&peer| seen.insert(peer));
        let is_listed = peers.take(MAX_PEERS).any(|&peer| peer == hash);
        if is_listed || seen.len() == MAX_PEERS || len == bytes.len() {
            return Ok(is_listed);
        }
        list.write_all(&hash)?;
    }
}

/// Removes the files of the endpoint called `name`, so that no new peer finds it.
pub(super) fn unlink(name: &[u8]) {
    for file in [file_of(name, ""), peer_list(name)] {
        let _ = fs::remove_file(file);
    }
}

fn sweep(directory: &Path, prefix: &str) {
    let maker = |name: &str| {
        let (pid, _unique) = name.strip_prefix(prefix)?.split_once('-')?;
        Pid::from_raw(pid.parse().ok().filter(|&pid| pid > 0)?)
    };
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(maker)
            && entry.metadata().is_ok_and(|file| file.uid() == geteuid().as_raw())
            && test_kill_process(pid) == Err(rustix::io::Errno::SRCH)
            && fs::remove_file(entry.path()).is_ok()
        {
            log::debug!("removed {}, which a dead rank left", entry.path().display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_dead_ranks_files_are_swept() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let (prefix, dead, alive) = (prefix().unwrap(), child.id(), std::process::id());
        let files = [
            (format!("{prefix}{dead}-1f"), false),
            (format!("{prefix}{alive}-1f"), true),
            (format!("{FILE_PREFIX}0-0-{dead}-1f"), true),
            (format!("{dead}:0:0"), true),
        ];
        let directory = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, _)| fs::write(directory.path().join(name), "").unwrap());
        sweep(directory.path(), &prefix);
        for (name, stays) in files {
            assert_eq!(directory.path().join(&name).exists(), stays, "{name}");
        }
    }
}
