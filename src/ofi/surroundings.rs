//! What the choice of provider and devices knows of the job.

use std::collections::HashSet;

use crate::error::Result;

pub(crate) struct Surroundings {
    /// What tcp binds, unless a setting names its interfaces.
    pub tcp_interfaces: Result<Vec<String>>,
    /// The subnets that the job's other hosts are on. `None` if it has no other host.
    pub remote_networks: Option<HashSet<u64>>,
    /// The NUMA node that each of this host's ranks is bound to, and our place among them.
    pub nodes: Vec<Option<u32>>,
    pub local_rank: usize,
    /// Some rank cannot use efa-direct.
    pub avoids_efa_direct: bool,
    /// The automatic choice leaves tcp out, since the socket backend is better.
    pub is_rdma_only: bool,
}

impl Surroundings {
    /// Those of a rank that knows of no other.
    pub fn alone() -> Self {
        let tcp_interfaces = Ok(vec!["lo".into()]);
        Self {
            tcp_interfaces,
            remote_networks: None,
            nodes: vec![None],
            local_rank: 0,
            avoids_efa_direct: false,
            is_rdma_only: false,
        }
    }

    pub(super) fn is_routed(&self, network: u64) -> bool {
        self.remote_networks.as_ref().is_some_and(|theirs| !theirs.contains(&network))
    }
}
