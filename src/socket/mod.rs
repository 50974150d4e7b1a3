//! The NICs of the `socket` backend: [stream NICs](crate::stream) over TCP.
//!
//! There is one for each rail. The first also accepts every connection, and serves all reads.

mod listen;
mod pairing;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{SockAddr, Socket, TcpKeepalive};

pub(crate) use self::pairing::pair;
use crate::address::{Place, Secret, SocketAddress, as_ipv6};
use crate::codec::Reader;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::interface;
use crate::nic::{Nic, Traits};
use crate::stream::handshake::Id;
use crate::stream::{self, Medium, Parts, StreamNic, errno};

/// Clouds cap one flow at 5 or 10 Gbit/s.
const MOST_LANES: usize = 8;
/// The bytes that the kernel may hold before it can send them, which later packets must wait for.
/// It is more than one packet has.
const MOST_UNSENT: u32 = 80 << 10;

/// One of this rank's interfaces.
#[derive(Clone)]
pub(crate) struct Rail {
    pub device: String,
    ips: Vec<IpAddr>,
    /// A setting names it, so its connections start from its own addresses.
    is_named: bool,
    /// Those of all this host's interfaces.
    host_ips: Vec<IpAddr>,
}

struct Tcp {
    rail: Rail,
    timeout: Duration,
}

impl Medium for Tcp {
    fn addresses(&self, _: &Id, place: &[u8]) -> Option<Vec<SockAddr>> {
        let mut reader = Reader(place);
        let all = Vec::from_iter(std::iter::from_fn(|| reader.socket_address().map(Into::into)));
        (!all.is_empty()).then_some(all)
    }

    fn prepare(&self, socket: &Socket, to: &SockAddr) -> Result<(), Errno> {
        if !self.rail.is_named {
            return Ok(());
        }
        let to = to.as_socket().ok_or(Errno::AFNOSUPPORT)?.ip();
        let alike = self.rail.ips.iter().rev().filter(|ip| ip.is_ipv4() == to.is_ipv4());
        let from =
            *alike.max_by_key(|&&ip| pairing::shared_bits(ip, to)).ok_or(Errno::AFNOSUPPORT)?;
        socket.bind(&SocketAddr::new(from, 0).into()).map_err(errno)
    }

    fn admit(&self, socket: &Socket) -> Result<(), Errno> {
        socket.set_tcp_nodelay(true).map_err(errno)?;
        // These find a peer that has vanished, and keep a NAT from forgetting one that has not.
        let idle = self.timeout.clamp(Duration::from_secs(1), Duration::from_secs(60));
        // A sandbox's own network stack may lack any of them, which only delays some clean-up.
        let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle));
        let _ = socket.set_tcp_user_timeout(Some((4 * idle).max(Duration::from_secs(20))));
        Ok(())
    }

    fn carries_packets(&self, socket: &Socket) {
        let _ = socket.set_tcp_notsent_lowat(MOST_UNSENT);
    }
}

/// The open backend.
pub(crate) struct Sockets {
    pub nics: Vec<Box<dyn Nic>>,
    pub rails: Vec<Rail>,
    pub address: SocketAddress,
}

/// The first address in an owner's name.
fn locate(name: &[u8]) -> Option<SocketAddr> {
    Reader(name.get(size_of::<Id>() + size_of::<Secret>()..)?).socket_address()
}

/// Opens the interfaces that `config` names. If it names none, `outward` has those that may reach
/// other hosts, the likeliest first, and how many of them are rails. It is `None` if none has to.
pub(crate) fn open(
    config: &Config,
    secret: Secret,
    outward: Option<(Vec<String>, usize)>,
) -> Result<Sockets> {
    let is_named = !config.interface.is_empty();
    let prefixes = crate::os::interfaces().unwrap_or_default();
    let host_ips = || prefixes.iter().map(|it| it.ip()).collect();
    let rail = |(device, ips)| Rail { device, ips, is_named, host_ips: host_ips() };
    let resolve = |name: &String| interface::resolve(name).map(rail);
    let loopback = rail(("lo".into(), vec![Ipv4Addr::LOCALHOST.into()]));
    let (mut rails, count, is_wide) = match outward {
        _ if is_named => {
            (config.interface.iter().map(resolve).collect::<Result<Vec<_>>>()?, usize::MAX, false)
        }
        // An interface may have gone since it was listed.
        Some((names, count)) => (names.iter().flat_map(resolve).collect(), count, true),
        None => (vec![loopback.clone()], 1, false),
    };
    let mut seen = std::collections::BTreeSet::new();
    rails.retain(|rail| seen.insert(rail.ips.clone()));

    let (listeners, bound) = listen::listen(config, (!is_wide).then_some(&rails))?;
    let mut places = listen::advertised(config, bound[0].port())?;
    for (interface, rail) in (1..=u8::MAX).zip(&rails) {
        places.extend(rail.ips.iter().filter_map(|&ip| {
            let is_there = |it: &&SocketAddr| it.ip() == ip || it.ip().is_unspecified();
            let address = SocketAddr::new(ip, bound.iter().find(is_there)?.port());
            let prefix = prefixes.iter().find(|it| it.ip() == ip).map_or(128, |it| as_ipv6(it).1);
            Some(Place { address, prefix, interface })
        }));
    }
    places.truncate(SocketAddress::MAX_PLACES);
    rails.truncate(count);
    if rails.is_empty() {
        rails.push(loopback);
    }

    let (mut nics, mut listeners) = (Vec::<Box<dyn Nic>>::new(), Some(listeners));
    let address = SocketAddress { id: crate::random()?, places };
    for rail in &rails {
        let traits = stream::traits("socket", &rail.device);
        let nic = StreamNic::new(Parts {
            medium: Box::new(Tcp { rail: rail.clone(), timeout: config.timeout }),
            traits: Traits {
                window: 2 * MOST_LANES as u32..=256,
                may_be_slow: true,
                locate,
                ..traits
            },
            id: if nics.is_empty() { address.id } else { crate::random()? },
            secret,
            listeners: listeners.take().unwrap_or_default(),
            most_lanes: MOST_LANES,
        });
        nics.push(Box::new(nic.map_err(|error| Error::os("wait for sockets", error))?));
    }
    Ok(Sockets { nics, rails, address })
}
