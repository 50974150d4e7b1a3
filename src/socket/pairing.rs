//! Which of an owner's addresses each rail tries.
//!
//! What the addresses look like decides only the order. Every one that may lead to the owner is on
//! some rail's list, and a rail is used only once the owner has answered on it.

use std::net::{IpAddr, SocketAddr};

use super::Rail;
use crate::address::{Place, SocketAddress};
use crate::codec::mapped;

/// The length of the prefix that two addresses share, as IPv6 with IPv4 mapped into it.
pub(super) fn shared_bits(a: IpAddr, b: IpAddr) -> u32 {
    (mapped(a).to_bits() ^ mapped(b).to_bits()).leading_zeros()
}

fn is_on_link(rail: &Rail, place: &Place) -> bool {
    rail.ips.iter().any(|&ip| shared_bits(ip, place.address.ip()) >= place.prefix.into())
}

/// The rails that have any address to try, by index, with those. The first carries the asks.
pub(crate) fn pair(
    rails: &[Rail],
    theirs: &SocketAddress,
    is_same_host: bool,
) -> Vec<(usize, Vec<SocketAddr>)> {
    // Container bridges have one address on many hosts. From here, it leads here.
    let leads_here = |ip: IpAddr| ip.is_loopback() || rails[0].host_ips.contains(&ip);
    let (advertised, mut own): (Vec<&Place>, Vec<&Place>) =
        theirs.places.iter().partition(|place| place.interface == 0);
    own.retain(|place| is_same_host || !leads_here(place.address.ip()));
    let mut free = Vec::from_iter(own.chunk_by(|a, b| a.interface == b.interface));

    let mut pairs = Vec::new();
    for (at, rail) in rails.iter().enumerate() {
        if let Some(found) = free.iter().position(|all| all.iter().any(|it| is_on_link(rail, it))) {
            let mut places = free.remove(found).to_vec();
            places.sort_by_key(|place| !is_on_link(rail, place));
            pairs.push((at, places));
        }
    }
    // Only a setting says that there are several routes, and not one that the kernel chooses.
    for (at, rail) in rails.iter().enumerate() {
        let is_unpaired = pairs.iter().all(|(paired, _)| *paired != at);
        if pairs.is_empty() || rail.is_named && is_unpaired && !free.is_empty() {
            pairs.push((at, free.drain(..free.len().min(1)).flatten().copied().collect()));
        }
    }
    pairs[0].1 = [&advertised[..], &pairs[0].1, &free.concat()].concat();
    pairs.retain(|(_, places)| !places.is_empty());
    let addresses = |places: Vec<&Place>| places.iter().map(|place| place.address).collect();
    pairs.into_iter().map(|(at, places)| (at, addresses(places))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words are interfaces, with commas between addresses. IPv4 is on a /24, and IPv6 on a /64. An
    /// advertised address has a `+`. It gives each pair as the rail's index and its addresses.
    fn pairs(ours: &str, is_named: bool, theirs: &str) -> Vec<String> {
        let ips = |word: &str| {
            Vec::from_iter(
                word.split(',').map(|it| it.trim_matches('+').parse::<IpAddr>().unwrap()),
            )
        };
        // The host also has a bridge that is no rail.
        let host_ips = || ours.split(' ').flat_map(ips).chain(ips("172.18.0.1")).collect();
        let rail =
            |word| Rail { device: String::new(), ips: ips(word), is_named, host_ips: host_ips() };
        let places = (1..).zip(theirs.split(' ')).flat_map(|(interface, word)| {
            ips(word).into_iter().map(move |ip| Place {
                address: SocketAddr::new(ip, 1),
                prefix: if ip.is_ipv4() { 120 } else { 64 },
                interface: if word.starts_with('+') { 0 } else { interface },
            })
        });
        let theirs = SocketAddress { id: [0; 16], places: places.collect() };
        let show = |(at, all): (usize, Vec<SocketAddr>)| {
            all.iter().fold(at.to_string(), |text, address| format!("{text} {}", address.ip()))
        };
        pair(&Vec::from_iter(ours.split(' ').map(rail)), &theirs, false)
            .into_iter()
            .map(show)
            .collect()
    }

    #[test]
    fn shared_subnets_pair_up_and_the_other_addresses_are_tried_later() {
        assert_eq!(
            pairs("10.0.1.1 10.0.2.1 10.0.3.1", false, "10.0.9.2 10.0.2.2 10.0.1.2"),
            ["0 10.0.1.2 10.0.9.2", "1 10.0.2.2"]
        );
        assert_eq!(pairs("fd00::1", false, "10.0.1.2,fd00::2"), ["0 fd00::2 10.0.1.2"]);
    }

    #[test]
    fn only_named_interfaces_are_several_routed_rails() {
        let (ours, theirs) = ("10.0.1.1 10.0.2.1", "10.0.3.2 10.0.4.2");
        assert_eq!(pairs(ours, false, theirs), ["0 10.0.3.2 10.0.4.2"]);
        assert_eq!(pairs(ours, true, theirs), ["0 10.0.3.2", "1 10.0.4.2"]);
    }

    #[test]
    fn an_address_that_leads_here_is_tried_only_if_it_is_advertised() {
        assert!(pairs("172.17.0.1", false, "172.17.0.1 127.0.0.1").is_empty());
        assert_eq!(pairs("10.0.1.1", false, "172.18.0.1 10.0.1.2"), ["0 10.0.1.2"]);
        assert_eq!(pairs("10.0.1.1", false, "+127.0.0.1 10.0.1.2"), ["0 127.0.0.1 10.0.1.2"]);
    }
}
