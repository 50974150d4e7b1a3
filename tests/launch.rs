//! Jobs started in the ways that people start them. Needs Open MPI, MPICH, Slurm, iproute2 and root.
#![allow(unsafe_code)]

mod support;

use std::ffi::c_int;
use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use batch_transport::{Bootstrap, ErrorKind, Request, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use support::*;
use tempfile::{TempDir, tempdir};

const OPEN_MPI: &str = "mpirun.openmpi --quiet --allow-run-as-root --oversubscribe --timeout 100 \
    --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo -n 3";
const MPICH: &str = "env MPIEXEC_TIMEOUT=100 UCX_TLS=self,sm mpiexec.mpich -hosts 127.0.0.1 -n 3";

fn open(rank: &mut Local, settings: &str, bootstrap: Bootstrap<'_>) -> Result<()> {
    rank.open(&Path::Fabric.settings(&format!("bootstrap_timeout=60 {settings}")), bootstrap)
}

/// Ends a job with a ring, and reports this rank's place and how its bytes came.
fn finish(rank: &Local) -> String {
    rank.ring().and_then(|()| rank.shutdown()).unwrap();
    format!("{} of {}: {}", rank.info().rank, rank.info().ranks.unwrap(), rank.paths())
}

/// A whole job over the provider under test. Gives the report, or why it did not open.
fn job(rank: &mut Local, settings: &str, bootstrap: Bootstrap<'_>) -> String {
    open(rank, settings, bootstrap).map_or_else(|error| error.to_string(), |()| finish(rank))
}

fn launcher() -> Bootstrap<'static> {
    let before: Vec<_> = std::env::vars_os().collect();
    let bootstrap = Bootstrap::from_launcher().unwrap().expect("there is a launcher");
    assert!(std::env::vars_os().eq(before), "the environment changed");
    bootstrap
}

fn job_in(rank: &mut Local, directory: String) -> String {
    job(rank, "", Bootstrap::directory_from_env(directory).unwrap())
}

/// An initialised MPI, which is never unloaded, as in a program that links it.
struct Mpi(&'static Library);

impl Mpi {
    fn init(library: &str) -> Self {
        // SAFETY: loading has no preconditions, and this signature takes two null pointers.
        unsafe {
            let library = Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL).unwrap();
            let init = library.get::<unsafe extern "C" fn(usize, usize) -> c_int>(b"MPI_Init");
            assert_eq!(init.unwrap()(0, 0), 0);
            Self(Box::leak(Box::new(library)))
        }
    }

    fn finalize(self) {
        // SAFETY: this is the function's signature.
        unsafe {
            let finalize = self.0.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize");
            assert_eq!(finalize.unwrap()(), 0);
        }
    }
}

fn name(directory: &TempDir) -> String {
    directory.path().display().to_string()
}

/// Starts rank `number` of three.
fn member<'a>(rank: &'a Process, at: &TempDir, number: u32, settings: &str) -> Running<'a, String> {
    rank.spawn((name(at), number, settings.to_owned()), |rank, (at, number, settings)| {
        job(rank, &settings, Bootstrap::directory(at, number, 3))
    })
}

