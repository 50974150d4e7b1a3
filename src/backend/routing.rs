//! Which of a rank's NICs reach a given peer.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::address::{Contact, FabricAddress, RailAddress, Secret, SocketAddress};
use crate::codec::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::host::{self, Barred};
use crate::key::Rank;
use crate::local::LocalNic;
use crate::protocol::{RailPair, Route};
use crate::{log_later, ofi, socket};

fn incompatible(message: String) -> Error {
    Error::new(ErrorKind::Incompatible, message)
}

fn offers(contact: &Contact) -> String {
    match (&contact.fabric, &contact.host) {
        (Some(FabricAddress { provider, version: (major, minor), .. }), _) => {
            format!("provider {provider} of libfabric {major}.{minor}")
        }
        _ if contact.socket.is_some() => "the socket backend".into(),
        (None, Some(_)) => "only the host backend, for its own host and user".into(),
        (None, None) => "the local backend, for its own process".into(),
    }
}

/// The id of `theirs`'s same-host NIC if `ours` may use it, and otherwise what is in the way.
fn same_host<'a>(
    ours: &Contact,
    theirs: &'a Contact,
    must_probe: bool,
) -> Result<&'a [u8], Option<String>> {
    let (us, them) = (ours.host_id, theirs.host_id);
    let name = theirs.host.as_ref().filter(|_| ours.host.is_some() && us.shares_loopback(them));
    let name = name.ok_or(None)?;
    if us.user != them.user {
        return Err(Some(format!("it runs as user {}, and this rank as {}", them.user, us.user)));
    }
    let listens_widely = |side: &Contact| {
        let mut places = side.socket.iter().flat_map(|it| &it.places);
        side.fabric.as_ref().is_some_and(|it| !it.loopback)
            || places.any(|it| it.interface == 0 || !it.address.ip().is_loopback())
    };
    match must_probe.then(|| host::probe(name)) {
        Some(Err(Barred::Refused(cause))) => Err(Some(cause)),
        // Hosts that are copies of one another, or that hide /proc, can look like one.
        Some(Err(Barred::Absent))
            if (ours.socket.is_some() || listens_widely(ours)) && listens_widely(theirs) =>
        {
            Err(Some("its socket is not on this host".into()))
        }
        // If it has exited, the first fetch says so.
        _ => Ok(name),
    }
}

/// The best way from `ours` to `theirs`, which have `ranks`. Unless it `must_probe`, a rank that seems
/// to be on this host is taken to be within reach.
pub(super) fn route(
    ours: &Contact,
    socket_rails: &[socket::Rail],
    (theirs, door_key): (&Contact, Secret),
    ranks @ [_, rank]: [Rank; 2],
    must_probe: bool,
) -> Result<Route> {
    let by = |rail, name: &[u8]| Ok(Route::in_order(theirs.pass(), rail, vec![name.to_vec()]));
    if let (Some(_), Some(name)) = (&ours.local, &theirs.local)
        && LocalNic::exists(name)
    {
        return by(0, name);
    }
    let obstacle = match same_host(ours, theirs, must_probe) {
        Ok(id) => return by(1, &[id, &door_key].concat()),
        Err(obstacle) => obstacle,
    };
    let first_rail = 1 + usize::from(ours.host.is_some());
    let (Some(our_fabric), Some(their_fabric)) = (&ours.fabric, &theirs.fabric) else {
        if let (Some(_), Some(address)) = (&ours.socket, &theirs.socket) {
            if let Some(obstacle) = obstacle {
                log_later!(Info, "rank {rank} is reached over sockets: {obstacle}");
            }
            let is_same_host = ours.host_id.shares_loopback(theirs.host_id);
            return by_sockets(
                socket::pair(socket_rails, address, is_same_host),
                first_rail,
                address,
                (theirs, door_key),
            );
        }
        let fix = match ours.has_network() && theirs.has_network() {
            true => {
                "; set the same backend and provider on both (BATCH_TRANSPORT_BACKEND, BATCH_TRANSPORT_PROVIDER)"
            }
            false => "",
        };
        let (ours, theirs) = (offers(ours), offers(theirs));
        let obstacle = obstacle.map(|it| format!("; they cannot share pages: {it}"));
        return Err(incompatible(format!(
            "it cannot be reached: it uses {theirs}, and this rank uses {ours}{}{fix}",
            obstacle.unwrap_or_default()
        )));
    };
    ofi::check_compatible(our_fabric, their_fabric)?;
    if !ours.host_id.shares_loopback(theirs.host_id)
        && (our_fabric.loopback || their_fabric.loopback)
    {
        let who = if their_fabric.loopback { "it" } else { "this rank" };
        return Err(incompatible(format!(
            "it is on another host, and {who} listens on loopback only; name a network interface \
             on both sides with the interface setting (BATCH_TRANSPORT_INTERFACE or --interface)"
        )));
    }
    if let Some(obstacle) = obstacle {
        log_later!(Info, "rank {rank} is reached over {}: {obstacle}", our_fabric.provider);
    }
    let pair = |(rail, place): (usize, usize)| RailPair {
        rail: first_rail + socket_rails.len() + rail,
        place,
        name: their_fabric.rails[place].name.clone(),
    };
    let rails =
        pair_rails(&our_fabric.rails, &their_fabric.rails, ranks).into_iter().map(pair).collect();
    Ok(Route { secret: theirs.pass(), rails, is_near: false })
}

