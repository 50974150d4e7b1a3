//! The test's handle on a child process.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::marker::PhantomData;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use batch_transport::{Address, Bootstrap, ErrorKind, Rank, Stats};
use rustix::process::{Pid, Signal, kill_process};

use super::remote::{self, Wire};
use super::{HUNG, Local, MIB, eventually, os};

/// How to start a child.
pub struct Launch(Command);

impl Launch {
    pub fn new() -> Self {
        Self(Command::new(std::env::current_exe().unwrap()))
    }

    /// Through a command, such as `unshare --net` or `mpirun`.
    pub fn under(wrapper: &str) -> Self {
        let mut words = wrapper.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(std::env::current_exe().unwrap());
        Self(command)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn directory(mut self, path: impl AsRef<std::path::Path>) -> Self {
        self.0.current_dir(path);
        self
    }

    pub fn start(self) -> Process {
        self.start_with("")
    }

    /// Has each child that the command starts run `function` and exit. Gives the first `count`
    /// results, and how the command ended.
    #[track_caller]
    pub fn run_each<A: Wire, R: Wire>(
        self,
        count: usize,
        argument: A,
        function: fn(&mut Local, A) -> R,
    ) -> (Vec<R>, ExitStatus) {
        let mut job = self.start_with(&remote::call(function, argument));
        let results = (0..count).map(|_| Running(&job, PhantomData).finish()).collect();
        // MPICH's launcher fails if its input ends just as its ranks do.
        job.until_ended();
        (results, job.exit())
    }

    fn start_with(mut self, call: &str) -> Process {
        let command = self.0.env(remote::CALL, call).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let mut answers =
                lines.filter_map(|line| Some(line.split_once(remote::ANSWER)?.1.to_owned()));
            answers.try_for_each(|answer| sender.send(answer))
        });
        Process { child, answers, rank: 0, address: None, patience: HUNG * 2 }
    }
}

/// A child, which is killed when this is dropped or the thread that started it ends.
pub struct Process {
    child: Child,
    answers: Receiver<String>,
    pub rank: u32,
    address: Option<Address>,
    /// How long a call may take.
    pub patience: Duration,
}

/// A call that is running in a child.
#[must_use]
pub struct Running<'a, R>(&'a Process, PhantomData<R>);

impl<R: Wire> Running<'_, R> {
    #[track_caller]
    pub fn finish(self) -> R {
        let Process { answers, rank, patience, .. } = self.0;
        match answers.recv_timeout(*patience).map(|line| remote::answer(&line)) {
            Ok(Ok(result)) => result,
            Ok(Err(panic)) => panic!("rank {rank} {panic}"),
            Err(RecvTimeoutError::Timeout) => panic!("rank {rank} has hung"),
            Err(RecvTimeoutError::Disconnected) => panic!("rank {rank} has died"),
        }
    }
}

/// Calls.
impl Process {
    /// Starts `function` in the child.
    #[track_caller]
    pub fn spawn<A: Wire, R: Wire>(
        &self,
        argument: A,
        function: fn(&mut Local, A) -> R,
    ) -> Running<'_, R> {
        let line = remote::call(function, argument) + "\n";
        let sent = self.child.stdin.as_ref().unwrap().write_all(line.as_bytes());
        assert!(sent.is_ok(), "rank {} has died", self.rank);
        Running(self, PhantomData)
    }

    /// Runs `function` in the child. It can capture nothing, so it takes an argument.
    #[track_caller]
    pub fn run_with<A: Wire, R: Wire>(&self, argument: A, function: fn(&mut Local, A) -> R) -> R {
        self.spawn(argument, function).finish()
    }

    #[track_caller]
    pub fn run<R: Wire>(&self, function: fn(&mut Local) -> R) -> R {
        self.run_with(function, |local, function| function(local))
    }
}

/// What tests often ask of a rank.
impl Process {
    #[track_caller]
    pub fn opened(mut self, rank: u32, ranks: Option<u32>, settings: &str) -> Self {
        self.rank = rank;
        self.address = Some(self.start_opening(ranks, settings).finish().parse().unwrap());
        self
    }