fn files(directory: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// What the ranks of a ring report.
fn reports<const N: usize>() -> [String; N] {
    std::array::from_fn(|rank| format!("{rank} of {N}: fabric {LONG}"))
}

/// `work` takes a directory that the three ranks share.
#[track_caller]
fn assert_rings(launcher: &str, work: fn(&mut Local, String) -> String) {
    let directory = tempdir().unwrap();
    let (mut answers, status) = Launch::under(launcher).run_each(3, name(&directory), work);
    answers.sort();
    assert_eq!(answers, reports::<3>());
    assert!(status.success(), "{status}");
}

#[test]
fn a_directory_works_after_a_run_was_killed_in_it() {
    let directory = tempdir().unwrap();
    let posted = || files(&directory).iter().filter(|file| !file.starts_with('.')).count();
    let killed = processes::<2>();
    let _unanswered = [0, 1].map(|at| member(&killed[at], &directory, at as u32, ""));
    assert!(eventually(|| posted() == 2), "the two answers are not posted");
    drop(killed);

    let ranks = processes::<3>();
    let [second, third, first] = [1, 2, 0].map(|at| member(&ranks[at], &directory, at as u32, ""));
    assert_eq!([first, second, third].map(Running::finish), reports());
    assert_eq!(files(&directory), [""; 0]);
}

#[test]
fn a_rank_that_was_killed_while_it_waited_can_be_started_again() {
    let (directory, ranks, killed) = (tempdir().unwrap(), processes::<3>(), Launch::new().start());
    let first = member(&ranks[0], &directory, 0, "");
    let _unanswered = member(&killed, &directory, 1, "");
    let posted = || files(&directory).iter().filter(|file| !file.starts_with('.')).count();
    assert!(eventually(|| posted() == 2), "the two answers are not posted");
    drop(killed);
    let [second, third] = [1, 2].map(|at| member(&ranks[at], &directory, at as u32, ""));
    assert_eq!([first, second, third].map(Running::finish), reports());
}

/// Of a launcher's two ranks, only the one that `comes` opens.
fn half_a_job(rank: &mut Local, (directory, comes, by_hand): (String, u32, bool)) -> String {
    let launched = Bootstrap::directory_from_env(&directory).unwrap();
    match launched.rank() {
        number if number.0 != comes => String::new(),
        number if by_hand => {
            job(rank, "bootstrap_timeout=3", Bootstrap::directory(directory, number, 2))
        }
        _ => job(rank, "bootstrap_timeout=3", launched),
    }
}

#[test]
fn halves_of_two_launchers_jobs_do_not_make_a_whole() {
    std::thread::scope(|scope| {
        for (launcher, by_hand) in [(MPICH, false), (MPICH, true), (OPEN_MPI, true)] {
            let directory = Arc::new(tempdir().unwrap());
            for comes in [0, 1] {
                let directory = directory.clone();
                scope.spawn(move || {
                    let launch = Launch::under(&launcher.replace("-n 3", "-n 2"));
                    let answers =
                        launch.run_each(2, (name(&directory), comes, by_hand), half_a_job).0;
                    assert_has(&answers.concat(), &format!("rank {}: it did not join", 1 - comes));
                });
            }
        }
    });
}

#[test]
fn ranks_under_different_hydra_proxies_meet_with_numbers_given_by_hand() {
    let two_proxies = MPICH.replace("-hosts 127.0.0.1", "-launcher fork -iface lo -hosts a,b");
    assert_rings(&two_proxies, |rank, directory| {
        let number: u32 = std::env::var("PMI_RANK").unwrap().parse().unwrap();
        job(rank, "", Bootstrap::directory(directory, number, 3))
    });
}

#[test]
fn a_retry_under_pmix_waits_its_turn_behind_an_interrupted_open() {
    assert_rings(OPEN_MPI, |rank, directory| {
        let gone = std::path::Path::new(&directory).join("interrupted");
        let flag = Arc::new(AtomicBool::new(false));
        if launcher().rank().0 != 0 {
            assert!(eventually(|| gone.exists()));
            assert_has(
                &job(rank, "", launcher()),
                "rank 0: it could not open: `open` was interrupted",
            );
            return job(rank, "", launcher());
        }
        let bootstrap = || Bootstrap::from_launcher().unwrap().unwrap();
        let pmix_threads = || -> Vec<_> {
            let threads = fs::read_dir("/proc/self/task").unwrap().flatten().map(|it| it.path());
            threads
                .filter(|it| fs::read(it.join("comm")).is_ok_and(|it| it == b"bt-pmix\n"))
                .collect()
        };
        let (ready, is_ready) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let bootstrap = bootstrap().cancel_on(flag.clone());
                ready.send(pmix_threads()).unwrap();
                assert_has(&job(&mut Local::default(), "", bootstrap), "interrupted");
            });
            let before = is_ready.recv().unwrap();
            let is_in_fence = || pmix_threads().iter().any(|thread| !before.contains(thread));
            assert!(eventually(is_in_fence));
            flag.store(true, Relaxed);
            fs::write(gone, "").unwrap();
            job(rank, "", bootstrap())
        })
    });
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let (directory, ranks) = (tempdir().unwrap(), processes::<2>());
    let start = |at: usize| member(&ranks[at], &directory, 2 * at as u32, "bootstrap_timeout=3");
    for running in [0, 1].map(start) {
        assert_has(&running.finish(), "rank 1: it did not join within 3s");
    }
    assert_eq!(files(&directory), [""; 0]);
}

