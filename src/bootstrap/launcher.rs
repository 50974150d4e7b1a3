//! What job launchers say in the environment.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::family::parent_of;
use super::process::{Process, namespace};
use super::{Bootstrap, failure, pmix};
use crate::error::{Error, Result};

/// Gives the value of a variable, if it is set.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Launcher {
    name: &'static str,
    /// Set only by this launcher.
    marker: &'static str,
    rank: &'static str,
    ranks: &'static str,
    /// Text that is the same for all ranks on all hosts, and differs between jobs.
    job: fn(Variables<'_>) -> Option<String>,
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    marker: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    ranks: "WORLD_SIZE",
    job: torchrun_job,
};
const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    marker: "OMPI_COMM_WORLD_RANK",
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: "OMPI_COMM_WORLD_SIZE",
    // Before Open MPI 5 the namespace has only 16 bits of its own, and the second is random.
    job: |variables| {
        values(variables, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"])
    },
};
const MPICH: Launcher = Launcher {
    name: "MPICH",
    marker: "PMI_SIZE",
    rank: "PMI_RANK",
    ranks: "PMI_SIZE",
    job: pmi_job,
};
static SLURM_PMI: Launcher = Launcher { name: "Slurm's `srun --mpi=pmi2`", ..MPICH };
static OTHER_PMI: Launcher = Launcher { name: "a launcher that speaks PMI", ..MPICH };
// A batch script has SLURM_PROCID and SLURM_NTASKS too, but only `srun` starts a step.
const SLURM: Launcher = Launcher {
    name: "Slurm",
    marker: "SLURM_STEP_NUM_TASKS",
    rank: "SLURM_PROCID",
    ranks: "SLURM_STEP_NUM_TASKS",
    job: slurm_step,
};

/// Innermost first: a process inherits the variables of the launchers around its own.
static LAUNCHERS: [Launcher; 4] = [TORCHRUN, OPEN_MPI, MPICH, SLURM];

/// Those of the named variables that are set, or `None` if none is.
fn values(variables: Variables<'_>, names: &[&str]) -> Option<String> {
    let pairs = names.iter().filter_map(|name| Some(format!("{name}={} ", variables(name)?)));
    Some(pairs.collect::<String>()).filter(|text| !text.is_empty())
}