fn by_sockets(
    pairs: Vec<(usize, Vec<SocketAddr>)>,
    first_rail: usize,
    address: &SocketAddress,
    (theirs, door_key): (&Contact, Secret),
) -> Result<Route> {
    if pairs.is_empty() {
        return Err(incompatible(
            "it is on another host, and listens only on loopback, or on addresses that this host has \
             too; name its network interface with the interface setting \
             (BATCH_TRANSPORT_INTERFACE or --interface), or have it advertise an address"
                .into(),
        ));
    }
    let pair = |(rail, addresses): (usize, Vec<SocketAddr>)| {
        let mut name = [address.id, door_key].concat();
        addresses.into_iter().for_each(|address| _ = name.socket_address(address));
        // The owner's first NIC serves every read.
        RailPair { rail: first_rail + rail, place: 0, name }
    };
    Ok(Route {
        secret: theirs.pass(),
        rails: pairs.into_iter().map(pair).collect(),
        is_near: false,
    })
}

/// Pairs our rails with theirs, by index. The first pair carries the asks.
///
/// Rails on a network that the two have in common are paired first. The other networks may be routed,
/// and a pair that does not answer carries nothing.
fn pair_rails(
    ours: &[RailAddress],
    theirs: &[RailAddress],
    ranks: [Rank; 2],
) -> Vec<(usize, usize)> {
    let networks = |rails: &[RailAddress]| BTreeSet::from_iter(rails.iter().map(|it| it.network));
    let common = &networks(ours) & &networks(theirs);
    let (mut pairs, mut sure) = (Vec::new(), None);
    for network in common.iter().map(Some).chain([None]) {
        let on_it = |rails: &[RailAddress]| {
            let is_on_it = |&at: &usize| common.get(&rails[at].network) == network;
            Vec::from_iter((0..rails.len()).filter(is_on_it))
        };
        if network.is_none() && !pairs.is_empty() {
            sure = Some(pairs.len());
        }
        pairs.extend(pair_among([ours, theirs], [on_it(ours), on_it(theirs)], ranks));
    }
    if ours[0].network != 0 {
        // Every rail carries some peers' asks, and two ranks ask each other over one connection.
        let sure = sure.unwrap_or(pairs.len());
        pairs[..sure].rotate_left((ranks[0].0 as usize + ranks[1].0 as usize) % sure);
    }
    pairs
}

