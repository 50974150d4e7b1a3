//! Endpoint names. Providers take a name's length and form on trust, and ours come off the wire.

use std::net::SocketAddr;

use super::providers::Naming;
use crate::address::{MAX_NAME_LEN, socket_address};

/// How the name of each of our files in /dev/shm starts.
pub(super) const FILE_PREFIX: &str = "batch-transport-";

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
