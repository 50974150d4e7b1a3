//! The NIC for processes on one host: a [stream NIC](crate::stream) over abstract Unix sockets.
//!
//! A batch that has a sealed memfd travels as its descriptor. Others are copied, by reads.

use std::ffi::OsStr;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket};

use crate::address::Secret;
use crate::error::{Error, Result};
use crate::nic::{Sharing, Traits};
use crate::stream::handshake::Id;
use crate::stream::{self, Medium, Parts, StreamNic, errno};

/// Enough to keep the sender ahead of the receiver, and little enough to stay in the cache.
const SEND_BUFFER: usize = 512 << 10;

struct Unix;

/// Anyone on the host can list it.
pub(crate) fn address(id: &Id) -> SockAddr {
    let name = format!("\0batch-transport.{:032x}", u128::from_le_bytes(*id));
    SockAddr::unix(OsStr::new(&name)).expect("it is short enough")
}

impl Medium for Unix {
    fn addresses(&self, id: &Id, _: &[u8]) -> Option<Vec<SockAddr>> {
        Some(vec![address(id)])
    }

    /// Refuses another user's process.
    fn admit(&self, socket: &Socket) -> Result<(), Errno> {
        // rustix's call is unsound for a peer in another pid namespace, whose pid reads as 0.
        let peer = getsockopt(socket, PeerCredentials);
        let peer = peer.map_err(|error| Errno::from_raw_os_error(error as i32))?;
        if peer.uid() != rustix::process::geteuid().as_raw() {
            return Err(Errno::ACCESS);
        }
        socket.set_send_buffer_size(SEND_BUFFER).map_err(errno)
    }
}

/// Starts listening under a new random id.
pub(crate) fn open(secret: Secret) -> Result<StreamNic> {
    let id = crate::random()?;
    let listen = || {
        let listener = stream::create(Domain::UNIX)?;
        listener.bind(&address(&id)).and_then(|()| listener.listen(i32::MAX)).map_err(errno)?;
        StreamNic::new(Parts {
            medium: Box::new(Unix),
            traits: Traits { sharing: Sharing::Files, ..stream::traits("host", "unix") },
            id,
            secret,
            listeners: vec![listener],
            most_lanes: 1,
        })
    };
    listen().map_err(|error| Error::os("listen on a Unix socket for ranks on this host", error))
}

/// Why this process may not use a NIC.
pub(crate) enum Barred {
    /// Nothing listens there: it has closed, or is not on this host after all.
    Absent,
    Refused(String),
}

/// Connects and hangs up, which shows whether a sandbox or another user id is in the way. Trouble
/// that may pass, such as a lack of descriptors, does not count.
pub(crate) fn probe(id: &[u8]) -> Result<(), Barred> {
    let (Ok(id), Ok(socket)) = (id.try_into(), stream::create(Domain::UNIX)) else { return Ok(()) };
    match socket.connect(&address(id)).map_err(errno).map(|()| Unix.admit(&socket)) {
        Err(Errno::CONNREFUSED) => Err(Barred::Absent),
        Err(error @ (Errno::ACCESS | Errno::PERM)) => {
            Err(Barred::Refused(format!("this process may not connect to its socket: {error}")))
        }
        Ok(Err(Errno::ACCESS)) => {
            Err(Barred::Refused("outside their containers, the two run as different users".into()))
        }
        _ => Ok(()),
    }
}
