use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(200);

/// Runs two rounds as `rank`, and checks that they give `job`'s bytes only.
fn meet(path: &Path, job: &str, rank: u32, ranks: u32, timeout: Duration) -> Result<()> {
    let mut bootstrap = Bootstrap::job_directory(path.into(), job, Rank(rank), ranks);
    for round in 0..2 {
        let bytes = |rank| format!("{job} {round} {rank}").into_bytes();
        let all = bootstrap.exchange(Ok(&bytes(rank)), timeout)?;
        assert_eq!(all, Some((0..ranks).map(bytes).collect()));
    }
    Ok(())
}

/// Runs a thread for each `(rank, ranks, timeout)`, and gives their errors. Each starts when the
/// one before has answered.
fn errors(members: &[(u32, u32, Duration)]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let board = Board::open(path, "").unwrap();
    let errors = thread::scope(|scope| {
        let mut threads = Vec::<thread::ScopedJoinHandle<_>>::new();
        for &(rank, ranks, timeout) in members {
            while threads.last().is_some_and(|last| !last.is_finished())
                && board.list().unwrap().len() <= threads.len()
            {
                thread::sleep(Duration::from_millis(1));
            }
            threads.push(scope.spawn(move || meet(path, "", rank, ranks, timeout).unwrap_err()));
        }
        threads.into_iter().map(|thread| thread.join().unwrap().to_string()).collect()
    });
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
    errors
}

#[test]
fn jobs_with_ids_share_a_directory_again_and_again_and_leave_it_empty() {
    let directory = tempfile::tempdir().unwrap();
    let path = &directory.path().join("new");
    thread::scope(|scope| {
        for (job, ranks) in [("a", 1), ("b", 3), ("c", 40)] {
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
    let board = Board::open(path, "").unwrap();
    let claims = HashSet::from([0, 1].map(|rank| Claim { rank, nonce: rank.into() }));
    board.replace(CALL, &7u64.to_le_bytes()).unwrap();
    board.replace(&verdict_name(7), &encode_verdict(&claims, &Ok(vec![vec![1]; 2]))).unwrap();
    claims.iter().for_each(|claim| board.replace(&claim.name(7), &[2, 0, 0, 0, 1]).unwrap());
    for file in fs::read_dir(path).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    assert_eq!(meet(path, "", 1, 2, SHORT).unwrap_err().peer(), Some(Rank(0)));
    thread::scope(|scope| {
        scope.spawn(|| meet(path, "", 1, 2, LONG).unwrap());
        meet(path, "", 0, 2, LONG).unwrap();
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
fn ranks_that_disagree_on_the_size_of_the_job_fail() {
    for error in errors(&[(0, 2, LONG), (1, 3, LONG)]) {
        assert_eq!(error, "rank 1: it is in a job of 3 ranks, and rank 0 in one of 2");
    }
}

#[test]
fn a_path_that_is_no_directory_is_named() {
    let error = meet(Path::new("/dev/null/meet"), "", 0, 1, LONG).unwrap_err();
    assert!(error.message().contains("/dev/null/meet"), "{error}");
}
