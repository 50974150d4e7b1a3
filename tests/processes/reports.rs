//! A stuck job says what it waits for: in `pending`, its log, its status and its trace.

use std::time::Duration;

use batch_transport::{Bootstrap, Config, ErrorKind, PendingKind, Rank, Request};
use serde_json::{Value, json};

use crate::on_paths;
use crate::support::*;

on_paths!(
    both_ends_list_a_wait_for_a_version,
    a_fetch_that_is_half_done_lists_its_bytes,
    a_barrier_and_a_shutdown_name_the_rank_that_is_missing,
    a_status_comes_from_a_rank_whose_program_is_blocked,
);
on_paths!(
    [host Host]
    a_long_wait_warns_ever_more_rarely,
    a_list_of_many_bursts_is_whole_and_in_order,
    the_traces_of_a_job_join_even_if_a_rank_was_killed,
    a_folder_that_cannot_be_written_is_refused,
);

/// The rank's pending work, without ages and addresses.
fn pending(rank: &Process) -> Vec<String> {
    rank.run(|rank| {
        let line = |it: batch_transport::Pending| {
            let state = it.state.split(" (as of").next().unwrap().split(' ');
            let state = state.filter(|word| *word != "at" && !word.contains("127.0.0.1"));
            let key = it.key.map(|key| key.to_string()).unwrap_or_default();
            let state = Vec::from_iter(state).join(" ");
            format!("{} {} {key} {:?}: {state}", it.kind, it.peer, it.version)
        };
        rank.pending().into_iter().map(line).collect()
    })
}

#[track_caller]
fn comes_to_list(rank: &Process, expected: &[&str]) {
    assert!(eventually(|| pending(rank) == expected), "{:#?}", pending(rank));
}

fn both_ends_list_a_wait_for_a_version(path: Path) {
    let [owner, reader] = path.job("");
    owner.put(1, 100, 6);
    reader.run(|reader| {
        let requests = [Request::new(0, 1).version(7), Request::new(0, "w").min_version(2)];
        reader.fetches = reader.fetch_many(requests.into());
    });
    let too_old =
        "fetch 0 1 Some(7): the owner has only version 6, which is too old: the request needs 7";
    comes_to_list(
        &reader,
        &[too_old, "fetch 0 \"w\" Some(2): the owner has not published the key"],
    );
    let unpublished = "request 1 \"w\" Some(2): this rank has not published the key";
    comes_to_list(&owner, &["request 1 1 Some(7): this rank has only version 6", unpublished]);
    for rank in [&owner, &reader] {
        rank.run(|rank| {
            let age = rank.pending()[0].age;
            std::thread::sleep(Duration::from_millis(20));
            assert!(rank.pending()[0].age >= age + Duration::from_millis(20) && age < HUNG);
        });
    }
    owner.put(1, 100, 7);
    reader.run(|reader| reader.fetches.truncate(1));
    reader.finish_fetch(100, 7);
    [owner, reader].iter().for_each(|rank| comes_to_list(rank, &[]));
}

fn a_list_of_many_bursts_is_whole_and_in_order(path: Path) {
    let [owner, reader] = path.job("");
    reader.run(|it| {
        it.fetches = it.fetch_many((0..3000).map(|key| Request::new(0, key).version(1)).collect())
    });
    for rank in [owner, reader].iter() {
        let is_whole = |it: &mut Local| {
            it.pending().into_iter().map(|it| it.key).eq((0..3000).map(|key| Some(key.into())))
        };
        assert!(eventually(|| rank.run(is_whole)));
    }
}

fn a_fetch_that_is_half_done_lists_its_bytes(path: Path) {
    let [owner, reader] = path.job("chunk=64KiB window=1");
    owner.put(1, BIG, 10);
    path.stall_mid_read(&owner, &reader, 1);
    if path.owner_serves_reads() {
        reader.run(|reader| {
            let [it] = &reader.pending()[..] else { panic!("{:?}", reader.pending()) };
            // With a window of one, all reads but the last have ended.
            let landed = (reader.stats().total.reads - 1) * 64 * KIB;
            assert_eq!((it.kind, it.bytes, it.len), (PendingKind::Fetch, landed, Some(BIG)));
            assert_has(&it.to_string(), &format!("({landed} of {BIG} bytes)"));
        });
    }
    owner.resume();
    reader.finish_fetch(BIG, 10);
}

