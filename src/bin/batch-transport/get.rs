//! `get`: streams one batch from `serve` into a file.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use batch_transport::{
    Address, Bootstrap, Config, Error, ErrorKind, Rank, Request, Span, Transport,
};

use crate::output::{Output, Readers, replaced_by, same_file};
use crate::serve::SERVER;
use crate::terminal::{self, Result, cannot};
use crate::{Network, address_file};

const CLIENT: Rank = Rank(1);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batch-transport get --address-file addr weights.bin -o copy.bin
  batch-transport get --address-file addr weights.bin --range 0..4KiB -o - | xxd
  batch-transport get --address-file /shared/addr weights.bin -o copy.bin

To be reached from another host without RDMA, `serve` needs --interface or --advertise.")]
pub struct Options {
    #[command(flatten)]
    network: Network,
    /// The file that `serve` wrote its address to
    #[arg(long, value_name = "PATH")]
    address_file: PathBuf,
    /// The name of a served file, without its folder
    key: OsString,
    /// The file to write, whole or not at all; - is stdout
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The time allowed without progress [default: 30]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    timeout: Option<String>,
    /// Only these bytes. END is exclusive; either may be left out, or have a unit
    #[arg(long, value_name = "START..END", value_parser = parse_range)]
    range: Option<Span>,
}

fn parse_range(text: &str) -> std::result::Result<Span, String> {
    let malformed = || "write a range as START..END, such as 0..4096 or 1MiB..".to_string();
    let offset = |text: &str| match text.trim() {
        "" => Ok(None),
        // `1...5` must not become 1 to 0.5.
        text if text.starts_with('.') => Err(malformed()),
        text => parse_size::parse_size(text).map(Some).map_err(|_| malformed()),
    };
    let (start, end) = text.split_once("..").ok_or_else(malformed)?;
    let span = Span { start: offset(start)?.unwrap_or(0), end: offset(end)? };
    match span.end {
        Some(end) if end < span.start => Err("the range ends before it starts".into()),
        _ => Ok(span),
    }
}

pub fn run(options: &Options) -> Result {
    let mut config = options.network.config()?;
    if let Some(timeout) = &options.timeout {
        config.set("timeout", timeout)?;
    }
    let (address_file, out) = (&options.address_file, &options.output);
    let address =
        address_file::read(address_file).map_err(cannot("read an address from", address_file))?;
    check_output(options).map_err(cannot("write", out))?;
    let explain = |error| explain(&error, options);
    let transport = connect(config, CLIENT, &address).map_err(explain)?;
    // Only now, since libfabric has signal handlers of its own while it loads.
    let mut output = Output::create(out, Readers::Usual).map_err(cannot("write", out))?;
    output.discard_on_signal()?;

    let mut request = Request::new(SERVER, options.key.as_bytes());
    request.selection = options.range.unwrap_or_default().into();
    let mut stream = transport.stream(request);

    let bar = terminal::byte_bar(options.key.display(), stream.total_len().map_err(explain)?);
    while let Some(piece) = stream.next_piece().map_err(explain)? {
        output.file.write_all(&piece).map_err(cannot("write", out))?;
        bar.inc(piece.len() as u64);
    }
    output.commit().map_err(cannot("write", out))?;

    let total = transport.stats().total;
    log::info!(
        "fetched {} bytes through the fabric, {} over sockets and {} on this host",
        total.fabric_bytes,
        total.socket_bytes,
        total.shared_bytes + total.copied_bytes
    );
    // Lets the last release reach the server, which would otherwise wait out a lease.
    drop(stream);
    _ = transport.shutdown();
    Ok(())
}

/// Under `auto`, a server that this host's own choice cannot reach is met on its own network.
pub fn connect(
    config: Config,
    rank: Rank,
    server: &Address,
) -> batch_transport::Result<Arc<dyn Transport>> {
    let attempt = |config| -> batch_transport::Result<_> {
        // A job's folder of addresses may be in the environment.
        let transport =
            batch_transport::open(Config { address_dir: None, ..config }, Bootstrap::manual(rank))?;
        transport.connect(SERVER, server).map(|()| transport)
    };
    let is_automatic = config.backend == "auto" && config.provider == "auto";
    match (attempt(config.clone()), server.provider()) {
        (Err(error), Some(provider))
            if error.kind() == ErrorKind::Incompatible && config.provider == "auto" =>
        {
            attempt(Config { provider, ..config })
        }
        (Err(error), None) if error.kind() == ErrorKind::Incompatible && is_automatic => {
            attempt(Config { backend: "socket".into(), ..config }).or(Err(error))
        }
        (outcome, _) => outcome,
    }
}

/// Refuses the slips that would destroy a file which the user did not mean to replace.
fn check_output(options: &Options) -> Result {
    let Some(older) = replaced_by(&options.output)? else { return Ok(()) };
    if fs::metadata(&options.address_file).is_ok_and(|file| same_file(&file, &older)) {
        return Err("it is the address file; choose another -o".into());
    }
    // The shell turns `-o *.bin` into `-o a.bin b.bin`, which reads as an output and a key.
    let arguments: Vec<_> = std::env::args_os().collect();
    let names = [options.output.clone().into(), options.key.clone()];
    if arguments.windows(2).any(|pair| pair == names)
        && fs::metadata(&options.key).is_ok_and(|file| !same_file(&file, &older))
    {
        let key = options.key.display();
        let doubt = format!("it and {key} are both files here, as if a pattern had followed -o");
        return Err(format!("{doubt}; to replace it, put the key before -o").into());
    }
    Ok(())
}

/// Words the library's error for someone who knows files and options, not ranks and settings.
fn explain(error: &Error, options: &Options) -> String {
    let hint = match error.kind() {
        ErrorKind::NotFound => "; a key is the name of a served file, without its folder",
        ErrorKind::PeerLost => "; is that `serve` still running?",
        _ => "",
    };
    let (key, server) = (&options.key, options.address_file.display());
    format!("cannot get {key:?} from the server in {server}: {}{hint}", error.message())
}
