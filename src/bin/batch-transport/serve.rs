//! `serve`: offers files until a signal comes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use batch_transport::{Batch, BatchWriter, Bootstrap, Key, Rank, Transport};
use indicatif::HumanBytes;
use signal_hook::iterator::Signals;

use crate::output::same_file;
use crate::terminal::{self, Result, cannot};
use crate::{Network, address_file, process};

/// The rank that `get` knows the server by.
pub const SERVER: Rank = Rank(0);
const READ_LEN: usize = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batch-transport serve --address-file addr data/*.bin
  batch-transport serve --interface eth0 --address-file /shared/addr weights.bin
  batch-transport serve --port 7000 --advertise node1.example.org --address-file addr weights.bin

Without RDMA, --interface or --advertise, it takes connections only from this host. Whoever can
read the address file can fetch the files.")]
pub struct Options {
    #[command(flatten)]
    network: Network,
    /// The port to listen on, or a range such as 7000-7063 [default: any free one]
    #[arg(long, value_name = "PORT[-LAST]")]
    port: Option<String>,
    /// Where others reach this server, if that is no address of its own, as behind NAT
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Where to write this server's address, once every file can be fetched. It replaces only an
    /// earlier address or an empty file
    #[arg(long, value_name = "PATH")]
    address_file: PathBuf,
    /// The files to copy into memory. Each one's key is its name without the folder
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Result {
    let keys = keys_of(options)?;
    let path = &options.address_file;
    let unwritable = cannot("write the address file", path);
    address_file::check(path).map_err(&unwritable)?;
    // Reading may block on a pipe or a slow disk, and until the address is out nothing needs undoing.
    let loading = Arc::new(AtomicBool::new(true));
    for signal in process::ending_signals() {
        signal_hook::flag::register_conditional_shutdown(signal, 0, loading.clone())?;
    }
    let mut signals = Signals::new(process::ending_signals())?;

    let mut config = options.network.config()?;
    for (name, value) in [("port", &options.port), ("advertise", &options.advertise)] {
        value.iter().try_for_each(|value| config.set(name, value))?;
    }
    let is_outward = !config.interface.is_empty() || !config.advertise.is_empty();
    let transport = batch_transport::open(config, Bootstrap::manual(SERVER))?;
    for (path, key) in options.files.iter().zip(keys) {
        transport.publish(key, load(&*transport, path).map_err(cannot("read", path))?)?;
    }

    loading.store(false, Ordering::SeqCst);
    let written = address_file::write(path, transport.address()).map_err(unwritable)?;
    let (stats, info) = (transport.stats(), transport.info());
    let sockets = Vec::from_iter(transport.address().sockets().iter().map(ToString::to_string));
    terminal::note(format_args!(
        "serving {} file{} ({}) {}; the address is in {}",
        stats.batches,
        if stats.batches == 1 { "" } else { "s" },
        HumanBytes(stats.stored_bytes),
        match &info.provider {
            Some(name) => format!("over {name}"),
            None if is_outward && !sockets.is_empty() => format!("at {}", sockets.join(", ")),
            None => "on this host".into(),
        },
        path.display(),
    ));

    signals.forever().next();
    drop(written);
    // `shutdown` would wait for readers, however slow. Dropping fails their fetches.
    drop(transport);
    Ok(())
}

/// Finds the mistakes in the list of files before the first one is copied.
fn keys_of(options: &Options) -> Result<Vec<Key>> {
    let address_file = fs::metadata(&options.address_file).ok();
    let mut paths = HashMap::new();
    let keys = options.files.iter().map(|path| {
        let shown = path.display();
        let file = fs::metadata(path).map_err(cannot("read", path))?;
        let Some(name) = path.file_name().filter(|_| !file.is_dir()) else {
            return Err(format!("{shown} is a directory; name the files in it").into());
        };
        if address_file.as_ref().is_some_and(|address_file| same_file(address_file, &file)) {
            return Err(format!("{shown} is also the address file, which would replace it").into());
        }
        if let Some(earlier) = paths.insert(name, path) {
            let earlier = earlier.display();
            let clash = format!("{earlier} and {shown} have the same name, {name:?}");
            return Err(format!("{clash}; a file's name is its key, so rename one").into());
        }
        Ok(Key::from(name.as_bytes()))
    });
    keys.collect()
}

fn load(transport: &dyn Transport, path: &Path) -> io::Result<Batch> {
    let file = File::open(path)?;
    // Only a first guess: pipes and the files of /proc have no length.
    let len = file.metadata()?.len();
    let mut writer = BatchWriter::new(transport.allocate(len as usize)?);
    let file = terminal::byte_bar(path.display(), len).wrap_read(file);
    io::copy(&mut BufReader::with_capacity(READ_LEN, file), &mut writer)?;
    Ok(writer.finish()?)
}
