//! What job launchers say in the environment.

use std::path::PathBuf;

use super::{Bootstrap, failure, pmix};
use crate::error::{Error, Result};

struct Launcher {
    name: &'static str,
    /// Set only by this launcher.
    marker: &'static str,
    rank: &'static str,
    ranks: &'static str,
    /// Together they tell this job from others. Each is the same for all ranks, or unset.
    job: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    marker: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    ranks: "WORLD_SIZE",
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};
const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    marker: "OMPI_COMM_WORLD_RANK",
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: "OMPI_COMM_WORLD_SIZE",
    job: &["PMIX_NAMESPACE"],
};
const MPICH: Launcher = Launcher {
    name: "MPICH",
    marker: "PMI_SIZE",
    rank: "PMI_RANK",
    ranks: "PMI_SIZE",
    job: &["PMI_JOBID", "SLURM_JOB_ID"],
};
// A batch script has SLURM_PROCID and SLURM_NTASKS too, but only `srun` starts a step.
const SLURM: Launcher = Launcher {
    name: "Slurm",
    marker: "SLURM_STEP_NUM_TASKS",
    rank: "SLURM_PROCID",
    ranks: "SLURM_STEP_NUM_TASKS",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// Innermost first: a process inherits the variables of the launchers around its own.
const LAUNCHERS: [Launcher; 4] = [TORCHRUN, OPEN_MPI, MPICH, SLURM];

#[derive(Debug, PartialEq)]
struct Place {
    launcher: &'static str,
    rank: u32,
    ranks: u32,
    job: String,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn place(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Place>> {
    let Some(launcher) = LAUNCHERS.iter().find(|launcher| variable(launcher.marker).is_some())
    else {
        return Ok(None);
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
    let job: Vec<_> = launcher.job.iter().filter_map(|name| variable(name)).collect();
    let (rank, ranks) = (number(launcher.rank)?, number(launcher.ranks)?);
    Ok(Some(Place { launcher: launcher.name, rank, ranks, job: job.join(" ") }))
}

impl Bootstrap<'static> {
    /// Like [`directory`](Self::directory), with the rank, the number of ranks and the job's id
    /// from the variables of torchrun, Open MPI, MPICH or Slurm's `srun`. The first of these that
    /// is present counts. Jobs whose ids differ may use one directory at the same time.
    pub fn directory_from_env(path: impl Into<PathBuf>) -> Result<Self> {
        let place = place(variable)?.ok_or_else(|| {
            let markers = LAUNCHERS.map(|launcher| launcher.marker).join(", ");
            failure(format!(
                "no launcher started this process (none of {markers} is set); use torchrun, \
                 mpirun or srun, or give the rank and the number of ranks with the directory"
            ))
        })?;
        Ok(Self::job_directory(path.into(), &place.job, place.rank.into(), place.ranks))
    }

    /// Joins the job of `mpirun` (Open MPI) or `srun --mpi=pmix` through PMIx, with no settings
    /// and no shared file system. The program may initialise MPI before or after.
    ///
    /// Gives `None` if no launcher started this process; a Slurm step of one task without PMIx,
    /// such as an interactive shell, counts as none. A launcher of several ranks that has no PMIx
    /// is an error: use [`directory_from_env`](Self::directory_from_env) or
    /// [`all_gather`](Self::all_gather) there.
    pub fn from_launcher() -> Result<Option<Self>> {
        let place = place(variable)?;
        // Under these two, PMIx variables are those of an outer launcher, which counts differently.
        let inherited = variable(TORCHRUN.marker).is_some()
            || variable("PMI_FD").is_some() && variable(OPEN_MPI.marker).is_none();
        if variable("PMIX_NAMESPACE").is_some() && !inherited {
            return pmix::bootstrap();
        }
        match place {
            None => Ok(None),
            Some(Place { ranks: 1, launcher, .. }) if launcher == SLURM.name => Ok(None),
            Some(Place { ranks: 1, .. }) => Ok(Self::in_process(1).pop().map(Self::from)),
            // MPICH's PMI_FD cannot be shared: replies on it go to whoever reads first, and
            // whoever finalises it closes it for the other.
            Some(Place { launcher, .. }) => Err(failure(format!(
                "{launcher} started this process without PMIx; start it with Open MPI's mpirun or \
                 `srun --mpi=pmix`, meet through MPI (Rust: `Bootstrap::all_gather`; C: \
                 `bt_open_mpi`; Python: `open(comm)`), or meet in a shared directory (Rust: \
                 `Bootstrap::directory_from_env`; C: `bt_open_directory_from_env`; Python: \
                 `Bootstrap.directory`; bench: `--bootstrap-dir`)"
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
        place(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let cases = [
            ("", ("Slurm", 1, 2, "77 3")),
            ("PMI_RANK=5 PMI_SIZE=8", ("MPICH", 5, 8, "77")),
            (
                "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=6 PMIX_NAMESPACE=n",
                ("Open MPI", 4, 6, "n"),
            ),
            ("TORCHELASTIC_RUN_ID=t RANK=9 WORLD_SIZE=16 PMI_SIZE=2", ("torchrun", 9, 16, "t")),
        ];
        for (inner, (launcher, rank, ranks, job)) in cases {
            let found = place_in(&format!("{inner} {STEP}")).unwrap();
            assert_eq!(found, Some(Place { launcher, rank, ranks, job: job.into() }));
        }
    }

    #[test]
    fn a_batch_script_is_not_a_launcher() {
        assert_eq!(place_in("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=77").unwrap(), None);
    }

    #[test]
    fn a_bad_variable_is_named() {
        assert!(place_in("PMI_SIZE=2 PMI_RANK=x").unwrap_err().message().contains("PMI_RANK"));
    }
}
