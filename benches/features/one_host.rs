//! The scenarios of ranks on one host, and what publishing costs.

use std::hint::black_box;
use std::io::Write;
use std::time::{Duration, Instant};

use batch_transport::Request;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Map, Value, json};

use crate::content::{Content, read_every_byte};
use crate::speed::{micros_since, percentile};
use crate::team::Team;
use crate::terminal::Result;
use crate::{MIB, OWNER, publish, verify};

pub const SMALL: [usize; 2] = [64, 4096];
const COPIED: [usize; 8] =
    [64 << 10, 256 << 10, MIB, 2 * MIB - 64, 2 * MIB, 3 * MIB, 16 * MIB, 128 * MIB];

/// The median of `count` timings, after a quarter as many to warm up.
fn median(count: usize, mut work: impl FnMut() -> Result) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        work().map(|()| micros_since(start))
    };
    let times = (0..count + count / 4).map(time).collect::<Result<Vec<_>>>()?;
    Ok(percentile(50, times[count / 4..].into()))
}

/// Two threads fetch at once. Unlike a rank of the other scenarios, they may use every core.
pub fn threads(team: &Team, sizes: &[usize]) -> Result<Value> {
    let mut result = Map::new();
    for (key, size) in sizes.iter().enumerate() {
        let fetch = || team.transport.request(OWNER, key as u64).wait();
        let work = || {
            let time = median(400_000, || Ok(fetch().map(|batch| read_every_byte(&batch))?));
            time.and_then(|time| verify(key, &fetch()?, sizes).map(|()| time))
                .map_err(|it| it.to_string())
        };
        let times =
            std::thread::scope(|scope| [scope.spawn(work), scope.spawn(work)].map(|it| it.join()));
        let times = times.into_iter().map(|it| it.expect("it does not panic"));
        let slowest =
            times.collect::<std::result::Result<Vec<_>, _>>()?.into_iter().fold(0.0, f64::max);
        result.insert(format!("fetch_{size}_us"), json!(slowest));
    }
    Ok(result.into())
}

/// The reader asks for each version before it exists. The time runs from the owner's `publish`.
pub fn awaited(team: &mut Team) -> Result<Value> {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    let nanos = || Duration::try_from(now()).unwrap_or_default().as_nanos() as u64;
    let mut times = Vec::new();
    for version in 1..=1000 {
        let request = || team.transport.fetch(Request::new(OWNER, 0).version(version));
        let fetch = (team.rank != OWNER).then(request);
        team.barrier()?;
        let moment = match fetch {
            None => {
                let (batch, began) = (team.filled(MIB, Content::numbered(version))?, nanos());
                team.transport.publish_version(0, version, batch).map(|()| began)?
            }
            Some(fetch) => {
                let batch = fetch.wait()?;
                read_every_byte(&batch);
                let ended = nanos();
                Content::numbered(version).verify(&batch, MIB).map(|()| ended)?
            }
        };
        let both = team.all_gather([moment])?;
        times.push((both[1][0] - both[0][0]) as f64 / 1e3);
    }
    Ok(json!({ "size": MIB, "median_us": percentile(50, times) }))
}

/// Each publish replaces the last, and so includes freeing that.
pub fn publishing(team: &Team, _: &[usize]) -> Result<Value> {
    let (transport, mut result) = (&*team.transport, Map::new());
    for size in COPIED {
        let (from, mut to) = (vec![1_u8; size], vec![2; size]);
        let count = (256 * MIB / size).max(8);
        let copy = || {
            black_box(&mut to).copy_from_slice(black_box(&from));
            Ok(())
        };
        result.insert(format!("memcpy_{size}_us"), json!(median(count, copy)?));
        let publish = || Ok(transport.publish(0, transport.concat(&[&from])?)?);
        result.insert(format!("publish_{size}_us"), json!(median(count, publish)?));
    }
    let piece = [3; 64 << 10];
    for size in [2 * MIB, 12 * MIB] {
        let filled = || {
            let mut batch = transport.allocate(size)?;
            batch.chunks_mut(piece.len()).for_each(|part| part.copy_from_slice(&piece));
            Ok(transport.publish(0, batch)?)
        };
        result.insert(format!("allocate_{size}_us"), json!(median(40, filled)?));
        for (name, hint) in [("hinted", size), ("unhinted", 0)] {
            let written = || {
                let mut writer = transport.writer_with_capacity(hint)?;
                (0..size / piece.len()).try_for_each(|_| writer.write_all(&piece))?;
                Ok(transport.publish(0, writer.finish()?)?)
            };
            result.insert(format!("{name}_{size}_us"), json!(median(40, written)?));
        }
    }
    Ok(result.into())
}

/// A batch that the owner did not serve was taken from its index.
pub fn many_batches(team: &mut Team) -> Result<Value> {
    let sizes = [MIB; 4000];
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) })?;
    publish(team, &sizes)?;
    let served = |team: &Team| team.transport.stats().total.served_bytes;
    let before = served(team);
    team.barrier()?;
    for key in (0..sizes.len()).filter(|_| team.rank != OWNER) {
        verify(key, &team.transport.request(OWNER, key as u64).wait()?, &sizes)?;
    }
    team.barrier()?;
    let asked = team.max((served(team) - before) / MIB as u64)?;
    let descriptors = team.max(std::fs::read_dir("/proc/self/fd")?.count() as u64)?;
    Ok(json!({ "asked_for": asked, "descriptors": descriptors }))
}
