//! The scenarios that time something. Each runs on the reader.

use std::time::Instant;

use batch_transport::{Batch, Fetch, Request};
use serde_json::{Value, json};

use crate::content::Content;
use crate::team::Team;
use crate::terminal::Result;
use crate::{OWNER, process, verify};

pub fn micros_since(start: Instant) -> f64 {
    start.elapsed().as_nanos() as f64 / 1e3
}

pub fn percentile(percent: usize, mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

/// Times a whole fetch of key 0, and then checks it.
fn time_whole(team: &Team, sizes: &[usize]) -> Result<f64> {
    let start = Instant::now();
    let batch = team.transport.request(OWNER, 0).wait()?;
    let time = micros_since(start);
    verify(0, &batch, sizes).map(|()| time)
}

/// A stream's pieces cannot be kept for checking, so one pass checks and another is timed.
pub fn stream(team: &Team, sizes: &[usize]) -> Result<Value> {
    let pass = |check: bool| -> Result<f64> {
        let start = Instant::now();
        let (mut stream, mut offset) = (team.transport.stream(Request::new(OWNER, 0)), 0);
        while let Some(piece) = stream.next_piece()? {
            if check {
                Content::numbered(0).starting_at(offset).verify(&piece, piece.len())?;
            }
            offset += piece.len();
        }
        if offset == sizes[0] { Ok(micros_since(start)) } else { Err("a short stream".into()) }
    };
    pass(true)?;
    let (stream, peak) = (pass(false)?, process::peak_memory()?);
    let (first, warm) = (time_whole(team, sizes)?, time_whole(team, sizes)?);
    Ok(json!({
        "size": sizes[0],
        "stream_us": stream,
        "stream_peak_rss_bytes": peak,
        "first_whole_us": first,
        "whole_us": warm,
    }))
}

pub fn many_keys(team: &Team, sizes: &[usize]) -> Result<Value> {
    let keys = || 0..sizes.len() as u64;
    let time = |fetch: &dyn Fn() -> batch_transport::Result<Vec<Batch>>| -> Result<f64> {
        let start = Instant::now();
        let batches = fetch()?;
        let time = micros_since(start);
        (0..sizes.len()).try_for_each(|key| verify(key, &batches[key], sizes)).map(|()| time)
    };
    let transport = &team.transport;
    let together = || transport.request_many(OWNER, keys()).into_iter().map(Fetch::wait).collect();
    let in_turn = || keys().map(|key| transport.request(OWNER, key).wait()).collect();
    let pairs = (0..25).map(|_| Ok((time(&together)?, time(&in_turn)?)));
    let (together, in_turn) = pairs.collect::<Result<Vec<_>>>()?.into_iter().skip(10).unzip();
    Ok(json!({
        "keys": sizes.len(),
        "together_us": percentile(50, together),
        "in_turn_us": percentile(50, in_turn),
    }))
}

/// Like the floor with `buffer=fresh`: one sample to warm up, then the median of three.
pub fn first_fetch(team: &Team, sizes: &[usize]) -> Result<Value> {
    let sample = |_| {
        team.transport.clear();
        time_whole(team, sizes)
    };
    let times = (0..4).map(sample).collect::<Result<Vec<_>>>()?;
    Ok(json!({ "size": sizes[0], "median_us": percentile(50, times[1..].into()) }))
}

pub fn beside(team: &Team, sizes: &[usize]) -> Result<Value> {
    time_whole(team, sizes)?;
    let (alone, mut small_times) = (time_whole(team, sizes)?, Vec::new());
    for _ in 0..3 {
        let large = team.transport.request(OWNER, 0);
        loop {
            let start = Instant::now();
            let small = team.transport.request(OWNER, 1).wait()?;
            small_times.push(micros_since(start));
            verify(1, &small, sizes)?;
            if large.is_ready() {
                break;
            }
        }
        verify(0, &large.wait()?, sizes)?;
    }
    Ok(json!({
        "small_fetches": small_times.len(),
        "small_p99_us": percentile(99, small_times),
        "large_us": alone,
    }))
}
