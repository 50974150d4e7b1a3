//! MADNESS's loop: each rank computes on every other's batch in turn, with the next one in flight.

use std::hint::black_box;
use std::time::{Duration, Instant};

use batch_transport::{Fetch, Request};
use rustix::time::ClockId;

use super::generations::{Generations, KEY, clock};
use super::plan::Plan;
use super::team::Team;
use crate::terminal::Result;

/// The work between two looks at a fetch while calibrating: about 0.1 ms.
const SLICE: u64 = 1 << 16;

/// A dependent chain, which costs the same here and in benches/peers/mpi_patterns.c.
fn compute(work: u64) {
    black_box((0..work).fold(black_box(1), |mut state: u64, _| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^ state << 17
    }));
}

/// Returns the share of the time after the first batch that was spent blocked.
pub fn run(team: &Team, plan: &Plan, generations: &Generations, work: u64) -> Result<f64> {
    let owners = plan.pattern.owners(team.rank, team.ranks);
    let mut fetches = owners.into_iter().map(|owner| (owner, team.transport.request(owner, KEY)));
    let (mut first_batch, mut blocked) = (None, Duration::ZERO);
    let mut next = fetches.next();
    while let Some((owner, fetch)) = next {
        let asked = Instant::now();
        let batch = fetch.wait()?;
        match first_batch {
            Some(_) => blocked += asked.elapsed(),
            None => first_batch = Some(Instant::now()),
        }
        next = fetches.next();
        compute(work);
        // A batch is dropped when its step ends, so checking it is part of the step's work.
        generations.content(owner).verify(&batch, plan.size)?;
    }
    Ok(first_batch.map_or(0.0, |first| blocked.div_duration_f64(first.elapsed())))
}

/// The work that makes a step last twice as long as one transfer, while every rank computes and
/// fetches. It is found in CPU time, which holds when ranks share cores.
pub fn calibrate(team: &mut Team, plan: &Plan, generations: &mut Generations) -> Result<u64> {
    let transport = team.transport.clone();
    let owners = plan.pattern.owners(team.rank, team.ranks);
    let cpu_time = || clock(ClockId::ThreadCPUTime).as_secs_f64();
    let mut work = 0;
    // The first round pays for connections and fresh buffers.
    for _ in 0..2 {
        generations.publish(team, plan.pattern, plan.size)?;
        team.barrier()?;

        let start = cpu_time();
        let fetch = transport.request(owners[0], KEY);
        let during_transfer = compute_until_ready(&fetch) as f64;
        let work_per_second = during_transfer / (cpu_time() - start);

        // Keeps up the load until the slowest rank has its batch.
        let round = generations.number();
        transport.publish_version("arrived", round, Vec::new())?;
        for &owner in &owners {
            let arrived = transport.fetch(Request::new(owner, "arrived").min_version(round));
            compute_until_ready(&arrived);
            arrived.wait()?;
        }

        let start = cpu_time();
        generations.content(owners[0]).verify(&fetch.wait()?, plan.size)?;
        let checking = (cpu_time() - start) * work_per_second;
        work = team.max((2.0 * during_transfer - checking) as u64)?;
    }
    Ok(work)
}

fn compute_until_ready(fetch: &Fetch) -> u64 {
    let mut work = 0;
    while work == 0 || !fetch.is_ready() {
        compute(SLICE);
        work += SLICE;
    }
    work
}