fn a_barrier_and_a_shutdown_name_the_rank_that_is_missing(path: Path) {
    let [root, early, late] = path.job("");
    [&root, &early].iter().for_each(|rank| rank.run(|rank| rank.keep(rank.barrier())));
    comes_to_list(&root, &["barrier 2  Some(1): rank 2 has not entered it"]);
    comes_to_list(
        &early,
        &["barrier 0  Some(1): rank 0 has entered it, and waits for another rank"],
    );
    late.run(|rank| rank.barrier().wait().unwrap());
    for rank in [&root, &early] {
        comes_to_list(rank, &[]);
        rank.run(|rank| {
            let transport = (**rank).clone();
            rank.keep(std::thread::spawn(move || transport.shutdown().unwrap()));
        });
    }
    let missing = "has not called shutdown, or waits for a rank that has not";
    comes_to_list(&root, &[&format!("shutdown 2  None: rank 2 {missing}")]);
    comes_to_list(&early, &[&format!("shutdown 0  None: rank 0 {missing}")]);
    shut_down([&late]);
    [root, early].iter().for_each(|rank| comes_to_list(rank, &[]));
}

fn a_status_comes_from_a_rank_whose_program_is_blocked(path: Path) {
    let [owner, stuck] = path.job("");
    let onlooker = path.rank(9, "");
    onlooker.connect(&stuck);
    stuck.run(|stuck| {
        (0..1500_u64).for_each(|key| stuck.publish_version(key, 3, vec![0; 10]).unwrap());
        // The status has this key too, and does not hide the batch.
        stuck.publish("batch-transport status", vec![7]).unwrap();
    });
    let waiting = stuck.spawn((), |stuck, ()| {
        stuck.fetch(Request::new(0, "a\"\\\n").version(4)).wait().unwrap();
    });
    assert!(eventually(|| pending(&owner).len() == 1));
    let status: Value = serde_json::from_str(&onlooker.run(|it| it.status_of(1).unwrap())).unwrap();
    assert_eq!(status["pid"], stuck.id());
    assert_eq!((&status["key_count"], &status["stored_bytes"]), (&json!(1501), &json!(15_001)));
    let keys =
        (0..1000).map(|key| json!({ "key": key, "version": 3, "size": 10, "oldest_version": 3 }));
    assert_eq!(status["keys"], keys.collect::<Value>());
    let work = &status["pending"][0];
    let seen = json!([work["kind"], work["peer"], work["key"], work["version"]]);
    assert_eq!(seen, json!(["fetch", 0, "a\"\\\n", 4]));
    onlooker.run(|it| {
        assert_eq!(*it.request(1, "batch-transport status").wait().unwrap(), [7]);
        it.check_path(30_000);
    });
    owner.run(|owner| owner.publish_version("a\"\\\n", 4, vec![1]).unwrap());
    waiting.finish();
    shut_down([&owner, &stuck]);
}

