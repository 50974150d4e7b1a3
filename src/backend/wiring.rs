//! Which NICs a built-in backend opens, and which of them reach a given peer.

use crate::address::{Contact, FabricAddress, RailAddress};
use crate::bootstrap::interfaces::{Site, tcp_interfaces};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::local::LocalNic;
use crate::nic::Nic;
use crate::protocol::{Route, Way};
use crate::{host, ofi};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Auto,
    Fabric,
    Host,
    Local,
}

impl Kind {
    pub const NAMES: [(&str, Self); 4] = [
        ("auto", Self::Auto),
        ("fabric", Self::Fabric),
        ("host", Self::Host),
        ("local", Self::Local),
    ];

    /// The backend that `config` asks for. Naming a provider sends every byte through it.
    pub fn of(config: &Config) -> Result<Self> {
        let named = Self::NAMES.into_iter().find(|(name, _)| *name == config.backend);
        match (named.map(|(_, kind)| kind), config.provider == "auto") {
            (None, _) => Err(super::unknown(&config.backend)),
            (Some(kind), true) => Ok(kind),
            (Some(Self::Auto | Self::Fabric), false) => Ok(Self::Fabric),
            (Some(Self::Host | Self::Local), false) => Err(Error::invalid(format!(
                "the {} backend uses no provider, so it cannot use {:?}",
                config.backend, config.provider
            ))),
        }
    }
}

/// What the first round of a bootstrap tells about the job.
pub(super) struct Job {
    pub sites: Vec<Site>,
    /// Some rank has asked for the fabric, or others may join by hand from anywhere.
    pub wants_fabric: bool,
}

/// The NICs of one rank. The in-process one is rail 0, and the same-host one follows it.
pub(super) struct Wiring {
    pub nics: Vec<Box<dyn Nic>>,
    pub contact: Contact,
    pub reason: String,
}

impl Wiring {
    pub fn open(kind: Kind, config: &Config, site: &Site, job: &Job) -> Result<Self> {
        let local = LocalNic::open()?;
        let mut contact =
            Contact { secret: crate::random()?, host_id: site.host_id, ..Contact::default() };
        contact.local = (kind == Kind::Local).then(|| local.name().to_vec());
        let mut nics: Vec<Box<dyn Nic>> = vec![Box::new(local)];
        if matches!(kind, Kind::Auto | Kind::Host) {
            let host = host::open()?;
            contact.host = Some(host.name().to_vec());
            nics.push(host);
        }

        let can_all_share = job.sites.iter().all(|other| other.host_id == site.host_id);
        let spans_hosts =
            !job.sites.iter().all(|other| other.host_id.shares_loopback(site.host_id));
        let mut open_fabric = || {
            let fabric = ofi::open(config, spans_hosts, tcp_interfaces(site, &job.sites))?;
            nics.extend(fabric.nics);
            contact.fabric = Some(fabric.address);
            Ok::<_, Error>(fabric.reason)
        };
        let reason = match kind {
            Kind::Local => "the local backend was asked for".into(),
            Kind::Host => "the host backend was asked for".into(),
            Kind::Fabric => open_fabric()?,
            Kind::Auto if can_all_share && !job.wants_fabric => {
                "all ranks are on this host, so they share pages and need no fabric".into()
            }
            Kind::Auto => match open_fabric() {
                Ok(reason) => format!("ranks on this host share pages; for others, {reason}"),
                Err(error) if can_all_share && config.interface.is_empty() => {
                    format!("ranks on this host share pages; others cannot be reached: {error}")
                }
                Err(error) => return Err(error),
            },
        };
        Ok(Self { nics, contact, reason })
    }
}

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

/// The best way from `ours` to `theirs`.
pub(super) fn route(ours: &Contact, theirs: &Contact) -> Result<Route> {
    let by = |rail, names| Ok(Route::in_order(theirs.secret, rail, names));
    if let (Some(_), Some(name)) = (&ours.local, &theirs.local)
        && LocalNic::exists(name)
    {
        return by(0, vec![name.clone()]);
    }
    if let (Some(_), Some(name)) = (&ours.host, &theirs.host)
        && ours.host_id == theirs.host_id
    {
        return by(1, vec![name.clone()]);
    }
    let (Some(our_fabric), Some(their_fabric)) = (&ours.fabric, &theirs.fabric) else {
        let (ours, theirs) = (offers(ours), offers(theirs));
        return Err(incompatible(format!(
            "it cannot be reached: it uses {theirs}, and this rank {ours}"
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
    let first_rail = 1 + usize::from(ours.host.is_some());
    let way = |(rail, place): (usize, usize)| Way {
        rail: first_rail + rail,
        place,
        name: their_fabric.rails[place].name.clone(),
    };
    let ways = pair_rails(&our_fabric.rails, &their_fabric.rails).into_iter().map(way).collect();
    Ok(Route { secret: theirs.secret, ways })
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
