//! Choosing a provider, and opening a NIC on each of its devices.

use std::collections::HashSet;

use libfabric_sys::Library;

use super::FabricNic;
use super::calls::Version;
use super::devices::{Device, Facts, Search, unavailable};
use super::memlock::Memlock;
use super::providers::{EFA_DIRECT, Medium, Provider};
use super::rdma::{Verdict, judge};
use super::real::{RealEndpoint, Starting, is_inherited, library, version};
use super::shm;
use crate::address::{FabricAddress, RailAddress};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_RAILS;
use crate::nic::Nic;
use crate::topology;

/// Why a device is unused, if the reason for the choice of provider says the rest.
pub(super) const NO_RDMA: &str = "no RDMA provider can be used";

/// What the choice needs to know about the rest of the job.
pub(crate) struct Surroundings {
    /// What tcp binds, unless a setting names its interfaces.
    pub tcp_interfaces: Result<Vec<String>>,
    /// The subnets that the job's other hosts are on. `None` if it has no other host.
    pub remote_networks: Option<HashSet<u64>>,
    /// The NUMA node that each of this host's ranks is bound to, and our place among them.
    pub nodes: Vec<Option<u32>>,
    pub local_rank: usize,
    /// Some rank cannot use efa-direct.
    pub avoids_efa_direct: bool,
}

impl Surroundings {
    /// Those of a rank that knows of no other.
    pub fn alone() -> Self {
        let tcp_interfaces = Ok(vec!["lo".into()]);
        Self {
            tcp_interfaces,
            remote_networks: None,
            nodes: vec![None],
            local_rank: 0,
            avoids_efa_direct: false,
        }
    }

    pub(super) fn is_routed(&self, network: u64) -> bool {
        self.remote_networks.as_ref().is_some_and(|theirs| !theirs.contains(&network))
    }
}

/// An open provider.
pub(crate) struct Fabric {
    /// One for each rail.
    pub nics: Vec<Box<dyn Nic>>,
    pub address: FabricAddress,
    /// Why this provider, and not a better one.
    pub reason: String,
    /// What became of each device that the provider offered.
    pub verdicts: Vec<(String, Verdict)>,
    /// A setting named the provider or its devices.
    is_named: bool,
}

/// Opens the provider that `config` names, or the best that works.
pub(crate) fn open(config: &Config, surroundings: &Surroundings) -> Result<Fabric> {
    // A misspelt name is the better error, even where libfabric is missing.
    candidates(&config.provider, Version::default())?;
    let (_starting, library) = (Starting::begin()?, library()?);
    let fabric = choose(library, config, surroundings)?;
    // One warning for a host is enough.
    if !fabric.is_named && surroundings.local_rank == 0 {
        fabric.warn_of_idle_devices();
    }
    Ok(fabric)
}

impl Fabric {
    /// Why no rank of this host uses an active RDMA device, if none does.
    pub(super) fn passes_over(&self, device: &str) -> Option<String> {
        match self.verdicts.iter().find(|(name, _)| name == device) {
            Some((_, Verdict::Used(_) | Verdict::LeftToOthers)) => None,
            Some((_, Verdict::PassedOver(why))) => Some(why.clone()),
            None if self.is_named => {
                Some("a setting names other devices, or another provider".into())
            }
            None if self.nics[0].traits().has_equal_rails => Some(format!(
                "{} offers no usable address on it; verbs needs an IP address",
                self.address.provider
            )),
            None => Some(NO_RDMA.into()),
        }
    }

    fn warn_of_idle_devices(&self) {
        let idle = topology::active_rdma_devices().into_iter();
        let idle = Vec::from_iter(idle.filter_map(|name| Some((self.passes_over(&name)?, name))));
        for alike in idle.chunk_by(|a, b| a.0 == b.0) {
            let names = Vec::from_iter(alike.iter().map(|(_, name)| name.as_str())).join(", ");
            let why = if alike[0].0 == NO_RDMA { &self.reason } else { &alike[0].0 };
            log::warn!("not using the active RDMA device(s) {names}: {why}");
        }
    }
}

