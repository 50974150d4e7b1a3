//! Jobs started in the ways that people start them. Needs Open MPI, MPICH, iproute2 and root.

mod puppet;

use std::fs;
use std::path::Path;
use std::process::Command;

use puppet::{Puppet, SCRIPT, assert_has, command, enter, eventually};
use tempfile::tempdir;

const MIB: usize = 1 << 20;
const NOBODY: u32 = 65534;
const OPEN_MPI: &str = "mpirun.openmpi --quiet --allow-run-as-root --oversubscribe --timeout 100 \
    --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo -n 3";
const MPICH: &str = "env MPIEXEC_TIMEOUT=100 UCX_TLS=self,sm mpiexec.mpich -hosts 127.0.0.1 -n 3";

const RING: &str = "open fabric; ring; shutdown";

/// A puppet's command, with the provider under test.
fn on_fabric(wrapper: &str) -> Command {
    let mut command = command(wrapper);
    command
        .env("BATCH_TRANSPORT_PROVIDER", std::env::var("BT_TEST_PROVIDER").unwrap_or("tcp".into()));
    command
}

fn member(directory: &Path, rank: u32, ranks: u32, settings: &str) -> Puppet {
    let puppet = Puppet::spawn(&mut on_fabric(""));
    puppet.tell(&format!(
        "{settings}; directory {} {rank} {ranks}; {RING}; report",
        directory.display()
    ));
    puppet
}

