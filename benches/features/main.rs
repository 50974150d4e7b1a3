//! Measures what `batch-transport bench` does not: streams, many keys, memory and idleness.
//!
//! ```sh
//! BATCH_TRANSPORT_PROVIDER=tcp cargo bench --bench features -- stream
//! ```
//!
//! It starts its own ranks, of which rank 0 owns the batches, and prints one line of JSON.

mod awaiting;
mod footprint;
mod one_host;
mod rails;
mod rows;
mod scripted;
mod speed;

// The ranks start, keep in step and check their bytes as those of `bench` do.
#[path = "../../src/bin/batch-transport/bench/content.rs"]
mod content;
#[path = "../../src/bin/batch-transport/bench/launch.rs"]
mod launch;
#[path = "../../src/bin/batch-transport/process.rs"]
#[expect(dead_code)]
mod process;
#[path = "../../src/bin/batch-transport/bench/team.rs"]
mod team;
#[path = "../../src/bin/batch-transport/terminal.rs"]
#[expect(dead_code)]
mod terminal;

use std::process::ExitCode;

use batch_transport::Config;
use clap::{Parser, ValueEnum};
use serde_json::json;

use crate::content::Content;
use crate::launch::OwnRank;
use crate::team::Team;
use crate::terminal::Result;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const OWNER: u32 = 0;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// A stream of 4 GiB against a whole fetch, and the stream's peak memory
    Stream,
    /// 1,000 keys of 1 KiB in one call, against one after another
    ManyKeys,
    /// 4,096 rows of 64 and of 512 B in one request, by a stride and by a list
    Rows,
    /// 256 MiB as one batch, and as batches of 1 MiB, over all rails
    Rails,
    /// 64 B from an owner that has been idle
    Wake,
    /// 64 MiB from an owner as it ships, against one that never sleeps
    Serving,
    /// 1 GiB into an empty pool
    FirstFetch,
    /// 64 B fetches beside a running fetch of 1 GiB from the same owner
    Beside,
    /// 64 B fetches awaited in a task on tokio, against `wait`
    Await,
    /// The requester's peak memory for one fetch of 1 GiB
    OneFetch,
    /// Peak memory while prefetching 16 batches of 64 MiB under a budget of 256 MiB
    Prefetch,
    /// The processor time of connected ranks with nothing to do
    Idle,
    /// The memory that four readers of 1 GiB add to their host
    Readers,
    /// 64 B and 4 KiB from two threads at once
    Threads,
    /// 1 MiB that was asked for before it was published
    Awaited,
    /// Publishing a copy against `memcpy`, and a writer against `allocate`
    Publishing,
    /// 4,000 batches of 1 MiB under `ulimit -n 1024`
    ManyBatches,
}

#[derive(Parser)]
struct Options {
    scenario: Option<Scenario>,
    /// Be this rank, and do as standard input says
    #[arg(long, value_name = "RANK", conflicts_with = "scenario")]
    scripted: Option<u32>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    terminal::exit_code(match Options::parse() {
        Options { scenario: Some(scenario), .. } => run(scenario),
        Options { scripted: Some(rank), .. } => scripted::run(rank),
        _ => terminal::print("Name a scenario (see --help), or run benches/compare."),
    })
}

fn run(scenario: Scenario) -> Result {
    let ranks = if scenario == Scenario::Readers { 5 } else { 2 };
    let Some(me) = OwnRank::current()? else { return launch::run_ranks(ranks) };
    let mut config = Config::from_env()?;
    if scenario != Scenario::Threads {
        me.bind_to_core(ranks, &mut config)?;
    }
    let (is_socket, is_fabric) = (config.backend == "socket", config.provider != "auto");
    let team = &mut Team::open(config, me.bootstrap(ranks))?;
    let mut result = match scenario {
        Scenario::Stream => with_batches(team, &[4 * GIB], speed::stream),
        Scenario::ManyKeys => with_batches(team, &[1024; 1000], speed::many_keys),
        Scenario::Rows => with_batches(team, &rows::SIZES, rows::rows),
        Scenario::Rails => with_batches(team, &rails::sizes(), rails::throughput),
        Scenario::Wake => with_batches(team, &[64], rails::after_idling),
        Scenario::Serving => rails::against_a_spinning_owner(team),
        Scenario::FirstFetch => with_batches(team, &[GIB], speed::first_fetch),
        Scenario::Beside => with_batches(team, &[GIB, 64], speed::beside),
        Scenario::Await => with_batches(team, &[64], awaiting::against_wait),
        Scenario::OneFetch => with_batches(team, &[GIB], footprint::one_fetch),
        Scenario::Prefetch => with_batches(team, &[64 * MIB; 16], footprint::prefetch),
        Scenario::Idle => footprint::idle(team),
        Scenario::Readers => footprint::readers(team),
        Scenario::Threads => with_batches(team, &one_host::SMALL, one_host::threads),
        Scenario::Awaited => one_host::awaited(team),
        Scenario::Publishing => with_batches(team, &[], one_host::publishing),
        Scenario::ManyBatches => one_host::many_batches(team),
    }?;
    if team.reports() {
        result["provider"] = json!(team.transport.info().provider);
        result["libfabric"] = json!(team.transport.info().libfabric);
        let total = team.transport.stats().total;
        let carried = if is_socket { total.socket_bytes } else { total.fabric_bytes };
        if (is_socket || is_fabric) && carried != total.fetched_bytes() {
            return Err("some bytes did not come the way that was asked for".into());
        }
        result["fabric_bytes"] = json!(total.fabric_bytes);
        terminal::print(result)?;
    }
    Ok(team.transport.shutdown()?)
}

/// Has the owner publish batches of `sizes` under the keys 0, 1 and so on.
fn publish(team: &mut Team, sizes: &[usize]) -> Result {
    for (key, &size) in (0..).zip(sizes).filter(|_| team.rank == OWNER) {
        team.transport.publish(key, team.filled(size, Content::numbered(key))?)?;
    }
    team.barrier()
}

/// Runs `reader` on the other rank, while the owner idles.
fn with_batches(
    team: &mut Team,
    sizes: &[usize],
    reader: fn(&Team, &[usize]) -> Result<serde_json::Value>,
) -> Result<serde_json::Value> {
    publish(team, sizes)?;
    let result = if team.rank == OWNER { json!({}) } else { reader(team, sizes)? };
    team.barrier()?;
    Ok(result)
}

fn verify(key: usize, batch: &[u8], sizes: &[usize]) -> Result {
    Ok(Content::numbered(key as u64).verify(batch, sizes[key])?)
}
