//! This host's IP interfaces, as the `interface` setting names them.

use std::net::{IpAddr, Ipv4Addr};

use crate::error::{Error, Result};

/// Orders addresses: IPv4 first. A link-local IPv6 address means nothing to another host.
pub(crate) fn preference(ip: IpAddr) -> Option<u8> {
    match ip {
        IpAddr::V4(_) => Some(0),
        IpAddr::V6(ip) => (!ip.is_unicast_link_local()).then_some(1),
    }
}

/// Each interface's usable addresses, the best first.
pub(crate) fn all() -> Result<Vec<(String, IpAddr)>> {
    let all = crate::os::interfaces()?;
    let mut all: Vec<_> = all.into_iter().map(|found| (found.name.clone(), found.ip())).collect();
    all.retain(|&(_, ip)| preference(ip).is_some());
    all.sort_by(|a, b| (&a.0, preference(a.1)).cmp(&(&b.0, preference(b.1))));
    Ok(all)
}

/// The interface that `wanted` names, and that address or else all of its own, the best first.
pub(crate) fn resolve(wanted: &str) -> Result<(String, Vec<IpAddr>)> {
    let address = wanted.parse::<IpAddr>().ok();
    let all = match (all(), address) {
        // A hardened service may be allowed to listen, but not to list its interfaces.
        (Err(_), Some(ip)) => return Ok((wanted.into(), vec![ip])),
        (Err(_), None) if wanted == "lo" => {
            return Ok((wanted.into(), vec![Ipv4Addr::LOCALHOST.into()]));
        }
        (all, _) => all?,
    };
    let found = all.iter().filter(|(name, ip)| name == wanted || Some(*ip) == address);
    let name = found.clone().next().map(|(name, _)| name.clone());
    let found = name.map(|name| (name, found.map(|&(_, ip)| ip).collect()));
    found.or(address.filter(IpAddr::is_loopback).map(|ip| ("lo".into(), vec![ip]))).ok_or_else(
        || {
            let all: Vec<_> = all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
            Error::invalid(format!(
                "this host has no interface {wanted:?} with an IP address; \
             set BATCH_TRANSPORT_INTERFACE to one of {}",
                all.join(", ")
            ))
        },
    )
}
