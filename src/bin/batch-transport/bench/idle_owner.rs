//! Samples of one reader and an owner that does nothing between them.
//!
//! A result is immutable, so a reader cannot spoil a pooled buffer by writing to it. It asks for
//! other contents instead. The owner offers overlapping slices of one allocation, which differ in
//! every word and yet take no more of the cache than one batch.

use std::collections::HashMap;
use std::time::Instant;

use indicatif::ProgressBar;

use super::content::Content;
use super::plan::{Fetches, Plan};
use super::report::{Carried, Measured, Sample};
use super::team::Team;
use crate::terminal::Result;

const SLICES: u64 = 3;
const SHIFT: usize = 64;

pub fn measure(
    team: &mut Team,
    plan: &Plan,
    content: Content,
    bar: &ProgressBar,
) -> Result<Measured> {
    if team.rank == 0 {
        let whole = team.filled(plan.size.saturating_add(SLICES as usize * SHIFT), content)?;
        for key in 0..SLICES {
            let start = key as usize * SHIFT;
            team.transport.publish(key, whole.slice(start..start + plan.size))?;
        }
    }
    team.barrier()?;
    let measured = match team.rank {
        0 => Measured::default(),
        _ => take_samples(team, plan, content, bar)?,
    };
    team.barrier()?;
    (0..SLICES).for_each(|key| _ = team.transport.remove(key));
    Ok(measured)
}

fn take_samples(team: &Team, plan: &Plan, content: Content, bar: &ProgressBar) -> Result<Measured> {
    let transport = &*team.transport;
    let before = Carried::so_far(transport);
    let (mut samples, mut fetches, mut warm_up) = (Vec::new(), Fetches::default(), plan.warm_up());
    let mut last_key_in_buffer = HashMap::new();
    let (mut fetched, mut pool_is_cold) = (0, false);

    for key in (0..SLICES).cycle() {
        let counts = warm_up.is_over() && !pool_is_cold;
        let start = Instant::now();
        fetches.run(team, plan, &[0], key)?;
        let time = start.elapsed();

        fetched += plan.bytes();
        let mut unspoiled = false;
        for batch in fetches.batches.drain(..) {
            content.starting_at(key as usize * SHIFT).verify(&batch, plan.size)?;
            unspoiled |= last_key_in_buffer.insert(batch.as_ptr(), key) == Some(key);
        }
        // A buffer that sat out a whole turn of the keys would verify with no fetch at all. Such a
        // sample proves nothing, and an empty pool is sure to break the rhythm.
        pool_is_cold = unspoiled;
        if unspoiled {
            log::debug!("discarding a sample whose buffer already held its contents");
            transport.clear();
            last_key_in_buffer.clear();
        } else if counts {
            samples.push(Sample { slowest: time, fastest: time, ..Sample::default() });
            bar.inc(1);
        }
        if samples.len() == plan.iters() {
            break;
        }
    }
    Ok(Measured { samples, fetched, carried: Carried::so_far(transport).since(before), work: None })
}