#[test]
fn a_rank_that_fails_to_open_is_named_with_its_cause() {
    let (directory, ranks) = (tempdir().unwrap(), processes::<3>());
    let settings = ["", "provider=nonesuch", ""];
    let running = [0, 1, 2].map(|at| member(&ranks[at], &directory, at as u32, settings[at]));
    let answers = running.map(Running::finish);
    answers.iter().for_each(|answer| assert_has(answer, "nonesuch"));
    [0, 2].iter().for_each(|&rank| assert_has(&answers[rank], "rank 1: it could not open"));
}

#[test]
fn the_variables_of_slurm_and_torchrun_place_two_jobs_in_one_directory() {
    let directory = tempdir().unwrap();
    let slurm = "env SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=";
    let torchrun =
        format!("{slurm}0 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500 WORLD_SIZE=3 RANK=");
    let start = |prefix, rank| Launch::under(&format!("{prefix}{rank}")).start();
    let jobs = [slurm, &torchrun].map(|prefix| [0, 1, 2].map(|rank| start(prefix, rank)));
    let running =
        jobs.each_ref().map(|job| job.each_ref().map(|it| it.spawn(name(&directory), job_in)));
    for job in running {
        assert_eq!(job.map(Running::finish), reports());
    }
}

#[test]
fn a_process_that_no_launcher_started_is_told_so() {
    Launch::new().start().run(|_| {
        assert!(Bootstrap::from_launcher().unwrap().is_none());
        let error = Bootstrap::directory_from_env("anywhere").err().unwrap();
        assert_has(error.message(), "no launcher started this process");
    });
}

#[test]
fn open_mpi_ranks_meet_with_no_settings_and_can_meet_again() {
    assert_rings(OPEN_MPI, |rank, _| {
        let first = job(rank, "", launcher());
        assert_eq!(job(rank, "", launcher()), first);
        first
    });
}

#[test]
fn open_mpi_may_be_initialised_before_us() {
    assert_rings(OPEN_MPI, |rank, _| {
        let mpi = Mpi::init("libmpi.so.40");
        let report = job(rank, "", launcher());
        mpi.finalize();
        report
    });
}

#[test]
fn open_mpi_may_be_initialised_after_us_and_finalised_first() {
    assert_rings(OPEN_MPI, |rank, _| {
        open(rank, "", launcher()).unwrap();
        let mpi = Mpi::init("libmpi.so.40");
        rank.ring().unwrap();
        mpi.finalize();
        rank.shutdown().unwrap();
        job(rank, "", launcher())
    });
}

#[test]
fn bench_joins_the_launchers_job() {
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
    // The first rank only sleeps, and `mpirun` ends it when the other fails.
    let launch = Launch::under(&OPEN_MPI.replace("-n 3", "-n 1 sleep 100 : -n 1"));
    let (answers, status) =
        launch.run_each(1, (), |rank, ()| job(rank, "bootstrap_timeout=1", launcher()));
    assert_has(&answers[0], "rank 0: it did not join within 1s");
    assert!(!status.success());
}

#[test]
fn mpich_ranks_meet_in_a_directory_before_and_after_mpi_init() {
    assert_rings(MPICH, |rank, directory| {
        open(rank, "", Bootstrap::directory_from_env(&directory).unwrap()).unwrap();
        let mpi = Mpi::init("libmpich.so.12");
        finish(rank);
        let report = job_in(rank, directory);
        mpi.finalize();
        report
    });
    assert_rings(OPEN_MPI, job_in);
}

#[test]
fn mpich_without_a_directory_is_told_what_to_use() {
    let refusal = |_: &mut Local, ()| Bootstrap::from_launcher().err().unwrap().to_string();
    for answer in Launch::under(MPICH).run_each(3, (), refusal).0 {
        assert_has(&answer, "MPICH started this process without PMIx");
        assert_has(&answer, "directory_from_env");
    }
}

/// `srun` on three nodes of a real Slurm.
fn srun(options: &str) -> String {
    format!("{}/ci/run-in-slurm srun -N3 {options}", env!("CARGO_MANIFEST_DIR"))
}