/// Pairs the rails at these indices in order. Where one side only lacks some of the other's devices,
/// it pairs them by name, since each rail may be a network of its own.
fn pair_among(
    [ours, theirs]: [&[RailAddress]; 2],
    [mut our_indices, mut their_indices]: [Vec<usize>; 2],
    [our_rank, their_rank]: [Rank; 2],
) -> Vec<(usize, usize)> {
    let fewest = our_indices.len().min(their_indices.len());
    let namesake = |&at: &usize| {
        Some((at, *their_indices.iter().find(|&&it| theirs[it].device == ours[at].device)?))
    };
    let mut by_name = Vec::from_iter(our_indices.iter().filter_map(namesake));
    // Several addresses of one interface have one name.
    by_name.dedup_by_key(|(_, place)| *place);
    if our_indices.len() != their_indices.len() && by_name.len() == fewest {
        return by_name;
    }
    if our_indices.len() != their_indices.len() && ours[0].network != 0 {
        // Ranks that have few rails each take a different run of one that has many.
        let (many, rank) = match our_indices.len() == fewest {
            true => (&mut their_indices, our_rank),
            false => (&mut our_indices, their_rank),
        };
        let first = rank.0 as usize * fewest % many.len();
        many.rotate_left(first);
    }
    our_indices.into_iter().zip(their_indices).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a device, and a digit after it is the network of an RDMA device.
    fn pairs_of(ours: &str, theirs: &str, ranks: [u32; 2]) -> Vec<(usize, usize)> {
        let rail = |word: &str| {
            let device = word.trim_end_matches(char::is_numeric);
            let network = word[device.len()..].parse().unwrap_or(0);
            RailAddress { device: device.into(), name: Vec::new(), network }
        };
        let rails = |devices: &str| devices.split(' ').map(rail).collect::<Vec<_>>();
        pair_rails(&rails(ours), &rails(theirs), ranks.map(Rank))
    }

    fn pairs(ours: &str, theirs: &str) -> Vec<(usize, usize)> {
        pairs_of(ours, theirs, [0, 0])
    }

    #[test]
    fn a_missing_device_does_not_shift_the_others() {
        assert_eq!(pairs("a b c", "a c"), [(0, 0), (2, 1)]);
        assert_eq!(pairs("b", "a b"), [(0, 1)]);
        assert_eq!(pairs("a b", "b a"), [(0, 0), (1, 1)]);
        assert_eq!(pairs("a b c", "x y"), [(0, 0), (1, 1)]);
        assert_eq!(pairs("lo lo lo", "lo lo"), [(0, 0), (1, 1)]);
    }

    #[test]
    fn rdma_rails_pair_by_subnet_where_they_share_one() {
        assert_eq!(pairs("a1 b2 c3", "a2 b1 c4"), [(0, 1), (1, 0), (2, 2)]);
        assert_eq!(
            pairs_of("a3 b1", "a4 b1", [1, 0]),
            [(1, 1), (0, 0)],
            "asks go where they surely arrive"
        );
        assert_eq!(pairs("a1 b2", "a1"), [(0, 0)]);
        assert_eq!(pairs("a1 b2", "a3 b4"), [(0, 0), (1, 1)]);
    }

    #[test]
    fn peers_spread_over_an_rdma_ranks_rails() {
        let few = |rank| pairs_of("x1", "a1 b1 c1", [rank, 0]);
        assert_eq!([1, 2, 3].map(few), [[(0, 1)], [(0, 2)], [(0, 0)]]);
        assert_eq!(pairs_of("a1 b1 c1", "x1", [0, 2]), [(2, 0)]);
        let asks = |rank| pairs_of("a1 b1 c1", "a1 b1 c1", [rank, 0])[0];
        assert_eq!([1, 2, 3].map(asks), [(1, 1), (2, 2), (0, 0)]);
        assert_eq!(pairs_of("a b", "a b", [1, 0])[0], (0, 0), "tcp's first is its fastest");
    }
}
