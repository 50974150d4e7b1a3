//! A rank that does as its standard input says, for comparisons that start, stop and kill readers.
//!
//! | Line | Answer |
//! |---|---|
//! | `publish BYTES` | The rank's address |
//! | `connect ADDRESS` | |
//! | `fetch` or `into BYTES` | When the fetch began and ended, and how its bytes came |
//! | `verify` | The process's memory, with shared pages divided among their users |

use batch_transport::{Batch, Bootstrap, Config, Request};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use crate::OWNER;
use crate::content::Content;
use crate::terminal::{self, Result};

fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn proportional_memory() -> Result<u64> {
    let summary = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let mut words = summary.split_whitespace().skip_while(|&word| word != "Pss:");
    Ok(words.nth(1).ok_or("no Pss")?.parse::<u64>()? << 10)
}

pub fn run(rank: u32) -> Result {
    let transport = batch_transport::open(Config::from_env()?, Bootstrap::manual(rank))?;
    let (mut version, mut result) = (0, Batch::default());
    for line in std::io::stdin().lines() {
        let line = line?;
        let (verb, argument) = line.split_once(' ').unwrap_or((&line, ""));
        let answer = match verb {
            "publish" => {
                version += 1;
                let mut batch = transport.allocate(argument.parse()?)?;
                Content::numbered(version).fill(&mut batch);
                transport.publish_version(0, version, batch)?;
                json!({"address": transport.address().to_string()})
            }
            "connect" => {
                transport.connect(OWNER.into(), &argument.parse()?)?;
                transport.size_of(OWNER, 0)?;
                json!({})
            }
            "fetch" | "into" => {
                drop(std::mem::take(&mut result));
                let buffer = (verb == "into").then(|| argument.parse().map(|len| vec![1; len]));
                let (buffer, before) = (buffer.transpose()?, transport.stats().total);
                let began = now();
                result = match buffer {
                    None => transport.request(OWNER, 0).wait()?,
                    Some(buffer) => {
                        let filled = transport.fetch_into(Request::new(OWNER, 0), buffer).wait()?;
                        Batch::from(filled.buffer).with_meta(filled.meta)
                    }
                };
                let (ended, after) = (now(), transport.stats().total);
                let network = |it: batch_transport::Counters| it.socket_bytes + it.fabric_bytes;
                json!({
                    "began": began,
                    "ended": ended,
                    "network_bytes": network(after) - network(before),
                    "relayed_bytes": after.relayed_bytes - before.relayed_bytes,
                    "libfabric": transport.info().libfabric,
                })
            }
            "verify" => {
                Content::numbered(result.meta().version).verify(&result, result.len())?;
                json!({"memory_bytes": proportional_memory()?})
            }
            _ => return Err(format!("unknown line {line:?}").into()),
        };
        terminal::print(answer)?;
    }
    Ok(())
}