    /// Opens `ranks` as one job, and gives each the addresses of all.
    #[track_caller]
    pub fn open_job(ranks: &mut [Self], settings: &str) {
        ranks.iter_mut().zip(0..).for_each(|(process, rank)| process.rank = rank);
        // All at once, since loading libfabric takes a third of a second.
        let count = Some(ranks.len() as u32);
        let opening = Vec::from_iter(ranks.iter().map(|it| it.start_opening(count, settings)));
        let addresses = Vec::from_iter(opening.into_iter().map(Running::finish));
        for (process, address) in ranks.iter_mut().zip(addresses) {
            process.address = Some(address.parse().unwrap());
        }
        ranks.iter().for_each(|from| ranks.iter().for_each(|to| from.connect(to)));
    }

    /// The call gives the rank's address.
    #[track_caller]
    fn start_opening(&self, ranks: Option<u32>, settings: &str) -> Running<'_, String> {
        self.spawn((self.rank, ranks, settings.to_owned()), |local, place| {
            let bootstrap = match place {
                (rank, Some(ranks), _) => Bootstrap::manual_in_job(rank, ranks),
                (rank, None, _) => Bootstrap::manual(rank),
            };
            local.open(&place.2, bootstrap).unwrap();
            local.address().to_string()
        })
    }

    pub fn address(&self) -> &Address {
        self.address.as_ref().expect("the rank is open")
    }

    /// The port of the last rail, if the address ends with an IPv4 socket address and a checksum.
    pub fn port(&self) -> Option<u16> {
        match *self.address().as_bytes().last_chunk::<21>()? {
            [16, 2, 0, high, low, ..] => Some(u16::from_be_bytes([high, low])),
            [.., 0xff, 0xff, _, _, _, _, low, high, _, _, _, _, _, _] => {
                Some(u16::from_be_bytes([high, low]))
            }
            _ => None,
        }
    }

    #[track_caller]
    pub fn connect(&self, to: &Self) {
        self.connect_to(to.rank, to.address());
    }

    #[track_caller]
    pub fn connect_to(&self, rank: u32, address: &Address) {
        self.run_with((rank, address.to_string()), |local, (rank, address)| {
            local.connect(Rank(rank), &address.parse().unwrap()).unwrap();
        });
    }

    /// Asserts that `address` is refused as incompatible, and gives the message.
    #[track_caller]
    pub fn refusal_of(&self, rank: u32, address: &Address) -> String {
        self.run_with((rank, address.to_string()), |local, (rank, address)| {
            let error = local.connect(Rank(rank), &address.parse().unwrap()).unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Incompatible, Some(Rank(rank))));
            error.to_string()
        })
    }

    /// Has `owner` answer once, which makes the connection. A short timeout may take a few tries.
    #[track_caller]
    pub fn meet(&self, owner: &Self) {
        self.run_with(owner.rank, |local, owner| {
            let ask = || local.size_of(owner, "no such key").unwrap_err().kind();
            assert!(eventually(|| ask() == ErrorKind::NotFound), "rank {owner} does not answer");
        });
    }

    /// See [`Local::put`].
    #[track_caller]
    pub fn put(&self, key: u64, len: u64, seed: u64) {
        self.run_with((key, len, seed), |local, (key, len, seed)| local.put(key, len, seed));
    }

    /// See [`Local::put_allocated`].
    #[track_caller]
    pub fn put_allocated(&self, key: u64, len: u64, seed: u64) {
        self.run_with((key, len, seed), |it, (key, len, seed)| it.put_allocated(key, len, seed));
    }

    /// See [`Local::expect`].
    #[track_caller]
    pub fn expect(&self, owner: &Self, key: u64, len: u64, seed: u64) {
        self.run_with((owner.rank, key, len, seed), |local, (owner, key, len, seed)| {
            local.expect(owner, key, len, seed);
        });
    }

    /// Starts a fetch, which [`Local::finish`] waits for.
    #[track_caller]
    pub fn start_fetch(&self, owner: &Self, key: u64) {
        self.run_with((owner.rank, key), |local, (owner, key)| {
            let fetch = local.request(owner, key);
            local.fetches.push(fetch);
        });
    }

    /// Waits for the latest fetch, and checks its bytes.
    #[track_caller]
    pub fn finish_fetch(&self, len: u64, seed: u64) {
        self.run_with((len, seed), |local, (len, seed)| {
            let batch = local.finish().unwrap();
            local.check(&batch, len, seed);
        });
    }

    #[track_caller]
    pub fn stats(&self, figure: fn(&Stats) -> u64) -> u64 {
        self.run_with(figure, |local, figure| figure(&local.stats()))
    }

    /// See [`Local::paths`].
    #[track_caller]
    pub fn paths(&self) -> String {
        self.run(|local| local.paths())
    }

    /// The bytes that reads have brought on each rail.
    #[track_caller]
    pub fn rail_bytes(&self) -> Vec<u64> {
        self.run(|local| local.stats().rails.iter().map(|rail| rail.read_bytes).collect())
    }

    /// Fetches from `owner`, under a key of its own, until `rail` has carried some of it. A rail
    /// takes no reads until its connection is made.
    #[track_caller]
    pub fn until_rail_is_used(&self, owner: &Self, rail: usize) {
        owner.put(u64::MAX, 4 * MIB, 1);
        let before = self.rail_bytes()[rail];
        let is_used = eventually(|| {
            self.expect(owner, u64::MAX, 4 * MIB, 1);
            self.rail_bytes()[rail] > before
        });
        assert!(is_used, "rail {rail} carries nothing");
    }

    /// Waits until `holds` for the rank's statistics and `figure`.
    #[track_caller]
    pub fn until(&self, figure: u64, holds: fn(&Stats, u64) -> bool) {
        self.run_with((figure, holds), |local, (figure, holds)| {
            let held = eventually(|| holds(&local.stats(), figure));
            assert!(held, "the wait did not end: {:?}", local.stats());
        });
    }

    /// Waits until the rank has no fetch, pin or held memory.
    #[track_caller]
    pub fn until_clean(&self) {
        self.until(0, |stats, _| stats.in_flight + stats.total.pins + stats.total.held_bytes == 0);
    }
}

