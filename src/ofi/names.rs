//! Endpoint names. Providers take a name's length and form on trust, and ours come off the wire.

use std::net::SocketAddr;

use super::providers::Naming;
use crate::address::{MAX_NAME_LEN, socket_address};

/// How the name of each of our files in /dev/shm starts.
pub(super) const FILE_PREFIX: &str = "batch-transport-";

/// The partition and the subnet prefix of a `sockaddr_ib`, which a port has without IPoIB.
pub(super) fn infiniband_network(name: &[u8]) -> Option<[u8; 10]> {
    let name: &[u8; 48] = name.try_into().ok()?;
    let is_infiniband = i32::from(u16::from_ne_bytes([name[0], name[1]])) == libc::AF_IB;
    // The top bit of a partition key only tells full members from limited ones.
    let network = [&[name[2] & 0x7f, name[3]], &name[8..16]].concat();
    network.try_into().ok().filter(|_| is_infiniband)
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
            name.len() == ours.len()
                && (socket_address(name).is_some_and(reachable)
                    || infiniband_network(name).is_some())
        }
        Naming::File => {
            let plain = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
            let rest = name.strip_prefix(FILE_PREFIX.as_bytes());
            let rest = rest.and_then(|rest| rest.strip_suffix(b"\0"));
            name.len() <= MAX_NAME_LEN && rest.is_some_and(|rest| rest.iter().all(plain))
        }
    }
}
