//! The scenarios that measure memory, or the processor time of a rank at rest.

use std::thread::sleep;
use std::time::{Duration, Instant};

use batch_transport::Request;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use crate::team::Team;
use crate::terminal::Result;
use crate::{GIB, MIB, OWNER, process, publish, verify};

/// The excess counts the whole process, with the program and libfabric.
fn peak_over(allowed: usize) -> Result<Value> {
    let peak = process::peak_memory()?;
    Ok(json!({ "peak_rss_bytes": peak, "excess_bytes": peak as i64 - allowed as i64 }))
}

pub fn one_fetch(team: &Team, sizes: &[usize]) -> Result<Value> {
    verify(0, &team.transport.request(OWNER, 0).wait()?, sizes)?;
    peak_over(sizes[0])
}

pub fn prefetch(team: &Team, sizes: &[usize]) -> Result<Value> {
    const BUDGET: usize = 256 * MIB;
    let requests = (0..sizes.len() as u64).map(|key| Request::new(OWNER, key));
    for (key, batch) in team.transport.prefetch(requests, BUDGET as u64).enumerate() {
        verify(key, &batch?, sizes)?;
        // A slow consumer lets the prefetch run as far ahead as it will.
        sleep(Duration::from_millis(50));
    }
    peak_over(BUDGET)
}

/// Reports the busier of two ranks that have just moved a batch.
pub fn idle(team: &mut Team) -> Result<Value> {
    publish(team, &[MIB])?;
    verify(0, &team.transport.request(OWNER, 0).wait()?, &[MIB])?;
    team.barrier()?;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, before) = (Instant::now(), cpu_time()?);
    sleep(Duration::from_secs(2));
    let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
    Ok(json!({ "core_share": team.max((share * 1e6) as u64)? as f64 / 1e6 }))
}

/// Sums the ranks' proportional set sizes, which count a shared page once, and their page tables.
/// Unlike the host's free memory, that does not move with other programs.
fn job_memory(team: &mut Team) -> Result<i64> {
    team.barrier()?;
    let pages = process::bytes_in("/proc/self/smaps_rollup", "Pss")?;
    let tables = process::bytes_in("/proc/self/status", "VmPTE")?;
    Ok(team.all_gather([pages + tables])?.concat().iter().sum::<u64>() as i64)
}

pub fn readers(team: &mut Team) -> Result<Value> {
    publish(team, &[GIB])?;
    let before = job_memory(team)?;
    let batch = team.transport.request(OWNER, 0).wait()?;
    verify(0, &batch, &[GIB])?;
    Ok(json!({ "readers": team.ranks - 1, "added_bytes": job_memory(team)? - before }))
}