/// A whole job with no settings. Gives the report, with the network's name as `job` would.
fn across_nodes(rank: &mut Local, bootstrap: Bootstrap<'_>) -> String {
    rank.open("bootstrap_timeout=60", bootstrap).unwrap();
    let report = finish(rank);
    assert!(report.ends_with(&format!(": socket {LONG}")), "{report}");
    report.replace("socket", "fabric")
}

#[test]
fn slurm_ranks_meet_through_pmix() {
    assert_rings(&srun("--mpi=pmix"), |rank, _| across_nodes(rank, launcher()));
}

#[test]
fn slurm_ranks_without_pmix_are_told_what_to_use_and_meet_in_a_directory() {
    for mpi in ["pmi2", "none"] {
        assert_rings(&srun(&format!("--mpi={mpi}")), |rank, directory| {
            let refusal = Bootstrap::from_launcher().err().unwrap().to_string();
            assert!(refusal.starts_with("Slurm") && !refusal.contains("MPICH"), "{refusal}");
            assert_has(&refusal, "--mpi=pmix");
            across_nodes(rank, Bootstrap::directory_from_env(directory).unwrap())
        });
    }
}

#[test]
fn concurrent_slurm_steps_keep_apart() {
    let directory = tempdir().unwrap();
    let steps = directory.path().join("steps");
    let script = "for mpi in pmix pmix pmi2 pmi2 none none; do srun -N3 --overlap --mpi=$mpi \"$@\" & done; wait";
    fs::write(&steps, script).unwrap();
    let launch = srun(&format!("sh {}", steps.display())).replace("srun -N3", "salloc -Q -N3");
    let (answers, status) = Launch::under(&launch).run_each(18, name(&directory), |rank, at| {
        let variable = |name| std::env::var(name).unwrap();
        let step = variable("SLURM_STEP_ID");
        // No rank opens until all six steps are running.
        fs::write(format!("{at}/began-{step}"), "").unwrap();
        assert!(eventually(|| (0..6).all(|it| fs::exists(format!("{at}/began-{it}")).unwrap())));
        let bootstrap = Bootstrap::from_launcher().ok().flatten();
        let is_pmix = bootstrap.is_some();
        let bootstrap = bootstrap.unwrap_or_else(|| Bootstrap::directory_from_env(at).unwrap());
        rank.open("bootstrap_timeout=60", bootstrap).unwrap();
        rank.publish("step", step.clone().into_bytes()).unwrap();
        for owner in 0..3 {
            let theirs = rank.fetch(Request::new(owner, "step").min_version(0)).wait().unwrap();
            assert_eq!(*theirs, *step.as_bytes());
        }
        rank.shutdown().unwrap();
        is_pmix
    });
    assert!(status.success() && answers.iter().filter(|&&is_pmix| is_pmix).count() == 6);
}

/// Gives `host` an interface that is up and leads nowhere.
fn dead_end(host: &Process, name: &str, address: &str) {
    on(host, &format!("ip link add {name} type veth peer name {name}-end"));
    on(host, &format!("ip link set {name}-end up"));
    bring_up(host, name, address);
}

fn bring_up(host: &Process, name: &str, address: &str) {
    on(host, &format!("ip address add {address} dev {name}"));
    on(host, &format!("ip link set {name} up"));
}

/// Two network namespaces, joined by `wire` with the given addresses. Each also has a `docker0`
/// with the same address as the other's, and a dead end.
fn two_hosts(wire: [&str; 2], dead: [&str; 2]) -> [Process; 2] {
    let hosts = [new_host(), new_host()];
    on(&hosts[0], &format!("ip link add wire type veth peer name wire netns {}", hosts[1].id()));
    for (at, host) in hosts.iter().enumerate() {
        dead_end(host, "docker0", "172.17.0.1/16");
        dead_end(host, "dead", dead[at]);
        bring_up(host, "wire", wire[at]);
    }
    for host in &hosts {
        assert!(eventually(|| on(host, "ip link").matches("state UP").count() == 5));
    }
    hosts
}

/// Each host's answer to a ring.
fn ring_across(hosts: &[Process; 2], settings: &str) -> [String; 2] {
    let directory = tempdir().unwrap();
    let start = |at: u32| {
        let place = (name(&directory), at, format!("provider=auto {settings}"));
        hosts[at as usize].spawn(place, |host, (directory, rank, settings)| {
            job(host, &settings, Bootstrap::directory(directory, rank, 2))
        })
    };
    [0, 1].map(start).map(Running::finish)
}

