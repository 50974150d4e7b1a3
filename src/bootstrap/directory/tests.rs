use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Instant, SystemTime};
use std::{fs, thread};

use super::files::{CALL, encode_verdict, verdict_name};
use super::*;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(200);

/// With no name if `job` is empty.
fn member(path: &Path, job: &str, rank: u32, ranks: u32) -> Bootstrap<'static> {
    let bootstrap = Bootstrap::directory(path, rank, ranks);
    if job.is_empty() { bootstrap } else { bootstrap.job(job) }
}

fn job_files(path: &Path, job: &str) -> JobFiles {
    let name = Some(job).filter(|name| !name.is_empty());
    JobFiles::open(path, &Job::identify(name, None, 0, 0).id, LONG).unwrap()
}

fn claims(job_files: &JobFiles) -> usize {
    job_files.list().unwrap().iter().filter_map(|name| Claim::parse(name)).count()
}

fn until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs two rounds as `rank`, and checks that they give `job`'s bytes only.
fn meet(path: &Path, job: &str, rank: u32, ranks: u32, timeout: Duration) -> Result<()> {
    let mut bootstrap = member(path, job, rank, ranks);
    for round in 0..2 {
        let bytes = |rank| format!("{job} {round} {rank}").into_bytes();
        let all = bootstrap.exchange(Ok(&bytes(rank)), timeout)?;
        assert_eq!(all, Some((0..ranks).map(bytes).collect()));
    }
    Ok(())
}

/// Runs a thread for each `(rank, ranks, timeout)`, with a name and again without, and gives their
/// errors. Each starts when the one before has answered.
fn errors(members: &[(u32, u32, Duration)]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let mut errors = Vec::new();
    for job in ["", "named"] {
        let job_files = job_files(path, job);
        thread::scope(|scope| {
            let mut threads = Vec::<thread::ScopedJoinHandle<_>>::new();
            for &(rank, ranks, timeout) in members {
                until(|| claims(&job_files) >= threads.len());
                threads
                    .push(scope.spawn(move || meet(path, job, rank, ranks, timeout).unwrap_err()));
            }
            errors.extend(threads.into_iter().map(|thread| thread.join().unwrap().to_string()));
        });
        assert_eq!(fs::read_dir(path).unwrap().count(), 0);
    }
    errors
}

#[test]
fn jobs_with_names_share_a_directory_again_and_again_and_leave_it_empty() {
    let directory = tempfile::tempdir().unwrap();
    let path = &directory.path().join("new");
    thread::scope(|scope| {
        for (job, ranks) in [("a", 1), ("b", 3), ("c", 40), ("", 3)] {
            for rank in 0..ranks {
                scope.spawn(move || {
                    (0..3).for_each(|_| meet(path, job, rank, ranks, LONG).unwrap())
                });
            }
        }
    });
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}

#[test]
fn a_whole_round_left_by_an_earlier_run_is_not_believed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let (job_files, lineage) = (job_files(path, "job"), Default::default());
    let claim = |rank| Claim { tag: 7, rank, ranks: 2, nonce: rank.into(), lineage };
    let claims = HashSet::from([0, 1].map(claim));
    job_files.replace(CALL, &7u64.to_le_bytes()).unwrap();
    job_files.replace(&verdict_name(7), &encode_verdict(&claims, &Ok(vec![vec![1]; 2]))).unwrap();
    claims.iter().for_each(|claim| job_files.replace(&claim.name(), &[1]).unwrap());
    for file in fs::read_dir(path).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    assert_eq!(meet(path, "job", 1, 2, SHORT).unwrap_err().peer(), Some(Rank(0)));
    thread::scope(|scope| {
        scope.spawn(|| meet(path, "job", 1, 2, LONG).unwrap());
        meet(path, "job", 0, 2, LONG).unwrap();
    });
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}

#[test]
fn the_first_rank_to_run_out_of_time_tells_the_others_who_is_missing() {
    for error in errors(&[(0, 5, LONG), (1, 5, LONG), (3, 5, SHORT)]) {
        assert!(
            error.starts_with("rank 2: it did not join within 200ms, nor did rank 4"),
            "{error}"
        );
    }
}

