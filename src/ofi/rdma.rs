//! Which of a host's RDMA devices a rank uses when no setting names them, and why.

use super::Surroundings;
use super::devices::Device;
use super::share::{Offered, share};

/// What became of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Used(String),
    /// It is among the best, and other ranks of this host have it.
    LeftToOthers,
    PassedOver(String),
}

/// Says why a device is worse than `all`'s best, if it is.
fn flaw(device: &Device, all: &[Device]) -> Option<String> {
    let rate = |device: &Device| device.hardware.rate;
    let best = all.iter().filter_map(rate).max();
    if let Some((ours, best)) = rate(device).zip(best).filter(|(ours, best)| ours < best) {
        return Some(format!("it runs at {ours} Gbit/s, and others at {best}"));
    }
    // All of a rank's rails need one kind of address.
    let has_ip = |other: &Device| other.ip.is_some() && rate(other) == best;
    (device.ip.is_none() && all.iter().any(has_ip))
        .then(|| "it has no IP address, and others have".into())
}

/// One verdict for each of `devices`.
pub(super) fn judge(devices: &[Device], surroundings: &Surroundings) -> Vec<Verdict> {
    let Surroundings { nodes, local_rank, .. } = surroundings;
    let flawed = |device| flaw(device, devices).map_or(Verdict::LeftToOthers, Verdict::PassedOver);
    let mut verdicts = Vec::from_iter(devices.iter().map(flawed));
    let mut best =
        Vec::from_iter((0..devices.len()).filter(|&at| verdicts[at] == Verdict::LeftToOthers));
    best.sort_by_key(|&at| (devices[at].hardware.node, &devices[at].hardware.pci_path));
    let offered = best.iter().map(|&at| &devices[at]).map(|device| Offered {
        node: device.hardware.node,
        // A subnet that no other host is on must be routed, as are the others like it.
        network: match device.ip.is_some() && surroundings.is_routed(device.network) {
            true => 0,
            false => device.network,
        },
    });
    for at in share(&Vec::from_iter(offered), nodes, *local_rank).into_iter().map(|at| best[at]) {
        let (node, ranks) = (devices[at].hardware.node, nodes.len());
        verdicts[at] = Verdict::Used(match node.filter(|_| node == nodes[*local_rank]) {
            _ if ranks == 1 => "a lone rank gets every device".into(),
            Some(node) => format!("it is on this rank's NUMA node, {node}, and in its share"),
            None => format!("it is in this rank's share among the host's {ranks}"),
        });
    }
    verdicts
}
