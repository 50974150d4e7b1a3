//! What many rails and a napping owner do to a fetch.

use std::time::{Duration, Instant};

use batch_transport::Request;
use serde_json::{Value, json};

use crate::content::Content;
use crate::speed::{micros_since, percentile};
use crate::team::Team;
use crate::terminal::Result;
use crate::{MIB, OWNER};

/// One large batch, and as many bytes again in batches of 1 MiB.
pub fn sizes() -> Vec<usize> {
    [vec![256 * MIB], vec![MIB; 256]].concat()
}

/// The median time to fetch all of `keys` at once, after a first time that warms up.
fn median_time(team: &Team, keys: &[u64], sizes: &[usize], rounds: usize) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..=rounds {
        let start = Instant::now();
        let fetches = team.transport.request_many(OWNER, keys.iter().copied());
        let batches =
            fetches.into_iter().map(|it| it.wait()).collect::<batch_transport::Result<Vec<_>>>()?;
        times.push(micros_since(start));
        for (&key, batch) in keys.iter().zip(batches) {
            Content::numbered(key).verify(&batch, sizes[key as usize])?;
        }
    }
    Ok(percentile(50, times.split_off(1)))
}

pub fn throughput(team: &Team, sizes: &[usize]) -> Result<Value> {
    let rate =
        |keys: &[u64]| -> Result<f64> { Ok(sizes[0] as f64 / median_time(team, keys, sizes, 3)?) };
    let (large, many) = (rate(&[0])?, rate(&Vec::from_iter(1..sizes.len() as u64))?);
    Ok(
        json!({ "rails": team.transport.info().devices.len(), "large_mbs": large, "many_mbs": many }),
    )
}

/// 64 B from an owner that has been idle for a while, and from one that has not.
pub fn after_idling(team: &Team, sizes: &[usize]) -> Result<Value> {
    let mut times = Vec::new();
    for round in 0..100 {
        // Not a multiple of any nap.
        std::thread::sleep(Duration::from_micros(30_000 + 37 * round));
        let start = Instant::now();
        let batch = team.transport.request(OWNER, 0).wait()?;
        times.push(micros_since(start));
        Content::numbered(0).verify(&batch, sizes[0])?;
    }
    let awake = median_time(team, &[0], sizes, 1000)?;
    let [median, p90] = [50, 90].map(|rank| percentile(rank, times.clone()) - awake);
    Ok(json!({ "awake_us": awake, "median_added_us": median, "p90_added_us": p90 }))
}

/// 64 MiB from an owner as it ships, and from one whose program polls without a pause, in turns.
pub fn against_a_spinning_owner(team: &mut Team) -> Result<Value> {
    const SIZES: [usize; 1] = [64 * MIB];
    crate::publish(team, &SIZES)?;
    let mut ratios = Vec::new();
    for round in 0..9_u64 {
        let (mut times, done) = ([0.0; 2], Request::new(1, "done"));
        for is_spinning in [round % 2 == 0, round % 2 != 0] {
            let step = 2 * round + u64::from(is_spinning == (round % 2 != 0)) + 1;
            if team.transport.rank().0 == OWNER {
                // A caller polls for the first moments of each wait.
                let (fetch, slice) = (
                    team.transport.fetch(done.clone().min_version(step)),
                    Duration::from_micros(25),
                );
                while is_spinning && !fetch.wait_timeout(slice) {}
                fetch.wait()?;
            } else {
                times[usize::from(is_spinning)] = median_time(team, &[0], &SIZES, 3)?;
                team.transport.publish_version("done", step, Vec::new())?;
            }
        }
        ratios.push(times[1] / times[0]);
    }
    Ok(json!({ "speed_against_spinning": percentile(50, ratios) }))
}
