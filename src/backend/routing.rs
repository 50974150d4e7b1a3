//! Which of a rank's NICs reach a given peer.

use crate::address::{Contact, FabricAddress, RailAddress};
use crate::error::{Error, ErrorKind, Result};
use crate::host::{self, Barred};
use crate::key::Rank;
use crate::local::LocalNic;
use crate::ofi;
use crate::protocol::{RailPair, Route};

fn incompatible(message: String) -> Error {
    Error::new(ErrorKind::Incompatible, message)
}

fn offers(contact: &Contact) -> String {
    match (&contact.fabric, &contact.host) {
        (Some(FabricAddress { provider, version: (major, minor), .. }), _) => {
            format!("provider {provider} of libfabric {major}.{minor}")
        }
        (None, Some(_)) => "only the host backend, for its own host and user".into(),
        (None, None) => "the local backend, for its own process".into(),
    }
}

/// The name of `theirs`'s same-host NIC if `ours` may use it, and otherwise what is in the way.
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
    let listens_widely = |side: &Contact| side.fabric.as_ref().is_some_and(|it| !it.loopback);
    match must_probe.then(|| host::probe(name)) {
        Some(Err(Barred::Refused(cause))) => Err(Some(cause)),
        // Hosts that are copies of one another, or that hide /proc, can look like one.
        Some(Err(Barred::Absent)) if listens_widely(ours) && listens_widely(theirs) => {
            Err(Some("its socket is not on this host".into()))
        }
        // If it has exited, the first fetch says so.
        _ => Ok(name),
    }
}

/// The best way from `ours` to `theirs`, which is `rank`. Unless it `must_probe`, a rank that seems
/// to be on this host is taken to be within reach.
pub(super) fn route(
    ours: &Contact,
    theirs: &Contact,
    rank: Rank,
    must_probe: bool,
) -> Result<Route> {
    let by = |rail, name: &[u8]| Ok(Route::in_order(theirs.secret, rail, vec![name.to_vec()]));
    if let (Some(_), Some(name)) = (&ours.local, &theirs.local)
        && LocalNic::exists(name)
    {
        return by(0, name);
    }
    let obstacle = match same_host(ours, theirs, must_probe) {
        Ok(name) => return by(1, name),
        Err(obstacle) => obstacle,
    };
    let (Some(our_fabric), Some(their_fabric)) = (&ours.fabric, &theirs.fabric) else {
        let (ours, theirs) = (offers(ours), offers(theirs));
        let obstacle = obstacle.map(|it| format!("; they cannot share pages: {it}"));
        return Err(incompatible(format!(
            "it cannot be reached: it uses {theirs}, and this rank {ours}{}",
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
        log::info!("rank {rank} is reached over {}: {obstacle}", our_fabric.provider);
    }
    let first_rail = 1 + usize::from(ours.host.is_some());
    let pair = |(rail, place): (usize, usize)| RailPair {
        rail: first_rail + rail,
        place,
        name: their_fabric.rails[place].name.clone(),
    };
    let rails = pair_rails(&our_fabric.rails, &their_fabric.rails).into_iter().map(pair).collect();
    Ok(Route { secret: theirs.secret, rails })
}

/// Pairs rails in order. Where one side only lacks some of the other's devices, it pairs them by
/// name, since each rail may be a network of its own.
fn pair_rails(ours: &[RailAddress], theirs: &[RailAddress]) -> Vec<(usize, usize)> {
    let fewest = ours.len().min(theirs.len());
    let namesake = |rail: &RailAddress| theirs.iter().position(|it| it.device == rail.device);
    let mut by_name: Vec<_> =
        ours.iter().enumerate().filter_map(|(at, rail)| Some((at, namesake(rail)?))).collect();
    // Several addresses of one interface have one name.
    by_name.dedup_by_key(|(_, place)| *place);
    match ours.len() != theirs.len() && by_name.len() == fewest {
        true => by_name,
        false => (0..fewest).map(|at| (at, at)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(ours: &str, theirs: &str) -> Vec<(usize, usize)> {
        let rail = |device: &str| RailAddress { device: device.into(), name: Vec::new() };
        let rails = |devices: &str| devices.split(' ').map(rail).collect::<Vec<_>>();
        pair_rails(&rails(ours), &rails(theirs))
    }

    #[test]
    fn a_missing_device_does_not_shift_the_others() {
        assert_eq!(pairs("a b c", "a c"), [(0, 0), (2, 1)]);
        assert_eq!(pairs("b", "a b"), [(0, 1)]);
        assert_eq!(pairs("a b", "b a"), [(0, 0), (1, 1)]);
        assert_eq!(pairs("a b c", "x y"), [(0, 0), (1, 1)]);
        assert_eq!(pairs("lo lo lo", "lo lo"), [(0, 0), (1, 1)]);
    }
}