#[track_caller]
fn assert_ring_uses_the_wire(hosts: &[Process; 2], settings: &str) {
    let path = if settings.contains("backend=auto") { "socket" } else { "fabric" };
    assert_eq!(
        ring_across(hosts, settings),
        reports().map(|it: String| it.replace("fabric", path))
    );
    for host in hosts {
        host.run(|host| {
            let rails = host.stats().rails;
            let read_on =
                |device| rails.iter().find(|it| it.device == device).map(|it| it.read_bytes);
            assert_eq!([read_on("wire"), read_on("docker0")], [Some(LONG), None]);
        });
    }
}

#[test]
fn hosts_find_the_interface_that_joins_them_past_a_dead_end() {
    // The dead end has the lower subnet, so it is the first rail.
    let hosts = two_hosts(["10.2.0.1/24", "10.2.0.2/24"], ["10.1.0.1/24", "10.1.0.2/24"]);
    assert_ring_uses_the_wire(&hosts, "");
    assert_ring_uses_the_wire(&hosts, "backend=auto");
}

#[test]
fn on_libfabric_routed_hosts_need_a_default_route_or_the_setting() {
    let hosts = two_hosts(["10.2.0.1/24", "10.3.0.1/24"], ["10.4.0.1/24", "10.5.0.1/24"]);
    hosts.iter().for_each(|host| _ = on(host, "ip route add 10.2.0.0/15 dev wire"));
    for answer in ring_across(&hosts, "") {
        assert_has(&answer, "BATCH_TRANSPORT_INTERFACE");
    }
    assert_ring_uses_the_wire(&hosts, "interface=wire");
    hosts.iter().for_each(|host| _ = on(host, "ip route add default dev wire"));
    assert_ring_uses_the_wire(&hosts, "interface=,");
}

#[test]
fn an_automatic_rank_meets_one_that_names_its_network() {
    for (named, path) in [("provider=tcp", "fabric"), ("backend=socket provider=auto", "socket")] {
        let (directory, ranks) = (tempdir().unwrap(), processes::<2>());
        let start = |(at, settings): (u32, &str)| {
            ranks[at as usize].spawn(
                (name(&directory), at, settings.to_owned()),
                |it, (directory, rank, settings)| {
                    job(it, &settings, Bootstrap::directory(directory, rank, 2))
                },
            )
        };
        let answers =
            [(0, named), (1, "backend=auto provider=auto")].map(start).map(Running::finish);
        assert_eq!(answers, reports().map(|it: String| it.replace("fabric", path)));
    }
}

/// Opens both, and has the owner publish 1 MiB that can be shared.
fn pair([owner, reader]: [Process; 2], settings: &str) -> [Process; 2] {
    let [owner, reader] = [owner.opened(0, None, settings), reader.opened(1, None, settings)];
    owner.put_allocated(1, LONG, 1);
    reader.connect(&owner);
    [owner, reader]
}

fn become_nobody(_: &mut Local) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::setuid(65534) }, 0, "this test needs root");
}

#[test]
fn the_host_backend_refuses_another_network_namespace() {
    let (owner, reader) = (Path::Host.rank(0, ""), new_host().opened(1, None, "backend=host"));
    assert_has(&reader.refusal_of(0, owner.address()), "it cannot be reached");
}

#[test]
fn containers_that_share_a_network_but_no_process_ids_share_pages() {
    let ranks = [Launch::new(), Launch::under("unshare --pid --kill-child")].map(Launch::start);
    let [_owner, reader] = pair(ranks, "backend=host");
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("shared {LONG}"));
}

#[test]
fn another_user_goes_over_sockets() {
    let ranks = processes();
    ranks[1].run(become_nobody);
    let [_owner, reader] = pair(ranks, "backend=auto");
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), format!("socket {LONG}"));
}

#[test]
fn each_end_of_a_socket_checks_the_user_of_the_other() {
    // The user changes after the addresses were made, so only the socket can tell.
    for changed in 0..2 {
        let ranks = pair(processes(), "backend=host timeout=1");
        ranks[changed].run(become_nobody);
        ranks[1].run(|reader| {
            let error = reader.request(0, 1).wait().unwrap_err();
            assert_error(&error, &[ErrorKind::PeerLost, ErrorKind::Timeout], 0, 1);
        });
    }
}
