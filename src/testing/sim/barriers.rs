//! Ranks that meet in barriers, and what each may be told.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use super::process::Process;
use super::world::{any_scale_up_to, sleep, trace, within, world};
use crate::error::{Error, ErrorKind};

/// Enters `count` barriers, each in its own time.
pub(super) async fn take_part(process: Rc<Process>, count: u64) {
    let (world, timeout) = (world(), process.config.timeout);
    let ranks = || (0..world.setup.ranks).map(Process::of);
    for number in 1..=count {
        sleep(any_scale_up_to(timeout * 2)).await;
        trace!("{} enters barrier {number}", process.rank);
        process.barriers.set(number);
        let mut barrier = pin!(process.transport.barrier());
        let result = loop {
            // With no new fault, it ends in this time once no live rank is missing.
            let (began, patience) = (world.now(), timeout * 4);
            let are_all_in = ranks().all(|it| !it.is_open() || it.barriers.get() >= number);
            if let Some(result) = within(patience, barrier.as_mut()).await {
                break result;
            }
            let is_calm = !has_faults_since(began);
            world.require(!(are_all_in && is_calm), || format!("barrier {number} hangs"));
            // A restarted rank takes no part, and a live one is rightly waited for.
            if ranks().any(|it| it.id != it.rank as usize && (is_calm || it.is_open())) {
                return;
            }
        };
        world.record(result.as_ref().map_err(Error::kind));
        match result {
            Ok(()) => {
                let processes = world.processes.borrow();
                let mut firsts = processes.iter().take(world.setup.ranks as usize);
                let late = firsts.find(|it| it.barriers.get() < number).map(|it| it.rank);
                world.require(late.is_none(), || {
                    format!("barrier {number} passed without {late:?}")
                });
                world.report.borrow_mut().barriers += 1;
            }
            Err(error) => world.require(has_cause(&process, &error), || {
                format!("rank {}'s barrier {number} failed without cause: {error:?}", process.rank)
            }),
        }
    }
}

fn has_faults_since(time: Duration) -> bool {
    (0..world().setup.ranks).any(|rank| is_troubled(rank, time))
}

fn is_troubled(rank: u32, since: Duration) -> bool {
    (0..world().setup.ranks).any(|other| !world().faults.since(since, [rank, other]).is_empty())
}

fn has_cause(process: &Process, error: &Error) -> bool {
    let is_leaving =
        |process: &Process| process.closing_since.get().is_some() || !process.is_open();
    match (error.kind(), error.peer()) {
        (ErrorKind::Closing, Some(rank)) => is_leaving(&world().process(rank.0 as usize)),
        (ErrorKind::PeerLost, Some(rank)) => {
            is_troubled(rank.0, Duration::ZERO) || is_leaving(&Process::of(rank.0))
        }
        _ => is_leaving(process),
    }
}
