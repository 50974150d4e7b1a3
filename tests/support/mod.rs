//! Ranks as real processes, which a test scripts, stops and kills.
//!
//! A [`Process`] is this test binary started again. The test sends it closures to run on its
//! [`Local`] state, and a panic in one fails the test.

// Each test binary uses its own part of this module.
#![allow(dead_code, unused_imports)]

pub mod efa;
mod local;
pub mod os;
mod process;
mod remote;

use std::time::{Duration, Instant};

pub use local::{Local, assert_error};
pub use process::{Launch, Process, Running};
pub use remote::LOGGED;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The shortest batch that ranks on one host map.
pub const LONG: u64 = 2 * MIB;

/// More than a connection's socket buffers hold, so that a read of it can be left half done.
pub const BIG: u64 = 24 * MIB;

/// Anything that takes this long has hung, however loaded the machine is.
pub const HUNG: Duration = Duration::from_secs(45);

/// The provider under test.
pub fn provider() -> String {
    std::env::var("BT_TEST_PROVIDER").unwrap_or_else(|_| "tcp".into())
}

/// How the ranks of a test reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Through the provider under test.
    Fabric,
    /// Through the socket backend.
    Socket,
    /// Through the host backend.
    Host,
}

impl Path {
    /// `more`, after the settings that choose this path.
    pub fn settings(self, more: &str) -> String {
        match self {
            Self::Fabric => format!("backend=fabric provider={} {more}", provider()),
            Self::Socket => format!("backend=socket {more}"),
            Self::Host => format!("backend=host {more}"),
        }
    }

    /// Starts a rank that knows no other. `settings` are `name=value`, separated by spaces.
    pub fn rank(self, rank: u32, settings: &str) -> Process {
        Launch::new().start().opened(rank, None, &self.settings(settings))
    }

    /// Starts a job whose ranks have each other's addresses, and have not yet used them.
    pub fn job<const N: usize>(self, settings: &str) -> [Process; N] {
        let mut ranks = processes::<N>();
        Process::open_job(&mut ranks, &self.settings(settings));
        ranks
    }

    /// Whether a read moves only while its owner runs.
    pub fn owner_serves_reads(self) -> bool {
        self != Self::Fabric || provider().starts_with("tcp") || self.emulates_reads()
    }

    /// Whether this is efa on devices without RDMA read.
    pub fn emulates_reads(self) -> bool {
        self == Self::Fabric && provider() == "efa" && efa::lacks_reads()
    }

    /// Starts `reader`'s fetch of `key`, a batch of at least [`BIG`] bytes. Returns with the
    /// reader running, the owner stopped, and the first bytes landed.
    ///
    /// The two take turns to run, so the outcome does not depend on the scheduler. Where reads
    /// are one-sided, nothing keeps the fetch from finishing afterwards.
    pub fn stall_mid_read(self, owner: &Process, reader: &Process, key: u64) {
        let reads = reader.stats(|stats| stats.total.reads);
        let had_lane = reader.run_with(owner.rank, |reader, owner| {
            reader.stats().peers.get(&owner.into()).is_some_and(|peer| peer.reads > 0)
        });
        pause_after_reply(owner, reader, key);
        let readers_turn = || {
            owner.stop();
            reader.resume();
        };
        let owners_turn = || {
            reader.stop();
            owner.resume();
            match self.emulates_reads() {
                // It polls for as long as the pin lasts.
                true => owner.run(|_| std::thread::sleep(Duration::from_millis(30))),
                false => owner.until_asleep(),
            }
        };
        readers_turn();
        // If the turns took longer than the lease, the reader first needs a renewal.
        let has_posted = eventually(|| {
            let has_posted = reader.run_with(reads, |reader, reads| {
                within(Duration::from_millis(500), || reader.stats().total.reads > reads)
            });
            if !has_posted {
                owners_turn();
                readers_turn();
            }
            has_posted
        });
        assert!(has_posted, "the reader posts no read");
        // A new lane takes a turn of each for its handshake.
        let turns = if self == Self::Fabric || had_lane { 1 } else { 2 };
        for _ in (0..turns).filter(|_| self.owner_serves_reads()) {
            owners_turn();
            readers_turn();
            reader.until_asleep();
        }
    }

    /// Like [`stall_mid_read`](Self::stall_mid_read), but with the reader stopped and the owner
    /// running. With shm and efa's device reads, the whole fetch could finish before the reader
    /// stops, so no read has been posted yet.
    pub fn pause_mid_read(self, owner: &Process, reader: &Process, key: u64) {
        if !self.owner_serves_reads() && matches!(&*provider(), "shm" | "efa") {
            return pause_after_reply(owner, reader, key);
        }
        self.stall_mid_read(owner, reader, key);
        reader.stop();
        owner.resume();
    }
}

/// Starts `reader`'s fetch of `key`. Returns with the reader stopped before it has seen the reply,
/// and the owner running.
pub fn pause_after_reply(owner: &Process, reader: &Process, key: u64) {
    reader.meet(owner);
    let pins = owner.stats(|stats| stats.total.pins);
    owner.stop();
    reader.start_fetch(owner, key);
    reader.stop();
    owner.resume();
    owner.until(pins, |stats, pins| stats.total.pins > pins);
}

/// Has `ranks` call `shutdown` together.
pub fn shut_down<'a>(ranks: impl IntoIterator<Item = &'a Process>) {
    let closing = ranks.into_iter().map(|rank| rank.spawn((), |rank, ()| rank.shutdown().unwrap()));
    closing.collect::<Vec<_>>().into_iter().for_each(Running::finish);
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

/// Children that have opened nothing yet.
pub fn processes<const N: usize>() -> [Process; N] {
    std::array::from_fn(|_| Launch::new().start())
}

/// A process in a network namespace of its own, which has only loopback and goes with it.
pub fn new_host() -> Process {
    let host = Launch::under("unshare --net").start();
    // Its first answer shows that it has left our namespace.
    host.run(|_| _ = os::run("ip link set lo up"));
    host
}

/// Runs `command` in the network namespace of `host`.
#[track_caller]
pub fn on(host: &Process, command: &str) -> String {
    os::run(&format!("nsenter --target {} --net {command}", host.id()))
}

/// Waits until `holds`, and says whether that happened before it counted as a hang.
pub fn eventually(holds: impl FnMut() -> bool) -> bool {
    within(HUNG, holds)
}

fn within(time: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > time {
            return false;
        }
        std::thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
    }
    true
}

/// Makes the tests `NAME::fabric`, `NAME::socket` and `NAME::host` of each function that takes a
/// [`Path`], or those that are listed.
#[macro_export]
macro_rules! on_paths {
    ($($name:ident),* $(,)?) => {
        $crate::on_paths!([fabric Fabric, socket Socket, host Host] $($name),*);
    };
    ($paths:tt $($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::path_tests!($name $paths);
        }
    )*};
}

/// One function's part of [`on_paths`].
#[macro_export]
macro_rules! path_tests {
    ($name:ident [$($test:ident $path:ident),*]) => {$(
        #[test]
        fn $test() {
            super::$name(super::Path::$path);
        }
    )*};
}
