//! Shares a host's RDMA devices out among its ranks, since each rail costs every rank that opens it
//! memory and registrations.

use std::collections::BTreeSet;

/// One device, in a list that is in order of PCI path.
#[derive(Clone, Copy)]
pub(super) struct Offered {
    pub node: Option<u32>,
    /// Devices that differ in this may be unable to reach each other.
    pub network: u64,
}

/// The part of `devices` for `rank` among `ranks`, or one of them if there are too few.
fn part(devices: &[usize], ranks: &[usize], rank: usize) -> Vec<usize> {
    let Some(at) = ranks.iter().position(|&it| it == rank) else { return Vec::new() };
    let [start, end] = [at, at + 1].map(|at| at * devices.len() / ranks.len());
    devices.get(start..end.max(start + 1)).unwrap_or_default().to_vec()
}

/// The indices of the devices for the host's rank at `rank`. `nodes` has the NUMA node that each of
/// its ranks is bound to. Each gets at least one device of every network.
pub(super) fn share(devices: &[Offered], nodes: &[Option<u32>], rank: usize) -> BTreeSet<usize> {
    let networks = BTreeSet::from_iter(devices.iter().map(|device| device.network));
    let share_of = |network| {
        let all = Vec::from_iter((0..devices.len()).filter(|&at| devices[at].network == network));
        let on = |node| Vec::from_iter(all.iter().copied().filter(|&at| devices[at].node == node));
        let ranks = |wanted: &dyn Fn(Option<u32>) -> bool| {
            Vec::from_iter((0..nodes.len()).filter(|&at| wanted(nodes[at])))
        };
        let has_devices = |node: Option<u32>| node.is_some() && !on(node).is_empty();
        let is_spare =
            |&at: &usize| devices[at].node.is_none() || !nodes.contains(&devices[at].node);
        let spare = Vec::from_iter(all.iter().copied().filter(is_spare));
        let (node, homeless) = (nodes[rank], ranks(&|node| !has_devices(node)));
        if !has_devices(node) {
            return part(if spare.is_empty() { &all } else { &spare }, &homeless, rank);
        }
        let mut ours = part(&on(node), &ranks(&|other| other == node), rank);
        // A far device is better than an idle one.
        if homeless.is_empty() && nodes.len() <= all.len() {
            let all_ranks = ranks(&|_| true);
            let dealt = spare.iter().skip(rank).step_by(all_ranks.len());
            ours.extend(dealt);
        }
        ours
    };
    networks.into_iter().flat_map(share_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A digit is a NUMA node, and `-` is none. Devices after a space are on another network.
    fn shares(devices: &str, ranks: &str) -> Vec<Vec<usize>> {
        let devices = (0..).zip(devices.split(' ')).flat_map(|(network, nodes)| {
            nodes.chars().map(move |node| Offered { node: node.to_digit(10), network })
        });
        let devices = Vec::from_iter(devices);
        let nodes = Vec::from_iter(ranks.chars().map(|node| node.to_digit(10)));
        (0..nodes.len()).map(|rank| Vec::from_iter(share(&devices, &nodes, rank))).collect()
    }

    #[test]
    fn a_lone_rank_gets_all() {
        for rank in ["-", "0", "1", "7"] {
            assert_eq!(shares("0011", rank), [[0, 1, 2, 3]]);
        }
    }

    #[test]
    fn bound_ranks_get_their_own_nodes_devices_and_others_equal_runs() {
        assert_eq!(shares("0011", "1010"), [[2], [0], [3], [1]]);
        assert_eq!(shares("0011", "--"), [[0, 1], [2, 3]]);
        assert_eq!(shares("0011", "1-"), [[2, 3], [0, 1]]);
        assert_eq!(shares("0011", "00"), [[0, 2], [1, 3]]);
        assert_eq!(shares("00", "0011"), [[0], [1], [0], [1]]);
    }

    #[test]
    fn many_ranks_get_one_device_each_and_load_them_evenly() {
        let all = shares("00001111", &"01".repeat(64));
        assert!(all.iter().enumerate().all(|(rank, it)| it.len() == 1 && it[0] / 4 == rank % 2));
        assert!((0..8).all(|device| all.iter().filter(|it| it[0] == device).count() == 16));
    }

    #[test]
    fn every_rank_is_on_every_network() {
        assert_eq!(shares("01 01", "01"), [[0, 2], [1, 3]]);
        assert_eq!(shares("0 1", "01"), [[0, 1], [0, 1]]);
    }
}
