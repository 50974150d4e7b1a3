//! The shm provider's files, which a killed rank leaves behind.
//!
//! Each name says which process made it, so a later rank can tell that it is safe to remove.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Pid, geteuid, test_kill_process};

use super::names::FILE_PREFIX;
use crate::address::HostId;
use crate::error::{Error, Result};

const DIRECTORY: &str = "/dev/shm";

/// Starts the names of processes whose ids mean to us what they mean to them.
fn prefix() -> Result<String> {
    let namespace = fs::metadata("/proc/self/ns/pid")
        .map_err(|error| Error::os("identify the process id namespace", error))?;
    Ok(format!("{FILE_PREFIX}{:x}-{:x}-", HostId::current()?.boot, namespace.ino()))
}

/// Removes dead ranks' files, and gives a name that no endpoint has had.
pub(super) fn new_name() -> Result<CString> {
    let prefix = prefix()?;
    sweep(Path::new(DIRECTORY), &prefix);
    let unique = u64::from_le_bytes(crate::random()?);
    Ok(CString::new(format!("{prefix}{}-{unique:x}", std::process::id())).unwrap_or_default())
}

/// Removes the file of the endpoint called `name`, so that no new peer finds it.
pub(super) fn unlink(name: &[u8]) {
    let name = String::from_utf8_lossy(name);
    let _ = fs::remove_file(Path::new(DIRECTORY).join(name.trim_end_matches('\0')));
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
