//! Which of the processes in a directory belong to this rank's job.

use crate::bootstrap::family::Lineage;
use crate::bootstrap::launcher::{Place, variable};

pub(super) struct Job {
    /// Ranks see only the files that were written under the same id.
    pub id: String,
    /// Whether every process with this id is a member.
    pub by_id: bool,
    /// Whether the relatives among the processes with this id are members.
    pub by_family: bool,
    pub lineage: Lineage,
}

impl Job {
    /// `launched` is the launcher's word if the rank came from there, and not from the program.
    pub fn identify(name: Option<&str>, launched: Option<&Place>, rank: u32, ranks: u32) -> Self {
        let name = name.map(|name| name.trim().to_owned());
        let name = name.or_else(|| variable("BATCH_TRANSPORT_JOB"));
        let launcher = match launched {
            Some(place) => Some(place.clone()),
            // A name can gather ranks that several launchers have started.
            None if name.is_some() => None,
            None => Place::current(),
        };
        let launcher = launcher.filter(|place| place.job.is_some());
        let id = format!("{name:?} {:?}", launcher.as_ref().and_then(|place| place.job.as_ref()));
        let lineage = Lineage::current(launcher.as_ref().map_or(0, |place| place.rank));
        if name.is_some() || launched.is_some() && launcher.is_some() {
            return Self { id, by_id: true, by_family: false, lineage };
        }
        // A launcher's job may hold several of the program's, so its id is enough only for ranks
        // that are numbered as it numbered them. Even those may be about to start their own.
        let by_id = launcher.is_some_and(|place| {
            (place.rank, place.ranks) == (rank, ranks) && place.is_held_alone()
        });
        Self { id, by_id, by_family: true, lineage }
    }

    /// What to add to the error for a rank that did not come, since it may have been kept out.
    pub fn advice(&self) -> &'static str {
        if self.by_family {
            ". This job has no name, so it takes only a parent, child or sibling process on this \
             host, or all of one launcher's ranks under the launcher's numbers; to join others, \
             give every rank the same name with `job` or BATCH_TRANSPORT_JOB"
        } else {
            ". Ranks meet only if they agree on the job's name and on the launcher's id for it"
        }
    }
}
