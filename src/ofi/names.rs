//! Endpoint names. Providers take a name's length and form on trust, and ours come off the wire.

use std::net::{IpAddr, SocketAddr};

use super::providers::Naming;
use crate::nic::MAX_NAME_LEN;

/// How the name of each of our files in /dev/shm starts.
pub(super) const FILE_PREFIX: &str = "batch-transport-";

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub(super) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let (&[a, b, high, low], rest) = name.split_first_chunk()?;
    let ip: IpAddr = match (i32::from(u16::from_ne_bytes([a, b])), name.len()) {
        (libc::AF_INET, 16) => <[u8; 4]>::try_from(&rest[..4]).ok()?.into(),
        (libc::AF_INET6, 28) => <[u8; 16]>::try_from(&rest[4..20]).ok()?.into(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([high, low])))
}

/// Whether an endpoint called `ours` may put `name` in its address vector.
pub(super) fn is_well_formed(naming: Naming, name: &[u8], ours: &[u8]) -> bool {
    match naming {
        Naming::Opaque => name.len() == ours.len(),
        Naming::Socket => {
            let reachable = |address: SocketAddr| {
                address.port() != 0
                    && !address.ip().is_unspecified()
                    && !address.ip().is_multicast()
            };
            name.len() == ours.len() && socket_address(name).is_some_and(reachable)
        }
        Naming::File => {
            let plain = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
            let rest = name.strip_prefix(FILE_PREFIX.as_bytes());
            let rest = rest.and_then(|rest| rest.strip_suffix(b"\0"));
            name.len() <= MAX_NAME_LEN && rest.is_some_and(|rest| rest.iter().all(plain))
        }
    }
}
