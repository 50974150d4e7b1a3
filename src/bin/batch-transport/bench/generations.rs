//! Samples that all ranks take together, each of a new generation. No two generations have the same
//! contents, so neither a pooled buffer nor a mapping from an earlier sample can verify.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use rustix::time::{ClockId, clock_gettime};

use super::content::Content;
use super::exchange;
use super::plan::{Fetches, Pattern, Plan};
use super::report::{Carried, Measured, Sample};
use super::team::Team;
use crate::terminal::Result;

pub const KEY: u64 = 0;
const MILLION: f64 = 1e6;

/// Numbers the generations of a run, in step on all ranks.
#[derive(Default)]
pub struct Generations(u64);

impl Generations {
    pub fn advance(&mut self) {
        self.0 += 1;
    }

    pub fn number(&self) -> u64 {
        self.0
    }

    pub fn content(&self, owner: u32) -> Content {
        Content::numbered(self.0.wrapping_mul(1_000_003).wrapping_add(owner.into()))
    }

    /// Moves on to a new generation, and returns how long this rank took to fill and publish it.
    pub fn publish(&mut self, team: &Team, pattern: Pattern, len: usize) -> Result<Duration> {
        self.advance();
        withdraw(team, pattern);
        let start = Instant::now();
        if team.rank == 0 || !pattern.has_one_owner() {
            let batch = team.filled(len, self.content(team.rank))?;
            keys(team, pattern).try_for_each(|key| team.transport.publish(key, batch.clone()))?;
        }
        Ok(start.elapsed())
    }
}

fn keys(team: &Team, pattern: Pattern) -> impl Iterator<Item = u64> {
    let readers = if pattern == Pattern::Incast { team.ranks } else { 2 };
    (1..readers).map(move |rank| pattern.key(rank))
}

fn withdraw(team: &Team, pattern: Pattern) {
    keys(team, pattern).for_each(|key| _ = team.transport.remove(key));
}

pub fn measure(
    team: &mut Team,
    plan: &Plan,
    generations: &mut Generations,
    bar: &ProgressBar,
) -> Result<Measured> {
    let owners = plan.pattern.owners(team.rank, team.ranks);
    let work = match (plan.pattern, plan.work) {
        (Pattern::Exchange, None) => Some(exchange::calibrate(team, plan, generations)?),
        (_, work) => work,
    };
    let mut measured = Measured { work, ..Measured::default() };
    let (mut fetches, mut warm_up, host) = (Fetches::default(), plan.warm_up(), host_id()?);

    while measured.samples.len() < plan.iters() {
        let warm = warm_up.is_over();
        let publish = generations.publish(team, plan.pattern, plan.size)?;
        let counts = team.max((!warm).into())? == 0;

        let before = Carried::so_far(&*team.transport);
        let start = clock(ClockId::Monotonic);
        let blocked_share = match work {
            Some(work) => exchange::run(team, plan, generations, work)?,
            None => fetches.run(team, plan, &owners, plan.pattern.key(team.rank)).map(|()| 0.0)?,
        };
        let end = clock(ClockId::Monotonic);
        measured.carried.add(Carried::so_far(&*team.transport).since(before));
        measured.fetched += (owners.len() * plan.window * plan.size) as u64;

        // Verifying comes after this, so that it takes no time from a slower reader.
        let [start, end, publish] = [start, end, publish].map(|time| time.as_nanos() as u64);
        let all = team.all_gather([host, start, end, publish, (blocked_share * MILLION) as u64])?;
        for (at, batch) in fetches.batches.drain(..).enumerate() {
            generations.content(owners[at / plan.window]).verify(&batch, plan.size)?;
        }
        if counts {
            measured.samples.push(combine(&all, plan.pattern));
            bar.inc(1);
        }
    }
    withdraw(team, plan.pattern);
    Ok(measured)
}

/// Times each reader from the first request on its host, since only a host's ranks share a clock.
fn combine(all: &[[u64; 5]], pattern: Pattern) -> Sample {
    let readers = &all[pattern.has_one_owner().into()..];
    let mut first_request = HashMap::new();
    for &[host, start, ..] in readers {
        let first = first_request.entry(host).or_insert(start);
        *first = start.min(*first);
    }
    let times = readers.iter().map(|[host, _, end, ..]| end.saturating_sub(first_request[host]));
    let nanos = |time: Option<u64>| Duration::from_nanos(time.unwrap_or(0));
    Sample {
        slowest: nanos(times.clone().max()),
        fastest: nanos(times.min()),
        publish: Some(nanos(all.iter().map(|&[.., publish, _]| publish).max())),
        blocked_share: all.iter().map(|&[.., ppm]| ppm as f64 / MILLION).fold(0.0, f64::max),
    }
}

pub fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().unwrap_or_default()
}

fn host_id() -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    std::fs::read("/proc/sys/kernel/random/boot_id")?.hash(&mut hasher);
    Ok(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_are_timed_from_the_first_request_on_their_own_host() {
        let owner = [1, 0, 0, 70, 0];
        let readers = [[1, 100, 130, 0, 0], [1, 140, 150, 0, 0], [2, 9000, 9020, 0, 0]];
        let sample = combine(&[&[owner][..], &readers].concat(), Pattern::Incast);
        assert_eq!((sample.slowest.as_nanos(), sample.fastest.as_nanos()), (50, 20));
        assert_eq!(sample.publish, Some(Duration::from_nanos(70)));
    }
}
