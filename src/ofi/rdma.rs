//! Which of a host's RDMA devices a rank uses when no setting names them, and why.

use super::Surroundings;
use super::devices::Facts;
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
fn flaw(device: &Facts, all: &[&Facts]) -> Option<String> {
    let rate = |device: &Facts| device.hardware.rate;
    let best = all.iter().copied().filter_map(rate).max();
    if let Some((ours, best)) = rate(device).zip(best).filter(|(ours, best)| ours < best) {
        return Some(format!("it runs at {ours} Gbit/s, and others at {best}"));
    }
    // All of a rank's rails need one kind of address.
    let has_ip = |other: &Facts| other.ip.is_some() && rate(other) == best;
    (device.ip.is_none() && all.iter().copied().any(has_ip))
        .then(|| "it has no IP address, and others have".into())
}

/// One verdict for each of `devices`.
pub(super) fn judge(devices: &[&Facts], surroundings: &Surroundings) -> Vec<Verdict> {
    let Surroundings { nodes, local_rank, .. } = surroundings;
    let flawed = |device| flaw(device, devices).map_or(Verdict::LeftToOthers, Verdict::PassedOver);
    let mut verdicts = Vec::from_iter(devices.iter().copied().map(flawed));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Hardware;

    fn device(rate: u32, has_ip: bool, network: u64) -> Facts {
        let hardware = Hardware { rate: Some(rate), ..Hardware::default() };
        Facts { ip: has_ip.then(|| [10, 0, 0, 1].into()), network, hardware }
    }

    /// `u` for a device that is used, `o` for one left to others, and `-` for one passed over.
    fn verdicts(devices: &[Facts], surroundings: &Surroundings) -> String {
        let letter = |verdict| match verdict {
            Verdict::Used(_) => 'u',
            Verdict::LeftToOthers => 'o',
            Verdict::PassedOver(_) => '-',
        };
        judge(&Vec::from_iter(devices), surroundings).into_iter().map(letter).collect()
    }

    #[test]
    fn slower_devices_are_passed_over_and_native_addresses_are_a_last_resort() {
        let alone = Surroundings::alone();
        let [management, native] =
            [(25, true), (400, false)].map(|(rate, ip)| move || device(rate, ip, 1));
        assert_eq!(verdicts(&[management(), native(), native()], &alone), "-uu");
        assert_eq!(verdicts(&[management(), native(), device(400, true, 1)], &alone), "--u");
    }

    #[test]
    fn subnets_are_shared_out_together_only_if_they_must_be_routed() {
        let devices = [1, 2].map(|network| device(400, true, network));
        let with = |remote: Option<&[u64]>| {
            let remote_networks = remote.map(|it| it.iter().copied().collect());
            let nodes = vec![None; 2];
            verdicts(&devices, &Surroundings { remote_networks, nodes, ..Surroundings::alone() })
        };
        assert_eq!([with(Some(&[1, 2])), with(None), with(Some(&[3, 4]))], ["uu", "uu", "uo"]);
    }
}
