//! A benchmark's results, as JSON or as a table.

use std::time::Duration;

use batch_transport::{Info, Transport};
use clap::ValueEnum;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::Path;
use super::plan::{Pattern, Plan};
use super::team::Team;
use crate::process;
use crate::terminal::Result;

#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// From the first request until the last reader has every byte.
    pub slowest: Duration,
    /// Until the first reader has.
    pub fastest: Duration,
    /// Allocating, filling and publishing, if the sample had a generation of its own.
    pub publish: Option<Duration>,
    pub blocked_share: f64,
}

/// Fetched bytes by their path, as the transport counts them.
#[derive(Clone, Copy, Default)]
pub struct Carried {
    pub fabric: u64,
    pub socket: u64,
    pub shared: u64,
    pub copied: u64,
    /// Those of all four that came from other readers.
    pub relayed: u64,
}

impl Carried {
    pub fn so_far(transport: &dyn Transport) -> Self {
        let total = transport.stats().total;
        Self {
            fabric: total.fabric_bytes,
            socket: total.socket_bytes,
            shared: total.shared_bytes,
            copied: total.copied_bytes,
            relayed: total.relayed_bytes,
        }
    }

    pub fn since(self, before: Self) -> Self {
        Self {
            fabric: self.fabric - before.fabric,
            socket: self.socket - before.socket,
            shared: self.shared - before.shared,
            copied: self.copied - before.copied,
            relayed: self.relayed - before.relayed,
        }
    }

    pub fn add(&mut self, more: Self) {
        self.fabric += more.fabric;
        self.socket += more.socket;
        self.shared += more.shared;
        self.copied += more.copied;
        self.relayed += more.relayed;
    }
}

/// What one rank saw at one size. The byte counts include the warm-up.
#[derive(Default)]
pub struct Measured {
    pub samples: Vec<Sample>,
    /// The bytes that it asked for and verified.
    pub fetched: u64,
    pub carried: Carried,
    pub work: Option<u64>,
}

/// The whole job's result at one size.
pub struct Report {
    measured: Measured,
    /// Of the rank where it is highest.
    peak_memory: u64,
}

impl Report {
    pub fn gather(team: &mut Team, mut measured: Measured) -> Result<Self> {
        let Carried { fabric, socket, shared, copied, relayed } =
            std::mem::take(&mut measured.carried);
        let mine = [std::mem::take(&mut measured.fetched), fabric, socket, shared, copied, relayed];
        let peak_memory = team.max(process::peak_memory()?)?;
        for [fetched, fabric, socket, shared, copied, relayed] in team.all_gather(mine)? {
            measured.fetched += fetched;
            measured.carried.add(Carried { fabric, socket, shared, copied, relayed });
        }
        Ok(Self { measured, peak_memory })
    }

    /// `name` is a provider's, or `socket`.
    pub fn require_carrier(&self, name: &str) -> Result {
        let Measured { fetched, carried, .. } = self.measured;
        let bytes = if name == "socket" { carried.socket } else { carried.fabric };
        if bytes < fetched || carried.shared + carried.copied > 0 {
            return Err(format!("{name} carried only {bytes} of the {fetched} bytes").into());
        }
        Ok(())
    }

    fn percentile(&self, percent: usize, of: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.measured.samples.iter().filter_map(of).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() * percent / 100).copied()
    }

    pub fn to_json(&self, plan: &Plan, info: &Info, path: Path) -> Value {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let median = self.percentile(50, |sample| Some(micros(sample.slowest)));
        let (path, provider) = match path {
            Path { fabric: true, .. } => ("fabric", info.provider.as_deref()),
            Path { socket: true, .. } => ("socket", Some("socket")),
            _ => ("same-host", None),
        };
        let Measured { carried, work, .. } = self.measured;
        json!({
            "size": plan.size,
            "iters": self.measured.samples.len(),
            "window": plan.window,
            "ranks": plan.ranks,
            "pattern": plan.pattern.to_possible_value().as_ref().map(|value| value.get_name()),
            "provider": provider.unwrap_or("host"),
            "path": path,
            "libfabric": info.libfabric,
            "median_us": median,
            "p99_us": self.percentile(99, |sample| Some(micros(sample.slowest))),
            "gbps": median.map(|median| plan.bytes() as f64 / median / 1e3),
            // A wrong byte on any rank has ended the run.
            "verified": true,
            "read": plan.read || plan.pattern == Pattern::Exchange,
            "slowest_us": median,
            "fastest_us": self.percentile(50, |sample| Some(micros(sample.fastest))),
            "publish_and_fetch_us":
                self.percentile(50, |sample| Some(micros(sample.publish? + sample.slowest))),
            "work": work,
            "blocked_share": work.and(self.percentile(50, |sample| Some(sample.blocked_share))),
            "peak_rss_bytes": self.peak_memory,
            "fabric_bytes": carried.fabric,
            "socket_bytes": carried.socket,
            "shared_bytes": carried.shared,
            "copied_bytes": carried.copied,
            "relayed_bytes": carried.relayed,
            "congestion_control": provider.and_then(congestion_control),
        })
    }
}

/// The algorithm that new connections get, if `provider` runs over TCP.
fn congestion_control(provider: &str) -> Option<String> {
    provider.split(';').next().filter(|core| ["tcp", "net", "socket"].contains(core))?;
    let name = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").ok()?;
    Some(name.trim().into())
}

pub fn heading() -> String {
    row(["size", "iters", "median µs", "p99 µs", "GB/s", "path"].map(String::from))
}

/// The table's row for a result from [`Report::to_json`].
pub fn as_row(result: &Value) -> String {
    let number = |name: &str| result[name].as_f64();
    let fixed = |name, decimals: usize| format!("{:.decimals$}", number(name).unwrap_or(f64::NAN));
    let text = |name: &str| result[name].as_str();
    let path = match (text("path"), text("provider"), text("libfabric")) {
        (Some("fabric"), Some(provider), Some(version)) => {
            format!("{provider} (libfabric {version})")
        }
        (Some("socket"), ..) => "socket".into(),
        _ => "same host".into(),
    };
    let notes = [
        Some(path),
        text("congestion_control").map(String::from),
        (result["read"] == true).then(|| "every byte read".into()),
        number("relayed_bytes").filter(|&bytes| bytes > 0.0).map(|_| "relayed".into()),
        number("blocked_share").map(|share| format!("blocked {:.1}%", share * 100.0)),
        number("publish_and_fetch_us").map(|time| format!("{time:.0} µs with publishing")),
    ];
    row([
        HumanBytes(result["size"].as_u64().unwrap_or(0)).to_string(),
        fixed("iters", 0),
        fixed("median_us", 2),
        fixed("p99_us", 2),
        fixed("gbps", 3),
        notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
    ])
}

fn row([size, iters, median, p99, rate, notes]: [String; 6]) -> String {
    format!("{size:>11} {iters:>6} {median:>12} {p99:>12} {rate:>8}  {notes}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_provider_must_have_carried_every_byte() {
        let passes = |fabric, copied| {
            let carried = Carried { fabric, socket: 100, copied, ..Carried::default() };
            let measured = Measured { fetched: 100, carried, ..Measured::default() };
            Report { measured, peak_memory: 0 }.require_carrier("tcp").is_ok()
        };
        assert_eq!([passes(100, 0), passes(99, 0), passes(100, 1)], [true, false, false]);
    }
}