fn slurm_step(variables: Variables<'_>) -> Option<String> {
    variables("SLURM_STEP_ID")?;
    values(variables, &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"])
}

/// The run id is often "none", but only one job at a time can listen at the master's address.
fn torchrun_job(variables: Variables<'_>) -> Option<String> {
    let mut job = values(variables, &["TORCHELASTIC_RUN_ID", "MASTER_PORT"])?;
    job += &variables("MASTER_ADDR").map(|host| unambiguous(&host)).unwrap_or_default();
    // A lone agent has a new folder for each attempt, with one below it for each rank. With more
    // agents nothing names the attempt, since each counts only the restarts that it caused. But
    // each ends its ranks before the next attempt's can start.
    if variables("GROUP_WORLD_SIZE").is_some_and(|agents| agents == "1")
        && let Some(file) = variables("TORCHELASTIC_ERROR_FILE")
        && let Some(attempt) = Path::new(&file).ancestors().nth(2)
    {
        job += &format!(" {attempt:?}");
    }
    Some(job)
}

/// Many launchers set MPICH's variables: its own hydra, Intel's, Slurm, Cray's PALS and Flux.
fn pmi_job(variables: Variables<'_>) -> Option<String> {
    // These mark a hydra. Any other id is then that of an allocation around it.
    if variables("MPI_LOCALNRANKS").is_some() && variables("PMI_FD").is_some() {
        return hydra_job().or_else(|| values(variables, &["I_MPI_HYDRA_UUID"]));
    }
    // On a Cray, PMI_JOBID is the same for all steps of an allocation.
    let own = values(variables, &["PALS_APID", "FLUX_JOB_ID", "PMI_JOBID"]);
    [own, slurm_step(variables)].into_iter().flatten().reduce(|own, step| own + &step)
}

/// Hydra puts no id in the environment. But on each host the ranks descend from a proxy, whose
/// arguments say where this job's `mpiexec` listens.
fn hydra_job() -> Option<String> {
    let proxy = Process::current().ok()?.ancestors().find(|it| it.name == "hydra_pmi_proxy")?;
    let arguments = proxy.arguments();
    let option = |name| arguments.iter().skip_while(|&argument| argument != name).nth(1);
    let (host, port) = option("--control-port")?.rsplit_once(':')?;
    Some(format!("{}:{port} {:?}", unambiguous(host), option("--pgid")))
}

/// A host's name or address. Loopback is a different place on each host, so it gets the host's id.
fn unambiguous(host: &str) -> String {
    let is_loopback = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    if host.starts_with("localhost") || host.parse().is_ok_and(is_loopback) {
        return format!("loopback of {:?}", namespace("net").ok());
    }
    host.into()
}

/// What a launcher has told this process, or an ancestor of it.
#[derive(Clone)]
pub(super) struct Place {
    launcher: &'static Launcher,
    pub rank: u32,
    pub ranks: u32,
    pub job: Option<String>,
}

impl Place {
    /// `None` also if the variables make no sense, for callers that do not depend on them.
    pub fn current() -> Option<Self> {
        place(&variable).ok().flatten()
    }

    /// Whether this process alone stands for the launcher's rank. It does not if a parent or a
    /// sibling runs the same program as that rank, since they may be a job of their own.
    pub fn is_held_alone(&self) -> bool {
        let Ok(me) = Process::current() else { return true };
        let Launcher { marker, rank, ranks, .. } = self.launcher;
        let pairs = [marker, rank, ranks]
            .map(|name| format!("{name}={}", variable(name).unwrap_or_default()));
        let has_this_place = |process: &Process| {
            let environment = process.environment();
            pairs.iter().all(|pair| environment.contains(pair))
        };
        let Some(parent) = parent_of(&me).filter(has_this_place) else { return true };
        let is_relative = |other: &Process| {
            other.pid == parent.pid || parent_of(other).is_some_and(|it| it.pid == parent.pid)
        };
        let executable = me.executable();
        !Process::all()
            .filter(|other| other.pid != me.pid && other.executable() == executable)
            .any(|other| is_relative(&other) && has_this_place(&other))
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn place(variable: Variables<'_>) -> Result<Option<Place>> {
    let Some(launcher) = LAUNCHERS.iter().find(|launcher| variable(launcher.marker).is_some())
    else {
        return Ok(None);
    };
    // `srun --mpi=pmi2` sets MPICH's variables, and so do others. Only hydra sets this one.
    let launcher = match variable("MPI_LOCALNRANKS") {
        None if launcher.name == MPICH.name => {
            let is_step =
                variable(SLURM.marker).is_some() && variable(SLURM.rank) == variable(MPICH.rank);
            if is_step { &SLURM_PMI } else { &OTHER_PMI }
        }
        _ => launcher,
    };
    let number = |name| {
        let text = variable(name).unwrap_or_default();
        text.parse().map_err(|_| {
            Error::invalid(format!(
                "under {}, {name} must be a number, not {text:?}",
                launcher.name
            ))
        })
    };
    let (rank, ranks) = (number(launcher.rank)?, number(launcher.ranks)?);
    Ok(Some(Place { launcher, rank, ranks, job: (launcher.job)(variable) }))
}

impl Bootstrap<'static> {
    /// Like [`directory`](Self::directory), with the rank, the number of ranks and the job's id
    /// from the variables of torchrun, Open MPI, MPICH or Slurm's `srun`. The first of these that
    /// is present counts. Any number of jobs may use one directory at the same time.
    pub fn directory_from_env(path: impl Into<PathBuf>) -> Result<Self> {
        let place = place(&variable)?.ok_or_else(|| {
            let markers = LAUNCHERS.each_ref().map(|launcher| launcher.marker).join(", ");
            failure(format!(
                "no launcher started this process (none of {markers} is set); use torchrun, \
                 mpirun or srun, or give the rank and the number of ranks with the directory"
            ))
        })?;
        Ok(Self::launched_directory(path.into(), place))
    }

    /// Joins the job of `mpirun` (Open MPI) or `srun --mpi=pmix` through PMIx, with no settings
    /// and no shared file system. The program may initialise MPI before or after.
    ///
    /// Gives `None` if no launcher started this process; a Slurm step of one task without PMIx,
    /// such as an interactive shell, counts as none. A launcher of several ranks that has no PMIx
    /// is an error: use [`directory_from_env`](Self::directory_from_env) or
    /// [`all_gather`](Self::all_gather) there.
    pub fn from_launcher() -> Result<Option<Self>> {
        let place = place(&variable)?;
        // Under these two, PMIx variables are those of an outer launcher, which counts differently.
        let inherited = variable(TORCHRUN.marker).is_some()
            || variable("PMI_FD").is_some() && variable(OPEN_MPI.marker).is_none();
        if variable("PMIX_NAMESPACE").is_some() && !inherited {
            return pmix::bootstrap();
        }
        match place {
            None => Ok(None),
            Some(Place { ranks: 1, launcher, .. }) if launcher.name == SLURM.name => Ok(None),
            Some(Place { ranks: 1, .. }) => Ok(Self::in_process(1).pop().map(Self::from)),
            // MPICH's PMI_FD cannot be shared: replies on it go to whoever reads first, and
            // whoever finalises it closes it for the other.
            Some(Place { launcher, .. }) => Err(failure(format!(
                "{} started this process without PMIx; start it with Open MPI's mpirun or \
                 `srun --mpi=pmix`, meet through MPI (Rust: `Bootstrap::all_gather`; C: \
                 `bt_open_mpi`; Python: `open(comm)`), or meet in a shared directory (Rust: \
                 `Bootstrap::directory_from_env`; C: `bt_open_directory_from_env`; Python: \
                 `Bootstrap.directory`; bench: `--bootstrap-dir`)",
                launcher.name
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=3";

    fn place_in(environment: &str) -> Result<Option<Place>> {
        let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
        place(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    fn job_in(environment: &str) -> Option<String> {
        place_in(environment).unwrap().unwrap().job
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let cases = [
            ("", ("Slurm", 1, 2)),
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=8", ("MPICH", 5, 8)),
            ("PMI_RANK=5 PMI_SIZE=8", (OTHER_PMI.name, 5, 8)),
            ("PMI_RANK=1 PMI_SIZE=2", (SLURM_PMI.name, 1, 2)),
            ("OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=6", ("Open MPI", 4, 6)),
            ("TORCHELASTIC_RUN_ID=t RANK=9 WORLD_SIZE=16 PMI_SIZE=2", ("torchrun", 9, 16)),
        ];
        for (inner, expected) in cases {
            let found = place_in(&format!("{inner} {STEP}")).unwrap().unwrap();
            assert_eq!((found.launcher.name, found.rank, found.ranks), expected);
        }
    }

    #[test]
    fn jobs_that_differ_in_one_variable_have_different_ids() {
        let torchrun = "TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=2";
        let lone_agent = format!("{torchrun} GROUP_WORLD_SIZE=1");
        let pmi = "PMI_RANK=0 PMI_SIZE=2 PMI_JOBID=77 SLURM_JOB_ID=77";
        let open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=1";
        for (shared, differing) in [
            (torchrun, "MASTER_ADDR=node#"),
            (torchrun, "MASTER_PORT=#"),
            (&lone_agent, "TORCHELASTIC_ERROR_FILE=/tmp/none_x/attempt_#/0/error.json"),
            (pmi, "SLURM_STEP_ID=#"),
            (pmi, "PALS_APID=77.#"),
            (open_mpi, "OMPI_MCA_orte_precondition_transports=#"),
            (STEP, "SLURM_CLUSTER_NAME=#"),
        ] {
            let job = |digit| job_in(&format!("{shared} {}", differing.replace('#', digit)));
            assert_ne!(job("1").unwrap(), job("2").unwrap(), "{differing}");
        }
    }

    #[test]
    fn torchruns_agents_agree_on_the_id_whatever_restarts_each_has_counted() {
        let job = |agent| {
            job_in(&format!(
                "TORCHELASTIC_RUN_ID=none RANK={agent} WORLD_SIZE=2 GROUP_WORLD_SIZE=2 \
                 TORCHELASTIC_RESTART_COUNT={agent} TORCHELASTIC_ERROR_FILE=/{agent}/0/error.json"
            ))
        };
        assert_eq!(job(0), job(1));
    }

    #[test]
    fn a_hydra_whose_proxy_is_hidden_does_not_take_the_id_of_the_step_around_it() {
        let hydra = "PMI_RANK=0 PMI_SIZE=2 PMI_FD=6 MPI_LOCALNRANKS=2";
        assert_eq!(job_in(&format!("{hydra} {STEP}")), None);
    }

    #[test]
    fn a_batch_script_is_not_a_launcher() {
        assert!(place_in("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=77").unwrap().is_none());
    }

    #[test]
    fn a_bad_variable_is_named() {
        assert!(place_in("PMI_SIZE=2 PMI_RANK=x").err().unwrap().message().contains("PMI_RANK"));
    }
}
