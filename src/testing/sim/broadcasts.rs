//! Many ranks that fetch the same long batch, and so relay it, while faults strike them.

use std::time::Duration;

use super::process::Process;
use super::world::{any_scale_up_to, one_in, pick, sleep, world};
use super::{faults, workload};
use crate::memory::{Selection, Span};
use crate::request::Request;

fn any_selection(len: u64) -> Selection {
    let unit = world().setup.unit as u64;
    match fastrand::u32(..6) {
        0 => Span::new(fastrand::u64(..len / 4)..).into(),
        1 => Selection::strided(3, unit / 2, unit * 3 / 4, len / unit),
        2 => Selection::ranges([len / 2..len, 5..9, 1..len / 3, 20..20 + unit]),
        _ => Selection::default(),
    }
}

pub(super) async fn any(owner: u32) {
    let (world, process) = (world(), Process::of(owner));
    let setup = &world.setup;
    let chunk = setup.provider.chunk as usize;
    let (key, len) = (workload::key(fastrand::u64(..2)), fastrand::usize(4 * chunk..12 * chunk));
    let (publisher, published) = (process.clone(), key.clone());
    world
        .spawn(Some(process.id), async move { workload::publish(&publisher, published, len) })
        .await;

    let spread = pick(&[Duration::ZERO, Duration::from_millis(2), setup.config.lease / 2]);
    let (shared, mut tasks) = (any_selection(len as u64), Vec::new());
    for rank in (0..setup.ranks).filter(|&rank| rank != owner) {
        let selection = if one_in(8) { any_selection(len as u64) } else { shared.clone() };
        let mut request = Request::new(owner, &key).select(selection);
        request.options.checksum = setup.corrupts || one_in(6);
        tasks.push(world.spawn(None, async move {
            sleep(any_scale_up_to(spread)).await;
            let process = Process::of(rank);
            let (id, patience) = (process.id, workload::any_patience());
            let fetch = async move {
                match one_in(3) {
                    true => workload::fetch_into(&process, request, len).await,
                    false => workload::fetch(&process, request, patience).await,
                }
            };
            super::world::world().spawn(Some(id), fetch).await;
        }));
    }
    for _ in 0..pick(&[0, 1, 1, 2]) {
        sleep(any_scale_up_to(spread.max(Duration::from_millis(8)))).await;
        tasks.push(world.spawn(None, faults::any(fastrand::u32(..setup.ranks))));
    }
    for task in tasks {
        task.await;
    }
}
