//! The file through which `serve` tells `get` where it is.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use batch_transport::Address;

use crate::output::{Output, Readers, replaced_by};
use crate::terminal::Result;

/// Longer than any address, so that naming a huge file by mistake costs nothing.
const MAX_LEN: u64 = 1 << 20;

fn text_of(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_LEN).read_to_end(&mut bytes)?;
    // Windows PowerShell saves text as UTF-16, after this mark.
    if let Some(units) = bytes.strip_prefix(b"\xff\xfe") {
        let units: Vec<_> = units.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
        return Ok(String::from_utf16_lossy(&units));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn read(path: &Path) -> Result<Address> {
    match text_of(path)?.as_str() {
        "" => Err("it is empty; is that `serve` running, and has it loaded its files?".into()),
        text => Ok(text.parse()?),
    }
}

/// Fails if [`write`] would, or if it would destroy anything but an earlier address.
pub fn check(path: &Path) -> Result {
    match replaced_by(path)? {
        Some(older) if older.len() > 0 && text_of(path)?.parse::<Address>().is_err() => {
            Err("it exists and holds no address; choose another --address-file, or remove it"
                .into())
        }
        None if fs::metadata(path).is_ok_and(|special| special.file_type().is_block_device()) => {
            Err("it is a block device; choose another --address-file".into())
        }
        // Opening a FIFO would wait for its reader, and closing it would end the reader's input.
        None if fs::metadata(path).is_ok_and(|special| !special.is_dir()) => Ok(()),
        _ => Ok(Output::create(path, Readers::OnlyOwner).map(drop)?),
    }
}

/// Empties the file when dropped, so that nobody takes it for the next server's.
pub struct Written {
    /// `None` for stdout, a device or a FIFO.
    file: Option<File>,
    path: PathBuf,
    address: Address,
}

pub fn write(path: &Path, address: Address) -> Result<Written> {
    // Loading the files takes long enough for something else to have come.
    check(path)?;
    let mut output = Output::create(path, Readers::OnlyOwner)?;
    output.file.write_all(format!("{address}\n").as_bytes())?;
    // Through its descriptor and not its name, which a later server may take over.
    let file = output.is_new_file().then(|| output.file.try_clone()).transpose()?;
    output.commit()?;
    Ok(Written { file, path: path.into(), address })
}

impl Drop for Written {
    fn drop(&mut self) {
        // Someone may have written other contents into the same file.
        if let Some(file) = &self.file
            && self.path.is_file()
            && read(&self.path).is_ok_and(|found| found == self.address)
        {
            _ = file.set_len(0);
        }
    }
}