fn candidates(name: &str, version: Version) -> Result<Vec<Provider>> {
    let names = if name == "auto" { &Provider::AUTOMATIC[..] } else { &[name] };
    let rows = names.iter().map(|name| Provider::find(name, version));
    rows.collect::<Option<_>>().ok_or_else(|| {
        let known = Provider::table(version).map(|provider| provider.alias).join(", ");
        Error::invalid(format!("unknown provider {name:?}; the providers are auto, efa, {known}"))
    })
}

/// Opens the first of the providers that `config` allows that works.
pub(super) fn choose(
    library: &'static Library,
    config: &Config,
    surroundings: &Surroundings,
) -> Result<Fabric> {
    let mut passed_over = String::new();
    let mut last = unavailable("no provider was tried");
    for provider in candidates(&config.provider, version(library))? {
        let is_exact = config.provider == provider.alias;
        let alias = if is_exact { provider.alias } else { provider.family() };
        let provider =
            if is_exact { provider } else { best_fabric(library, provider, surroundings) };
        match open_provider(library, &provider, config, surroundings) {
            Ok(mut fabric) => {
                let name = provider.exact_name();
                let reason = match config.provider.as_str() {
                    "auto" => format!("{name} is the best provider that works{passed_over}"),
                    "efa" => format!("efa was asked for, and {name} is its best fabric here"),
                    _ => format!("{name} was asked for"),
                };
                fabric.reason.insert_str(0, &reason);
                return Ok(fabric);
            }
            Err(error) => {
                let message = format!("provider {alias} cannot be used: {error}{passed_over}");
                last = Error::new(error.kind(), message);
                passed_over += &format!("; not {alias} ({error})");
            }
        }
    }
    Err(last)
}

/// efa-direct in place of efa, where the devices, the library and the other ranks have it.
pub(super) fn best_fabric(
    library: &'static Library,
    provider: Provider,
    surroundings: &Surroundings,
) -> Provider {
    let direct = Provider::find(EFA_DIRECT, version(library)).filter(|direct| {
        provider.name == direct.name
            && !surroundings.avoids_efa_direct
            && Search::new(library, direct, &Config::default()).devices(&[]).is_ok()
    });
    direct.unwrap_or(provider)
}

/// Providers open under any limit, and fail only when a peer calls, which that peer alone sees.
fn check_memlock(provider: &Provider, rails: usize) -> Result<Option<Memlock>> {
    let is_set = |name: &&str| std::env::var_os(name).is_some();
    let is_resized = provider.alias == "verbs"
        && ["FI_OFI_RXM_BUFFER_SIZE", "FI_OFI_RXM_EAGER_LIMIT"].iter().any(is_set);
    let memlock = Memlock::binding(rails, if is_resized { 0 } else { provider.locks });
    match memlock.filter(|_| provider.medium == Medium::Rdma) {
        Some(memlock) if !memlock.is_enough() => Err(unavailable(memlock.advice(0, 0))),
        memlock => Ok(memlock),
    }
}

/// Each device that the provider offers, with what is to become of it.
fn plan(
    search: &Search<'_>,
    config: &Config,
    surroundings: &Surroundings,
) -> Result<Vec<(Device, Verdict)>> {
    let is_named = !config.interface.is_empty();
    let (wanted, why) = match search.provider.medium {
        Medium::SharedMemory if surroundings.remote_networks.is_some() => {
            return Err(unavailable("it cannot reach the job's other hosts"));
        }
        Medium::SharedMemory => (Vec::new(), "it is the only one"),
        _ if is_named => (config.interface.clone(), "the interface setting names it"),
        Medium::Sockets => (surroundings.tcp_interfaces.clone()?, "it reaches the job's hosts"),
        Medium::Rdma => {
            let devices = search.devices(&[])?;
            let verdicts = judge(&Vec::from_iter(devices.iter().map(|it| &it.facts)), surroundings);
            return Ok(devices.into_iter().zip(verdicts).collect());
        }
    };
    Ok(search.devices(&wanted)?.into_iter().map(|it| (it, Verdict::Used(why.into()))).collect())
}

