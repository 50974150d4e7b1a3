//! A healthy job warns of nothing, and a damaged one names only the rank that failed.

use batch_transport::Request;

use crate::on_paths;
use crate::support::*;

on_paths!(
    a_healthy_job_warns_of_nothing,
    readers_that_come_and_go_cause_no_warning,
    only_the_rank_that_died_is_called_lost,
);

fn logging() -> Process {
    Launch::new().env("BT_TEST_LOG", "warn").start()
}

fn job(path: Path, count: u32, settings: &str) -> Vec<Process> {
    let mut ranks = Vec::from_iter((0..count).map(|_| logging()));
    Process::open_job(&mut ranks, &path.settings(settings));
    ranks
}

fn warnings(rank: &Process) -> String {
    rank.until_asleep();
    rank.run(|_| LOGGED.lock().unwrap().join("\n"))
}

fn a_healthy_job_warns_of_nothing(path: Path) {
    let ranks = job(path, 10, "");
    let work = |rank: &mut Local, ()| {
        rank.put(1, 200_000, 1);
        let requests = (0..10).map(|owner| Request::new(owner, 1).min_version(1));
        rank.fetch_many(requests.collect()).into_iter().for_each(|it| drop(it.wait().unwrap()));
        rank.shutdown().unwrap();
    };
    Vec::from_iter(ranks.iter().map(|it| it.spawn((), work))).into_iter().for_each(Running::finish);
    ranks.iter().for_each(|rank| assert_eq!(warnings(rank), ""));
}

fn readers_that_come_and_go_cause_no_warning(path: Path) {
    let owner = logging().opened(0, None, &path.settings("timeout=1 lease=1"));
    owner.put_allocated(1, 2 * MIB, 1);
    for rank in 1..=3 {
        let reader = logging().opened(rank, None, &path.settings(""));
        reader.connect(&owner);
        reader.expect(&owner, 1, 2 * MIB, 1);
        match rank {
            1 => reader.run(|reader| reader.shutdown().unwrap()),
            2 => reader.run(|reader| reader.close()),
            _ => {}
        }
        assert_eq!(warnings(&reader), "");
        assert!(reader.exit().success());
    }
    owner.until(0, |stats, _| stats.peers.is_empty());
    assert_eq!(warnings(&owner), "");
}

fn only_the_rank_that_died_is_called_lost(path: Path) {
    for dead in [0, 1, 6] {
        let mut ranks = job(path, 7, "timeout=3");
        let port = ranks.remove(dead).port();
        shut_down(&ranks);
        let all = Vec::from_iter(ranks.iter().map(warnings)).join("\n");
        let place = port.map_or(String::new(), |port| format!(" at 127.0.0.1:{port}"));
        let lines = Vec::from_iter(all.lines().filter(|line| !line.is_empty()));
        let is_right = |line: &&str| line.starts_with(&format!("rank {dead}{place} is lost"));
        assert!(!lines.is_empty() && lines.iter().all(is_right), "{all}");
    }
}