/// The process itself.
impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns when every thread has stopped.
    #[track_caller]
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        assert!(eventually(|| os::all_threads_are(self.id(), 'T')), "it does not stop");
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Returns when it has done all that it can for now.
    #[track_caller]
    pub fn until_asleep(&self) {
        self.stats(|_| 0);
        assert!(eventually(|| os::all_threads_are(self.id(), 'S')), "it does not sleep");
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(self) {}

    /// Has the child call `exit`, with whatever it has open.
    #[track_caller]
    pub fn exit(mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        self.until_ended();
        self.child.wait().unwrap()
    }

    #[track_caller]
    fn until_ended(&mut self) {
        assert!(eventually(|| self.child.try_wait().unwrap().is_some()), "it does not exit");
    }

    /// A figure of /proc/PID/status, such as `VmRSS`, in bytes.
    pub fn memory(&self, figure: &str) -> u64 {
        os::memory(self.id(), figure)
    }

    /// By how much the peak of resident memory during `work` is above its level before.
    pub fn peak_growth(&self, work: impl FnOnce()) -> u64 {
        std::fs::write(format!("/proc/{}/clear_refs", self.id()), "5").unwrap();
        let before = self.memory("VmRSS");
        work();
        self.memory("VmHWM").saturating_sub(before)
    }

    /// A file of /proc/PID.
    pub fn proc(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.id())).unwrap()
    }

    pub fn descriptors(&self) -> u64 {
        os::descriptors(self.id()).len() as u64
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `exit` takes the input, and leaves the status for the test to judge.
        let ended = self.child.try_wait().unwrap().filter(|_| self.child.stdin.is_some());
        let crash = ended.filter(|status| !status.success());
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if let Some(status) = crash {
            eprintln!("rank {} ended with {status}", self.rank);
            assert!(std::thread::panicking(), "rank {} crashed", self.rank);
        }
    }
}