/// Opens the devices that `config` names, or else this rank's share of those that work.
pub(super) fn open_provider(
    library: &'static Library,
    provider: &Provider,
    config: &Config,
    surroundings: &Surroundings,
) -> Result<Fabric> {
    let mut planned = plan(&Search::new(library, provider, config), config, surroundings)?;
    if provider.name == "efa" && is_inherited() {
        return Err(unavailable(
            "this process was forked after its parent had loaded libfabric, and so has the parent's \
             devices; fork before that `open`, or start a new program (multiprocessing: \"spawn\")",
        ));
    }
    // Others' devices come last, to stand in if none of ours opens.
    planned.sort_by_key(|(_, verdict)| !matches!(verdict, Verdict::Used(_)));
    let rails = planned.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Used(_))).count();
    let provider = &provider.for_rails(rails.min(MAX_RAILS));
    let memlock = check_memlock(provider, rails.min(MAX_RAILS))?;
    let address = FabricAddress {
        provider: provider.exact_name().into(),
        version: version(library),
        loopback: provider.medium != Medium::Rdma,
        rails: Vec::new(),
    };
    let mut fabric = Fabric {
        nics: Vec::new(),
        address,
        reason: String::new(),
        verdicts: Vec::new(),
        is_named: config.provider != "auto" || !config.interface.is_empty(),
    };
    let mut first_failure = None;
    for (device, verdict) in planned {
        let name = device.name.clone();
        let mut verdict = match verdict {
            Verdict::LeftToOthers if fabric.nics.is_empty() => {
                Verdict::Used("none of this rank's share opened".into())
            }
            Verdict::Used(_) if fabric.nics.len() == MAX_RAILS => {
                Verdict::PassedOver(format!("a rank has at most {MAX_RAILS} rails"))
            }
            verdict => verdict,
        };
        if matches!(verdict, Verdict::Used(_))
            && let Err(error) = fabric.add(device, provider, memlock)
        {
            let error = Error::new(error.kind(), format!("on {name}, {error}"));
            // Going on with fewer devices would leave no locked memory for any batch.
            if provider.medium != Medium::Rdma
                || !config.interface.is_empty()
                || error.kind() == ErrorKind::OutOfMemory
            {
                return Err(error);
            }
            fabric.reason += &format!("; a device was left out ({error})");
            verdict = Verdict::PassedOver(error.to_string());
            first_failure.get_or_insert(error);
        }
        fabric.verdicts.push((name, verdict));
    }
    if let Some(error) = first_failure.filter(|_| fabric.nics.is_empty()) {
        return Err(error);
    }
    fabric.explain_rails(surroundings);
    Ok(fabric)
}

impl Fabric {
    fn add(&mut self, device: Device, provider: &Provider, memlock: Option<Memlock>) -> Result<()> {
        let Device { name: device, facts: Facts { ip, network, .. }, info } = device;
        let name = (provider.medium == Medium::SharedMemory).then(shm::new_name).transpose()?;
        let endpoint = RealEndpoint::open(info, provider, &device, name.as_deref(), memlock)
            .map_err(|error| match memlock.filter(|_| error.kind() == ErrorKind::OutOfMemory) {
                Some(memlock) => {
                    Error::new(error.kind(), format!("{error}; {}", memlock.advice(0, 0)))
                }
                None => error,
            })?;
        let nic = FabricNic::new(endpoint, provider.clone(), crate::random()?)?;
        self.address.loopback &= ip.is_none_or(|ip| ip.is_loopback());
        self.address.rails.push(RailAddress { device, name: nic.name().into(), network });
        self.nics.push(Box::new(nic));
        Ok(())
    }

    fn explain_rails(&mut self, Surroundings { nodes, .. }: &Surroundings) {
        let others = self.verdicts.iter().filter(|(_, it)| *it == Verdict::LeftToOthers).count();
        if others > 0 {
            let (ours, ranks) = (self.nics.len(), nodes.len());
            self.reason += &format!(
                "; the host's {ranks} ranks share out {} devices, and this one has {ours}",
                ours + others
            );
        }
        if self.nics.iter().any(|nic| nic.traits().reads_need_polling) {
            self.reason += "; reads may be served in software, which is slower (device reads need \
                            Nitro v4 or p4d; libfabric 1.17 uses them only under \
                            FI_EFA_USE_DEVICE_RDMA=1, and cannot say whether it does)";
        }
    }
}