fn files(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// What the three ranks of a ring report.
fn three_reports() -> Vec<String> {
    (0..3).map(|rank| format!("{rank} of 3: fabric {MIB}")).collect()
}

/// The sorted answers of three ranks that run `script`, and whether the launcher was content.
fn launch(launcher: &str, script: &str) -> (Vec<String>, bool) {
    let mut job = Puppet::spawn(on_fabric(launcher).env(SCRIPT, script));
    let mut answers = vec![job.answer(), job.answer(), job.answer()];
    answers.sort();
    (answers, job.exits_cleanly())
}

#[track_caller]
fn assert_rings(launcher: &str, script: &str) {
    assert_eq!(launch(launcher, &format!("{script}; report")), (three_reports(), true));
}

#[test]
fn a_directory_works_after_a_run_was_killed_in_it() {
    enter();
    let directory = tempdir().unwrap();
    let path = directory.path();
    let killed = [0, 1].map(|rank| member(path, rank, 3, ""));
    let posted = || {
        fs::read_dir(path)
            .unwrap()
            .filter(|file| !file.as_ref().unwrap().file_name().to_string_lossy().starts_with('.'))
            .count()
    };
    eventually("the call and two answers are posted", || posted() == 3);
    drop(killed);

    let late = [1, 2].map(|rank| member(path, rank, 3, ""));
    eventually("the dead call is answered", || posted() == 5);
    let first = member(path, 0, 3, "");
    assert_eq!(vec![first.answer(), late[0].answer(), late[1].answer()], three_reports());
    assert_eq!(files(path), 0);
}

#[test]
fn a_rank_that_never_starts_is_named() {
    enter();
    let directory = tempdir().unwrap();
    for rank in [0, 2].map(|rank| member(directory.path(), rank, 3, "set bootstrap_timeout 3")) {
        assert_has(&rank.answer(), "error rank 1: it did not join within 3s");
    }
    assert_eq!(files(directory.path()), 0);
}

#[test]
fn a_rank_that_fails_to_open_is_named_with_its_cause() {
    enter();
    let directory = tempdir().unwrap();
    let settings = ["", "set provider nonesuch", ""];
    let ranks = [0, 1, 2].map(|rank| member(directory.path(), rank, 3, settings[rank as usize]));
    let answers = ranks.each_ref().map(Puppet::answer);
    answers.iter().for_each(|answer| assert_has(answer, "nonesuch"));
    [0, 2].iter().for_each(|&rank| assert_has(&answers[rank], "error rank 1: it could not open"));
}

#[test]
fn the_variables_of_slurm_and_torchrun_place_two_jobs_in_one_directory() {
    enter();
    let directory = tempdir().unwrap();
    let slurm = "env SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=";
    let torchrun =
        format!("{slurm}0 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500 WORLD_SIZE=3 RANK=");
    let script = format!("directory {}; {RING}; report", directory.path().display());
    let start =
        |prefix, rank| Puppet::spawn(on_fabric(&format!("{prefix}{rank}")).env(SCRIPT, &script));
    for job in [slurm, &torchrun].map(|prefix| [0, 1, 2].map(|rank| start(prefix, rank))) {
        assert_eq!(job.each_ref().map(Puppet::answer).to_vec(), three_reports());
    }
}

#[test]
fn a_process_that_no_launcher_started_is_told_so() {
    enter();
    let puppet = Puppet::new();
    assert_eq!(puppet.ask("launcher"), "error no launcher");
    assert_has(&puppet.ask("directory anywhere"), "no launcher started this process");
}

#[test]
fn open_mpi_ranks_meet_with_no_settings_and_can_meet_again() {
    enter();
    assert_rings(OPEN_MPI, &format!("launcher; {RING}; launcher; {RING}"));
}

#[test]
fn open_mpi_may_be_initialised_before_us() {
    enter();
    assert_rings(OPEN_MPI, &format!("mpi-init libmpi.so.40; launcher; {RING}; mpi-finalize"));
}

#[test]
fn open_mpi_may_be_initialised_after_us_and_finalised_first() {
    enter();
    let around = "launcher; open fabric; mpi-init libmpi.so.40; ring; mpi-finalize; shutdown";
    assert_rings(OPEN_MPI, &format!("{around}; launcher; {RING}"));
}

#[test]
fn bench_joins_the_launchers_job() {
    enter();
    let mut words = OPEN_MPI.split_whitespace();
    let mut bench = Command::new(words.next().unwrap());
    bench.args(words).arg(env!("CARGO_BIN_EXE_batch-transport"));
    let options = "bench --provider tcp --pattern all-to-all --size 1MiB --iters 2 --json";
    let output = bench.args(options.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let seen = serde_json::json!([line["ranks"], line["path"], line["verified"]]);
    assert_eq!(seen, serde_json::json!([3, "fabric", true]));
}

#[test]
fn an_open_mpi_rank_that_never_opens_is_named() {
    enter();
    // The last rank only sleeps, and `mpirun` ends it when the others fail.
    let launcher = OPEN_MPI.replace("-n 3", "-n 1 sleep 100 : -n 1");
    let script = format!("set bootstrap_timeout 1; launcher; {RING}");
    let mut job = Puppet::spawn(on_fabric(&launcher).env(SCRIPT, script));
    assert_has(&job.answer(), "error rank 0: it did not join within 1s");
    assert!(!job.exits_cleanly());
}

#[test]
fn mpich_ranks_meet_in_a_directory_before_and_after_mpi_init() {
    enter();
    let directory = tempdir().unwrap();
    let meet = format!("directory {}; {RING}", directory.path().display());
    let around = meet.replace("; ring", "; mpi-init libmpich.so.12; ring");
    assert_rings(MPICH, &format!("{around}; {meet}; mpi-finalize"));
    assert_rings(OPEN_MPI, &meet);
}

#[test]
fn mpich_without_a_directory_is_told_what_to_use() {
    enter();
    for answer in launch(MPICH, "launcher").0 {
        assert_has(&answer, "MPICH started this process without PMIx");
        assert_has(&answer, "directory_from_env");
    }
}

/// Runs `ip` commands, separated by `;`, in the network namespace of `host`.
fn ip(host: &Puppet, commands: &str) {
    for command in commands.split(';') {
        let mut ip = Command::new("nsenter");
        ip.args(["-n", "-t", &host.id().to_string(), "ip"]).args(command.split_whitespace());
        assert!(ip.status().unwrap().success(), "{ip:?}");
    }
}

/// Gives `host` an interface that is up and leads nowhere.
fn dead_end(host: &Puppet, name: &str, address: &str) {
    ip(host, &format!("link add {name} type veth peer name {name}-end; link set {name}-end up"));
    bring_up(host, name, address);
}

fn bring_up(host: &Puppet, name: &str, address: &str) {
    ip(host, &format!("address add {address} dev {name}; link set {name} up"));
}

/// Two network namespaces, joined by `wire` with the given addresses. Each also has a `docker0`
/// with the same address as the other's, and a dead end.
fn two_hosts(wire: [&str; 2], dead: [&str; 2]) -> [Puppet; 2] {
    let hosts = [(); 2].map(|()| Puppet::spawn(&mut command("unshare --net")));
    // An answer shows that the process has left our namespace.
    hosts.iter().for_each(|host| _ = host.run(""));
    ip(&hosts[0], &format!("link add wire type veth peer name wire netns {}", hosts[1].id()));
    for (at, host) in hosts.iter().enumerate() {
        ip(host, "link set lo up");
        dead_end(host, "docker0", "172.17.0.1/16");
        dead_end(host, "dead", dead[at]);
        bring_up(host, "wire", wire[at]);
    }
    for host in &hosts {
        let mut show = Command::new("nsenter");
        show.args(["-n", "-t", &host.id().to_string(), "ip", "-brief", "link"]);
        let up = |list: Vec<u8>| String::from_utf8(list).unwrap().matches(" UP ").count();
        eventually("the links are up", || up(show.output().unwrap().stdout) == 5);
    }
    hosts
}

/// Each host's answer to a ring under the automatic backend.
fn ring_across(hosts: &[Puppet; 2], settings: &str) -> [String; 2] {
    let directory = tempdir().unwrap();
    for (host, rank) in hosts.iter().zip(0..) {
        let meet = format!("directory {} {rank} 2", directory.path().display());
        host.tell(&format!("{settings}; {meet}; open auto; ring; shutdown; report"));
    }
    hosts.each_ref().map(Puppet::answer)
}

#[track_caller]
fn assert_ring_uses_the_wire(hosts: &[Puppet; 2], settings: &str) {
    assert_eq!(
        ring_across(hosts, settings),
        [0, 1].map(|rank| format!("{rank} of 2: fabric {MIB}"))
    );
    for host in hosts {
        let rails = host.run("rails");
        assert!(rails.contains(&format!("wire={MIB}")) && !rails.contains("docker0"), "{rails}");
    }
}

#[test]
fn hosts_find_the_interface_that_joins_them_past_a_dead_end() {
    enter();
    // The dead end has the lower subnet, so it is the first rail.
    let hosts = two_hosts(["10.2.0.1/24", "10.2.0.2/24"], ["10.1.0.1/24", "10.1.0.2/24"]);
    assert_ring_uses_the_wire(&hosts, "");
}

#[test]
fn routed_hosts_need_a_default_route_or_the_setting() {
    enter();
    let hosts = two_hosts(["10.2.0.1/24", "10.3.0.1/24"], ["10.4.0.1/24", "10.5.0.1/24"]);
    hosts.iter().for_each(|host| ip(host, "route add 10.2.0.0/15 dev wire"));
    for answer in ring_across(&hosts, "") {
        assert_has(&answer, "BATCH_TRANSPORT_INTERFACE");
    }
    assert_ring_uses_the_wire(&hosts, "set interface wire");
    hosts.iter().for_each(|host| ip(host, "route add default dev wire"));
    assert_ring_uses_the_wire(&hosts, "set interface ,");
}

#[test]
fn the_host_backend_refuses_another_network_namespace() {
    enter();
    let (owner, reader) = (Puppet::new(), Puppet::spawn(&mut command("unshare --net")));
    owner.run("manual 0; open host");
    reader.run("manual 1; open host");
    assert_has(&reader.connect(&owner), "error rank 0");
}

#[test]
fn containers_that_share_a_network_but_no_process_ids_share_pages() {
    enter();
    let (owner, reader) =
        (Puppet::new(), Puppet::spawn(&mut command("unshare --pid --kill-child")));
    owner.run(&format!("manual 0; open host; publish k {MIB} 1"));
    reader.run("manual 1; open host");
    assert_eq!(reader.connect(&owner), "ok");
    assert_eq!(reader.run("fetch 0 k 1"), format!("shared {MIB}"));
}

#[test]
fn another_user_goes_through_the_fabric() {
    enter();
    let (owner, reader) = (Puppet::new(), Puppet::new());
    owner.run(&format!("manual 0; open auto; publish k {MIB} 1"));
    reader.run(&format!("user {NOBODY}; manual 1; open auto"));
    assert_eq!(reader.connect(&owner), "ok");
    assert_eq!(reader.run("fetch 0 k 1"), format!("fabric {MIB}"));
}

#[test]
fn each_end_of_a_socket_checks_the_user_of_the_other() {
    enter();
    // The user changes after the addresses were made, so only the socket can tell.
    for changed in 0..2 {
        let ranks = [Puppet::new(), Puppet::new()];
        ranks[0].run(&format!("manual 0; open host; publish k {MIB} 1"));
        ranks[1].run("set timeout 1; manual 1; open host");
        assert_eq!(ranks[1].connect(&ranks[0]), "ok");
        ranks[changed].run(&format!("user {NOBODY}"));
        assert_has(&ranks[1].ask("fetch 0 k 1"), "error key \"k\" of rank 0");
    }
}
