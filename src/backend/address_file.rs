//! The file in `address_dir` through which `batch-transport status` finds a rank of a job.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::address::Address;
use crate::error::{Error, Result};
use crate::key::Rank;

pub(super) struct AddressFile {
    path: PathBuf,
    text: String,
}

impl AddressFile {
    /// Only its user can read it, since an address has the rank's secret.
    pub fn write(folder: &Path, rank: Rank, address: &Address) -> Result<Self> {
        let write = || -> io::Result<Self> {
            fs::create_dir_all(folder)?;
            let path = std::path::absolute(folder.join(format!("rank-{rank}.address")))?;
            let (mut file, text) = (NamedTempFile::new_in(folder)?, format!("{address}\n"));
            file.write_all(text.as_bytes())?;
            file.persist(&path)?;
            Ok(Self { path, text })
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