#[test]
fn two_processes_that_claim_one_rank_both_fail() {
    for error in errors(&[(0, 3, LONG), (1, 3, LONG), (1, 3, LONG)]) {
        assert!(error.starts_with("rank 1: two processes claim it"), "{error}");
    }
    for error in errors(&[(0, 3, LONG), (0, 3, LONG)]) {
        assert!(error.starts_with("rank 0: two processes claim it"), "{error}");
    }
}

#[test]
fn a_rank_is_blamed_for_the_size_of_the_job_only_if_most_others_contradict_it() {
    for error in errors(&[(0, 4, LONG), (1, 3, LONG), (2, 3, LONG)]) {
        assert_eq!(error, "rank 0: it is in a job of 4 ranks, and most others in one of 3");
    }
    for error in errors(&[(0, 3, LONG), (1, 3, LONG), (2, 9, LONG)]) {
        assert_eq!(error, "rank 2: it is in a job of 9 ranks, and most others in one of 3");
    }
    for error in errors(&[(0, 2, LONG), (1, 3, LONG)]) {
        assert!(
            error.starts_with("rank 1 is in a job of 3 ranks, and rank 0 in one of 2"),
            "{error}"
        );
    }
}

#[test]
fn rank_0_is_not_blamed_while_it_waits_for_a_rank_that_stopped_after_answering() {
    let second = Duration::from_secs(2);
    for timeouts in [[second, LONG], [2 * second, second]] {
        let directory = tempfile::tempdir().unwrap();
        let (path, job_files) = (directory.path(), job_files(directory.path(), "job"));
        thread::scope(|scope| {
            let ranks = [0, 1].map(|rank| {
                scope
                    .spawn(move || meet(path, "job", rank, 3, timeouts[rank as usize]).unwrap_err())
            });
            until(|| claims(&job_files) == 2);
            let claim =
                job_files.list().unwrap().iter().find_map(|name| Claim::parse(name)).unwrap();
            let stopped = Claim { rank: 2, nonce: 2, ..claim };
            job_files.replace(&stopped.name(), b"\x01job 0 2").unwrap();
            for error in ranks.map(|rank| rank.join().unwrap()) {
                assert!(
                    error.peer() == Some(Rank(2)) && !error.message().contains("nor"),
                    "{error}"
                );
            }
        });
    }
}

#[test]
fn a_cancelled_rank_leaves_and_its_retry_joins_those_who_waited() {
    for (job, leaver) in [("", 0), ("", 1), ("named", 0), ("named", 1)] {
        let directory = tempfile::tempdir().unwrap();
        let (path, job_files) = (directory.path(), job_files(directory.path(), job));
        let flag = Arc::new(AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| meet(path, job, 1 - leaver, 3, LONG).unwrap());
            let first_try = scope.spawn(|| {
                member(path, job, leaver, 3).cancel_on(flag.clone()).exchange(Ok(b"stale"), LONG)
            });
            until(|| claims(&job_files) == 2);
            flag.store(true, Relaxed);
            assert_eq!(first_try.join().unwrap().unwrap_err().message(), "`open` was interrupted");
            scope.spawn(|| meet(path, job, 2, 3, LONG).unwrap());
            meet(path, job, leaver, 3, LONG).unwrap();
        });
        assert_eq!(fs::read_dir(path).unwrap().count(), 0);
    }
}

#[test]
fn another_jobs_files_are_removed_once_they_have_expired() {
    let directory = tempfile::tempdir().unwrap();
    let (path, other) = (directory.path(), job_files(directory.path(), "other"));
    other.replace("expired", b"").unwrap();
    fs::write(path.join("batch-transport.notes.txt"), "").unwrap();
    for file in fs::read_dir(path).unwrap() {
        let file = fs::File::open(file.unwrap().path()).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(7200)).unwrap();
    }
    other.replace(CALL, b"").unwrap();
    meet(path, "job", 0, 1, LONG).unwrap();
    assert_eq!(other.list().unwrap(), [CALL]);
    assert!(path.join("batch-transport.notes.txt").exists());
}

#[test]
fn a_path_that_is_no_directory_is_named() {
    let error = meet(Path::new("/dev/null/meet"), "", 0, 1, LONG).unwrap_err();
    assert!(error.message().contains("/dev/null/meet"), "{error}");
}
