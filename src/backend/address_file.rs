//! The file in `address_dir` through which `batch-transport status` finds a rank of a job.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use crate::address::Address;
use crate::error::{Error, Result};
use crate::fork::Unshared;
use crate::key::Rank;
use crate::os;

pub(super) struct AddressFile {
    path: PathBuf,
    text: String,
    /// Its lock shows that the rank is alive.
    _file: Unshared<File>,
}

/// Gives `file` this name, unless that is a live rank's.
fn rename(file: &TempPath, to: &Path) -> io::Result<bool> {
    let is_live = |it: File| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock));
    match fs::hard_link(file, to) {
        Ok(()) => Ok(true),
        Err(_) if File::open(to).is_ok_and(is_live) => Ok(false),
        Err(_) => fs::rename(file, to).map(|()| true),
    }
}

impl AddressFile {
    /// Only its user can read it, since an address has the rank's secret.
    pub fn write(folder: &Path, rank: Rank, address: &Address) -> Result<Self> {
        let write = || -> io::Result<Self> {
            os::make_folder(folder)?;
            let (mut file, temporary) = NamedTempFile::new_in(folder)?.into_parts();
            let text = format!("{address}\n");
            file.write_all(text.as_bytes())?;
            // On a file system without locks, a later rank takes the name.
            let _ = file.try_lock();
            let _file = Unshared::open(|| io::Result::Ok(file))?;
            for name in rank.file_names("address") {
                let path = std::path::absolute(folder.join(name))?;
                if rename(&temporary, &path)? {
                    return Ok(Self { path, text, _file });
                }
            }
            unreachable!("the names never end")
        };
        write().map_err(|error| {
            Error::invalid(format!("cannot write an address in {}: {error}", folder.display()))
        })
    }

    /// Leaves a file that a later rank has written.
    pub fn remove(&self) {
        if fs::read_to_string(&self.path).is_ok_and(|it| it == self.text) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
