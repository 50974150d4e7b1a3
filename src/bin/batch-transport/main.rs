//! The `batch-transport` command.

mod address_file;
mod bench;
mod get;
mod info;
mod output;
mod process;
mod serve;
mod status;
mod terminal;

use std::process::ExitCode;

use batch_transport::Config;
use clap::{Args, Parser, Subcommand};

use crate::terminal::Result;

/// Moves large batches between processes, over RDMA, sockets or shared memory.
#[derive(Parser)]
#[command(name = "batch-transport", version, after_help = EXAMPLES)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  batch-transport info
  batch-transport serve --address-file addr weights.bin &
  batch-transport get --address-file addr weights.bin -o copy.bin
  batch-transport status --address-file addr
  batch-transport bench --backend socket --size 64,64MiB

BATCH_TRANSPORT_* variables hold further settings, and BATCH_TRANSPORT_LOG=info shows the library's choices.";

#[derive(Subcommand)]
enum Command {
    /// Shows libfabric, its providers and devices, and the automatic choice
    Info(info::Options),
    /// Offers files under their names, until SIGINT or SIGTERM
    Serve(serve::Options),
    /// Fetches a file from `serve`
    Get(get::Options),
    /// Shows a running rank's keys, counters and pending work
    Status(status::Options),
    /// Measures fetches between processes
    Bench(bench::Options),
}

/// The options that override the environment's choice of network.
#[derive(Args)]
struct Network {
    /// auto, socket, fabric or host [default: auto]
    #[arg(long, value_name = "B")]
    backend: Option<String>,
    /// auto, tcp, shm, verbs, efa, cxi, or an exact name such as efa-rdm or 'tcp;ofi_rxm' [default: auto]
    #[arg(long, value_name = "P")]
    provider: Option<String>,
    /// The interfaces or RDMA devices to use, separated by commas
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
}

impl Network {
    fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        let Self { backend, provider, interface } = self;
        for (name, value) in
            [("backend", backend), ("provider", provider), ("interface", interface)]
        {
            if let Some(value) = value {
                config.set(name, value)?;
            }
        }
        Ok(config)
    }
}

fn main() -> ExitCode {
    // Each command reports a bad level, with the other settings.
    match Config::log_level() {
        Ok(Some(level)) => env_logger::Builder::new().filter_level(level).init(),
        _ => env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn")),
    }
    terminal::exit_code(match CommandLine::parse().command {
        Command::Info(options) => info::run(&options),
        Command::Serve(options) => serve::run(&options),
        Command::Get(options) => get::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Bench(options) => bench::run(&options),
    })
}
