//! `status`: what a running rank has, has done and waits for.

use std::path::PathBuf;

use batch_transport::{Config, Error, Rank};
use indicatif::HumanBytes;
use serde_json::Value;

use crate::serve::SERVER;
use crate::terminal::{self, Result, cannot};
use crate::{Network, address_file, get};

/// No job has a rank with this number.
const ONLOOKER: Rank = Rank(u32::MAX);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batch-transport status --address-file addr

  BATCH_TRANSPORT_ADDRESS_DIR=ranks mpirun -n 4 ./solver &
  batch-transport status --address-file ranks/rank-2.address")]
pub struct Options {
    #[command(flatten)]
    network: Network,
    /// The file that `serve` wrote, or that a rank wrote in BATCH_TRANSPORT_ADDRESS_DIR
    #[arg(long, value_name = "PATH")]
    address_file: PathBuf,
    /// The time allowed for an answer
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true, default_value = "5")]
    timeout: String,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result {
    // The job's own settings may be in the environment, and this is no part of the job.
    let mut config = Config { trace: None, ..options.network.config()? };
    config.set("timeout", &options.timeout)?;
    config.set("port", "0")?;
    config.advertise.clear();
    let path = &options.address_file;
    let address = address_file::read(path).map_err(cannot("read an address from", path))?;
    let explain =
        |it: Error| format!("cannot ask the rank in {}: {}", path.display(), it.message());
    let transport = get::connect(config, ONLOOKER, &address).map_err(explain)?;
    let mut status: Value = serde_json::from_str(&transport.status_of(SERVER).map_err(explain)?)?;
    if let Some(peers) = status.get_mut("peers").and_then(Value::as_array_mut) {
        peers.retain(|peer| peer["rank"] != ONLOOKER.0);
    }
    terminal::print(if options.json { status.to_string() } else { as_text(&status) })
}

fn bytes(count: &Value) -> HumanBytes {
    HumanBytes(count.as_u64().unwrap_or_default())
}

/// Those that are not 0.
fn counters(all: &Value) -> String {
    let all = all.as_object().into_iter().flatten().filter(|(_, it)| it.as_f64() != Some(0.0));
    let shown = all.map(|(name, value)| match (name.as_str(), name.strip_suffix("_bytes")) {
        ("blocked", _) => format!("blocked {:.3} s", value.as_f64().unwrap_or_default()),
        (_, Some(name)) => format!("{name} {}", bytes(value)),
        (_, None) => format!("{name} {value}"),
    });
    shown.reduce(|all, next| format!("{all}, {next}")).unwrap_or("none".into())
}

fn as_text(status: &Value) -> String {
    let list = |name: &str, count: &Value, show: fn(&Value) -> String| {
        let items = Vec::from_iter(status[name].as_array().into_iter().flatten().map(show));
        let more = count.as_u64().unwrap_or_default().saturating_sub(items.len() as u64);
        let lines = items.into_iter().chain((more > 0).then(|| format!("and {more} more")));
        lines.map(|line| format!("\n  {line}")).collect::<String>()
    };
    let (keys, pending) = (&status["key_count"], &status["pending_count"]);
    [
        format!("rank {}, process {}", status["rank"], status["pid"]),
        format!("keys: {keys} ({})", bytes(&status["stored_bytes"]))
            + &list("keys", keys, |it| {
                let (version, oldest) = (&it["version"], &it["oldest_version"]);
                let kept =
                    if oldest == version { "" } else { &format!("; the oldest kept is {oldest}") };
                format!("{}, version {version}, {}{kept}", it["key"], bytes(&it["size"]))
            }),
        format!("counters: {}", counters(&status["total"]))
            + &list("peers", &Value::Null, |it| {
                format!("rank {}: {}", it["rank"], counters(&it["counters"]))
            }),
        format!("pending: {pending}")
            + &list("pending", pending, |it| it["text"].as_str().unwrap_or_default().into()),
    ]
    .join("\n")
}
