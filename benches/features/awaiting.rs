//! Small fetches awaited on tokio, against the same fetches with `wait`. It runs on the reader.

use std::time::Instant;

use batch_transport::Batch;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::speed::{micros_since, percentile};
use crate::team::Team;
use crate::terminal::Result;
use crate::{OWNER, verify};

/// The three ways take turns, so that noise falls on all alike. The first round warms up.
const ROUNDS: usize = 21;
const FETCHES_PER_ROUND: usize = 1000;

/// Each fetch's result, and its time in microseconds.
type Samples = Vec<(batch_transport::Result<Batch>, f64)>;

fn waited(team: &Team) -> Samples {
    let sample = |_| {
        let start = Instant::now();
        (team.transport.request(OWNER, 0).wait(), micros_since(start))
    };
    (0..FETCHES_PER_ROUND).map(sample).collect()
}

/// In a spawned task, since `block_on` polls its own future outside the scheduler.
fn awaited(team: &Team, runtime: &Runtime) -> Result<Samples> {
    let transport = team.transport.clone();
    let task = runtime.spawn(async move {
        let mut samples = Vec::with_capacity(FETCHES_PER_ROUND);
        for _ in 0..FETCHES_PER_ROUND {
            let start = Instant::now();
            samples.push((transport.request(OWNER, 0).await, micros_since(start)));
        }
        samples
    });
    Ok(runtime.block_on(task)?)
}

pub fn against_wait(team: &Team, sizes: &[usize]) -> Result<Value> {
    // A rank is bound to one core, where tokio would start one worker and never steal a task.
    let multi_thread = Builder::new_multi_thread().worker_threads(2).build()?;
    let current_thread = Builder::new_current_thread().build()?;
    let fabric_bytes = || team.transport.stats().total.fabric_bytes;
    let (before, mut times) = (fabric_bytes(), [const { Vec::new() }; 3]);
    for round in 0..ROUNDS {
        let ways = [waited(team), awaited(team, &multi_thread)?, awaited(team, &current_thread)?];
        for (samples, times) in ways.into_iter().zip(&mut times) {
            for (batch, time) in samples {
                verify(0, &batch?, sizes)?;
                times.extend((round > 0).then_some(time));
            }
        }
    }
    if fabric_bytes() - before != (times.len() * ROUNDS * FETCHES_PER_ROUND * sizes[0]) as u64 {
        return Err("the bytes did not cross the fabric; set BATCH_TRANSPORT_PROVIDER=tcp".into());
    }
    let [wait, multi_thread, current_thread] = times.map(|times| percentile(50, times));
    Ok(json!({
        "size": sizes[0],
        "wait_us": wait,
        "multi_thread_us": multi_thread,
        "current_thread_us": current_thread,
        "multi_thread_ratio": wait / multi_thread,
        "current_thread_ratio": wait / current_thread,
    }))
}