fn a_long_wait_warns_ever_more_rarely(path: Path) {
    let mut ranks = [(); 2].map(|()| Launch::new().env("BT_TEST_LOG", "warn").start());
    Process::open_job(&mut ranks, &path.settings("report_after=150ms"));
    let [owner, reader] = ranks;
    let logged = |rank: &Process| rank.run(|_| LOGGED.lock().unwrap().clone());
    reader.run(|reader| reader.fetches.push(reader.fetch(Request::new(0, "w").version(7))));
    assert!(eventually(|| logged(&reader).len() >= 5));
    for (doublings, line) in (0..).zip(logged(&reader)) {
        let start = "rank 1 still waits: fetch of key \"w\", version 7, from rank 0 for ";
        let age: f64 =
            line.strip_prefix(start).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(age + 0.05 >= 0.15 * f64::from(1 << doublings), "{line}");
    }

    // A crowd of them has a few lines, and a count.
    owner.run(|owner| {
        owner.keep(owner.barrier());
        owner.fetches =
            owner.fetch_many((0..200_u64).map(|key| Request::new(1, key).version(1)).collect());
    });
    assert!(eventually(|| logged(&owner).iter().any(|line| line.ends_with(" more"))));
    assert_has(&logged(&owner)[0], "rank 0 still waits: barrier 1 for ");
    assert!(logged(&owner).len() < 100);
}

fn the_traces_of_a_job_join_even_if_a_rank_was_killed(path: Path) {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("trace={0}/new address_dir={0}", folder.path().display());
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name));
    let [whole, killed] = path.job(&settings);
    assert_eq!(read("rank-0.address").unwrap().trim(), whole.address().to_string());
    killed.put(1, MIB, 10);
    whole.expect(&killed, 1, MIB, 10);
    whole.run(|it| {
        assert!(it.request(1, 2).wait().is_err());
        assert!(!it.fetch(Request::new(1, 3).version(1)).wait_timeout(Duration::from_millis(30)));
    });
    let _ = killed.spawn((), |it, ()| drop(it.fetch(Request::new(0, "w").version(5)).wait()));
    assert!(eventually(|| read("new/rank-1.json").unwrap().contains("blocked on rank 0")));
    killed.kill();
    whole.run(|it| it.close());
    assert!(read("rank-0.address").is_err());

    let own: Vec<Value> = serde_json::from_str(&read("new/rank-0.json").unwrap()).unwrap();
    let of = |events: &[Value], phase: &str, field: &str| -> Value {
        events.iter().filter(|it| it["ph"] == phase).map(|it| it[field].clone()).collect()
    };
    assert_eq!(
        of(&own, "e", "args"),
        json!([{ "bytes": MIB }, { "error": "NotFound" }, { "cancelled": true }])
    );
    assert_eq!(of(&own, "b", "id2"), of(&own, "e", "id2"));
    let [began, ended] = ["B", "E"]
        .map(|phase| of(&own, phase, "ts").as_array().unwrap().last().unwrap().as_f64().unwrap());
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as f64;
    assert!(ended - began >= 29e3 && (now - ended).abs() < HUNG.as_micros() as f64);

    // The recipe of docs/troubleshooting.md.
    let join = r#"{ echo '[{"ph":"M"}'; grep -h '^,' new/rank-*.json; echo ']'; } >job.json"#;
    assert!(
        std::process::Command::new("sh")
            .args(["-c", join])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let all: Vec<Value> = serde_json::from_str(&read("job.json").unwrap()).unwrap();
    assert_eq!(of(&all, "M", "pid"), json!([null, 0, 1]));
    assert_eq!(of(&all, "b", "args")[3], json!({ "key": "w", "version": 5 }));

    let [later, second] = [(); 2].map(|()| path.rank(0, &settings));
    let restarted = path.rank(1, &settings);
    for (name, rank) in [("0", &later), ("0.2", &second), ("1", &restarted)] {
        assert_eq!(
            read(&format!("rank-{name}.address")).unwrap().trim(),
            rank.address().to_string()
        );
    }
    later.run(|it| it.shutdown().unwrap());
    assert!(read("new/rank-0.2.json").unwrap().contains("blocked on shutdown"));
    assert!(read("new/rank-0.json").unwrap().ends_with("]\n"));
}

fn a_folder_that_cannot_be_written_is_refused(_: Path) {
    for setting in ["trace", "address_dir"] {
        let mut config = Config::default();
        config.set(setting, "/dev/null/folder").unwrap();
        let error = batch_transport::open(config, Bootstrap::manual(Rank(0))).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_has(error.message(), "/dev/null/folder");
    }
}
