//! Which NICs a built-in backend opens.

use crate::address::{Contact, HostId, WIRE_VERSION};
use crate::bootstrap::interfaces::{Site, tcp_interfaces};
use crate::codec::{Reader, Writer};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::key::Rank;
use crate::local::LocalNic;
use crate::nic::Nic;
use crate::{host, ofi, topology};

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

/// What a rank tells the others in the first round of a bootstrap.
#[derive(Clone)]
pub(super) struct Hello {
    /// It was told to use the fabric, or has found that it must.
    pub wants_fabric: bool,
    /// The name of its same-host NIC, or nothing.
    pub host: Vec<u8>,
    /// The NUMA node that it is bound to.
    pub node: Option<u32>,
    pub site: Site,
}

/// What an earlier round of the bootstrap has shown.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Lessons {
    /// Ranks that meant to share pages cannot.
    pub needs_fabric: bool,
    /// Only some of the ranks have efa-direct.
    pub avoids_efa_direct: bool,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![WIRE_VERSION, self.wants_fabric.into()];
        out.short(&self.host).u32(self.node.unwrap_or(u32::MAX)).put(&self.site.encode());
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(&[WIRE_VERSION])?);
        let (wants_fabric, host) = (reader.u8()? != 0, reader.short()?.to_vec());
        let node = Some(reader.u32()?).filter(|&node| node != u32::MAX);
        Some(Self { wants_fabric, host, node, site: Site::decode(reader.0)? })
    }
}

/// The NICs of one rank. The in-process one is rail 0, and the same-host one follows it.
pub(super) struct Wiring {
    kind: Kind,
    pub nics: Vec<Box<dyn Nic>>,
    pub contact: Contact,
    pub hello: Hello,
    /// Why `auto` has no same-host NIC.
    no_host: Option<Error>,
    lessons: Lessons,
}

impl Wiring {
    /// Opens all but the fabric, which depends on where the other ranks are.
    pub fn begin(config: &Config, lessons: Lessons) -> Result<Self> {
        let (kind, site, local) = (Kind::of(config)?, Site::current(), LocalNic::open()?);
        let mut contact =
            Contact { secret: crate::random()?, host_id: site.host_id, ..Contact::default() };
        contact.local = (kind == Kind::Local).then(|| local.name().to_vec());
        let (mut nics, mut no_host) = (vec![Box::new(local) as Box<dyn Nic>], None);
        if matches!(kind, Kind::Auto | Kind::Host) {
            match host::open() {
                Ok(host) => {
                    contact.host = Some(host.name().to_vec());
                    nics.push(host);
                }
                Err(error) if kind == Kind::Auto => no_host = Some(error),
                Err(error) => return Err(error),
            }
        }
        let wants_fabric =
            lessons.needs_fabric || kind == Kind::Fabric || !config.interface.is_empty();
        let hello = Hello {
            wants_fabric,
            host: contact.host.clone().unwrap_or_default(),
            node: topology::own_node(),
            site,
        };
        Ok(Self { kind, nics, contact, hello, no_host, lessons })
    }

    /// Opens the fabric if it may be needed, and says why the NICs are what they are. `job` has
    /// every rank's hello, or is `None` if peers may join by hand from anywhere.
    pub fn finish(&mut self, config: &Config, rank: Rank, job: Option<&[Hello]>) -> Result<String> {
        let (ours, others) = (self.hello.site.host_id, job.unwrap_or_default());
        let spans_hosts = !others.iter().all(|other| other.site.host_id.shares_loopback(ours));
        let obstacle = match &self.no_host {
            _ if others.len() == 1 => None,
            Some(error) => Some(error.to_string()),
            None if spans_hosts => Some("the job spans hosts or network namespaces".into()),
            None => {
                (0..).zip(others).find_map(|(rank, other): (u32, _)| match other.site.host_id {
                    _ if other.host.is_empty() => Some(format!("rank {rank} does not share pages")),
                    HostId { user, .. } if user != ours.user => Some(format!(
                        "rank {rank} runs as user {user}, and this rank as {}",
                        ours.user
                    )),
                    _ => None,
                })
            }
        };
        let is_wanted = job.is_none() || others.iter().any(|other| other.wants_fabric);
        let sharing = match &self.no_host {
            Some(error) => format!("no pages are shared ({error});"),
            None => "ranks on this host share pages where they may; for others,".into(),
        };
        let kind = self.kind;
        let mut open_fabric = || {
            let fabric = ofi::open(config, &self.surroundings(rank, others))?;
            self.nics.extend(fabric.nics);
            self.contact.fabric = Some(fabric.address);
            Ok::<_, Error>(fabric.reason)
        };
        Ok(match kind {
            Kind::Local => "the local backend was asked for".into(),
            Kind::Host => "the host backend was asked for".into(),
            Kind::Fabric => open_fabric()?,
            Kind::Auto if obstacle.is_none() && !is_wanted => {
                "all ranks are on this host, so they share pages and need no fabric".into()
            }
            Kind::Auto => match (open_fabric(), obstacle) {
                (Ok(reason), _) => format!("{sharing} {reason}"),
                (Err(error), Some(obstacle)) => {
                    let message = format!("{error}; the network is needed because {obstacle}");
                    return Err(Error::new(error.kind(), message));
                }
                (Err(error), None) if !config.interface.is_empty() => return Err(error),
                (Err(error), None) => {
                    format!("ranks on this host share pages; others cannot be reached: {error}")
                }
            },
        })
    }

    fn surroundings(&self, rank: Rank, job: &[Hello]) -> ofi::Surroundings {
        let mut surroundings = ofi::Surroundings::alone();
        let sites = Vec::from_iter(job.iter().map(|other| other.site.clone()));
        surroundings.tcp_interfaces = tcp_interfaces(&self.hello.site, &sites);
        surroundings.avoids_efa_direct = self.lessons.avoids_efa_direct;
        let is_here = |other: &&Hello| other.site.host_id.shares_loopback(self.hello.site.host_id);
        let (here, elsewhere): (Vec<_>, Vec<_>) = job.iter().partition(is_here);
        if !here.is_empty() {
            surroundings.nodes = here.iter().map(|other| other.node).collect();
            surroundings.local_rank = job.iter().take(rank.0 as usize).filter(is_here).count();
        }
        let networks = elsewhere.iter().flat_map(|other| other.site.networks());
        surroundings.remote_networks = (!elsewhere.is_empty()).then(|| networks.collect());
        surroundings
    }

    /// Whether this rank has no fabric, and is kept from the next rank's pages. If the ranks of a
    /// host fall into groups that are kept apart, the last of some group finds that out.
    pub fn is_cut_off(&self, rank: Rank, job: &[Hello]) -> bool {
        let next = job.iter().cycle().nth(rank.0 as usize + 1);
        self.kind == Kind::Auto
            && self.contact.fabric.is_none()
            && next.is_some_and(|next| host::probe(&next.host).is_err())
    }
}
