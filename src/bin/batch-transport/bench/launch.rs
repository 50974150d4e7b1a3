//! Running a benchmark's ranks as copies of this process.

use std::env;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use batch_transport::{Bootstrap, Config};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;

use crate::process;
use crate::terminal::Result;

/// How a parent tells its child who it is.
const RANK: &str = "BT_BENCH_RANK";
const PARENT: &str = "BT_BENCH_PARENT";
const FOLDER: &str = "BT_BENCH_FOLDER";

/// A rank that [`run_ranks`] started.
pub struct OwnRank {
    rank: u32,
    folder: PathBuf,
}

impl OwnRank {
    /// If this process is one, has it die with its parent.
    pub fn current() -> Result<Option<Self>> {
        let Some(folder) = env::var_os(FOLDER) else { return Ok(None) };
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid().map(|pid| pid.as_raw_nonzero()) != Some(env::var(PARENT)?.parse()?) {
            return Err("the process that started this rank has gone".into());
        }
        Ok(Some(Self { rank: env::var(RANK)?.parse()?, folder: folder.into() }))
    }

    /// Binds this rank to one of the allowed cores, as a launcher would. It does nothing unless each
    /// of `ranks` can have its own.
    pub fn bind_to_core(&self, ranks: u32, config: &mut Config) -> Result {
        let allowed = sched_getaffinity(None)?;
        let core =
            (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(self.rank as usize);
        if let Some(core) = core.filter(|_| allowed.count() >= ranks) {
            let mut only = CpuSet::new();
            only.set(core);
            sched_setaffinity(None, &only)?;
            if config.cpus == "auto" {
                config.cpus = "inherit".into();
            }
        }
        Ok(())
    }

    pub fn bootstrap(&self, ranks: u32) -> Bootstrap<'static> {
        // The folder is this run's own, so any name will do.
        Bootstrap::directory(self.folder.clone(), self.rank, ranks).job("bench")
    }
}

struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // All are killed before any is awaited, so that none lives to report the others' loss.
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// Runs this command once for each rank. The first failure, or a signal, ends them all.
pub fn run_ranks(ranks: u32) -> Result {
    let mut signals = Signals::new([process::ending_signals(), vec![SIGCHLD]].concat())?;
    let folder = tempfile::Builder::new().prefix("batch-transport-").tempdir()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).stdin(Stdio::null());
    command.env(FOLDER, folder.path()).env(PARENT, std::process::id().to_string());
    let mut children = Children(Vec::new());
    for rank in 0..ranks {
        let child = command.env(RANK, rank.to_string()).spawn();
        children.0.push(child.map_err(|error| format!("cannot start rank {rank}: {error}"))?);
    }

    for signal in &mut signals {
        if signal != SIGCHLD {
            drop((children, folder));
            return Ok(signal_hook::low_level::emulate_default_handler(signal)?);
        }
        let mut running = false;
        for (rank, child) in children.0.iter_mut().enumerate() {
            match child.try_wait()? {
                Some(status) if status.success() => {}
                Some(status) => return Err(format!("rank {rank} failed ({status})").into()),
                None => running = true,
            }
        }
        if !running {
            break;
        }
    }
    Ok(())
}
