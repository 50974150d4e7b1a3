//! Four processes each publish a batch, and compute on the others' while the next one arrives.
//!
//! ```sh
//! cargo run --release --example exchange
//! ```

use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io};

use batch_transport::{Bootstrap, Config, Request};

const RANKS: u32 = 4;
const BATCH_LEN: usize = 32 << 20;
const STEP_TIME: Duration = Duration::from_millis(200);
const KEY: &str = "coefficients";

fn main() -> ExitCode {
    let outcome = match &env::args().collect::<Vec<_>>()[1..] {
        [rank, folder] => run_rank(rank, folder),
        _ => start_ranks(),
    };
    outcome.map_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Stands in for a launcher such as `mpirun`.
fn start_ranks() -> Result<(), Box<dyn Error>> {
    let (program, folder) = (env::current_exe()?, tempfile::tempdir()?);
    let start = |rank: u32| Command::new(&program).arg(rank.to_string()).arg(folder.path()).spawn();
    let mut failed = false;
    for mut rank in (0..RANKS).map(start).collect::<io::Result<Vec<_>>>()? {
        failed |= !rank.wait()?.success();
    }
    if failed { Err("a rank failed".into()) } else { Ok(()) }
}

fn run_rank(rank: &str, folder: &str) -> Result<(), Box<dyn Error>> {
    let rank: u32 = rank.parse()?;
    // Left at `auto`, ranks on one host would share pages and never touch the network.
    let config = Config { provider: "tcp".into(), ..Config::from_env()? };
    let transport = batch_transport::open(config, Bootstrap::directory(folder, rank, RANKS))?;

    // Fill the batch in place. Publishing it copies nothing.
    let mut batch = transport.allocate(BATCH_LEN)?;
    batch.iter_mut().zip(contents(rank)).for_each(|(byte, value)| *byte = value);
    transport.publish(KEY, batch)?;

    // A fetch is in flight once it is made. This one waits for the owner to publish, so the ranks
    // need no barrier.
    let mut fetches = (1..RANKS)
        .map(|step| (rank + step) % RANKS)
        .map(|owner| (owner, transport.fetch(Request::new(owner, KEY).min_version(0))));
    let mut waits = Vec::new();
    let mut next = fetches.next();
    while let Some((owner, fetch)) = next {
        let asked = Instant::now();
        let batch = fetch.wait()?;
        waits.push(asked.elapsed());
        next = fetches.next();
        compute(owner, &batch)?;
    }

    println!(
        "rank {rank}: verified {} MiB over libfabric {}; blocked {:.1?} for the first batch, then {:.1?}",
        transport.stats().total.fabric_bytes >> 20,
        transport.info().provider.as_deref().unwrap_or_default(),
        waits[0],
        waits[1..].iter().sum::<Duration>(),
    );
    // Goes on serving until every rank has finished.
    Ok(transport.shutdown()?)
}

/// Bytes that depend on their owner and their offset.
fn contents(owner: u32) -> impl Iterator<Item = u8> {
    (0..BATCH_LEN as u32).map(move |at| (at.wrapping_mul(2_654_435_761) >> 24) as u8 ^ owner as u8)
}

/// Stands in for a kernel: it keeps this thread busy, and never calls the library.
fn compute(owner: u32, batch: &[u8]) -> Result<(), String> {
    let start = Instant::now();
    while start.elapsed() < STEP_TIME {
        if !batch.iter().copied().eq(contents(owner)) {
            return Err(format!("the batch of rank {owner} has wrong bytes"));
        }
    }
    Ok(())
}
