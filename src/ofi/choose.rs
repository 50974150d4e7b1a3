//! Choosing a provider, and opening a NIC on each of its devices.

use libfabric_sys::Library;
use rustix::thread::{CapabilitySet, capabilities};

use super::FabricNic;
use super::calls::Version;
use super::devices::{Device, Search, unavailable};
use super::providers::{Medium, Provider};
use super::real::{RealEndpoint, Starting, library, memlock_limit, version};
use super::registry::memlock_advice;
use super::shm;
use crate::address::{FabricAddress, RailAddress};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::nic::{AfterLapse, Nic};

/// An open provider.
pub(crate) struct Fabric {
    /// One for each rail.
    pub nics: Vec<Box<dyn Nic>>,
    pub address: FabricAddress,
    /// Why this provider, and not a better one.
    pub reason: String,
}

/// Opens the provider that `config` names, or the best that works. tcp binds `tcp_interfaces`
/// unless `config` names its own.
pub(crate) fn open(
    config: &Config,
    spans_hosts: bool,
    tcp_interfaces: Result<Vec<String>>,
) -> Result<Fabric> {
    // A misspelt name is the better error, even where libfabric is missing.
    candidates(&config.provider, Version::default())?;
    let (_starting, library) = (Starting::begin()?, library()?);
    let (mut fabric, reason) = choose(config, version(library), |provider| {
        let wanted = match provider.medium {
            Medium::SharedMemory if spans_hosts => {
                return Err(unavailable("it cannot reach the job's other hosts"));
            }
            Medium::Sockets if config.interface.is_empty() => {
                let names = tcp_interfaces.clone()?;
                if names.is_empty() { vec!["lo".into()] } else { names }
            }
            _ => config.interface.clone(),
        };
        open_provider(library, provider, &wanted, config.port)
    })?;
    fabric.reason.insert_str(0, &reason);
    Ok(fabric)
}

fn candidates(name: &str, version: Version) -> Result<Vec<Provider>> {
    let names = if name == "auto" { &Provider::AUTOMATIC[..] } else { &[name] };
    let rows = names.iter().map(|name| Provider::find(name, version));
    rows.collect::<Option<_>>().ok_or_else(|| {
        let known = Provider::table(version).map(|provider| provider.alias).join(", ");
        Error::invalid(format!("unknown provider {name:?}; the providers are auto, {known}"))
    })
}

/// The first result of `attempt` among the providers that `config` allows, and the reason for it.
pub(super) fn choose<T>(
    config: &Config,
    version: Version,
    mut attempt: impl FnMut(&Provider) -> Result<T>,
) -> Result<(T, String)> {
    let mut passed_over = String::new();
    let mut last = unavailable("no provider was tried");
    for provider in candidates(&config.provider, version)? {
        let Provider { alias, name, .. } = provider;
        match attempt(&provider) {
            Ok(found) if config.provider == "auto" => {
                return Ok((found, format!("{name} is the best provider that works{passed_over}")));
            }
            Ok(found) => return Ok((found, format!("{name} was asked for"))),
            Err(error) => {
                let message = format!("provider {alias} cannot be used: {error}{passed_over}");
                last = Error::new(error.kind(), message);
                passed_over += &format!("; not {alias} ({error})");
            }
        }
    }
    Err(last)
}

/// The limit on locked memory, unless this process is exempt from it.
fn binding_memlock() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
    memlock_limit().filter(|_| !exempt)
}

/// verbs opens under any limit, and fails only when a peer connects, which that peer alone sees.
fn check_memlock(provider: &Provider, rails: usize) -> Result<()> {
    let need = provider.locks * rails as u64;
    let resized = ["FI_OFI_RXM_BUFFER_SIZE", "FI_OFI_RXM_EAGER_LIMIT"];
    match binding_memlock() {
        Some(limit)
            if limit < need && resized.iter().all(|name| std::env::var_os(name).is_none()) =>
        {
            Err(unavailable(memlock_advice(limit, need)))
        }
        _ => Ok(()),
    }
}

/// Opens the `wanted` devices, or if there are none, every device that works.
pub(super) fn open_provider(
    library: &'static Library,
    provider: &Provider,
    wanted: &[String],
    port: u16,
) -> Result<Fabric> {
    let devices = Search { library, provider, port }.devices(wanted)?;
    check_memlock(provider, devices.len())?;
    let address = FabricAddress {
        provider: provider.name.into(),
        version: version(library),
        loopback: provider.medium != Medium::Rdma,
        rails: Vec::new(),
    };
    let mut fabric = Fabric { nics: Vec::new(), address, reason: String::new() };
    let mut first_failure = None;
    for Device { name: device, ip, info } in devices {
        let name = (provider.medium == Medium::SharedMemory).then(shm::new_name).transpose()?;
        let nic = RealEndpoint::open(info, provider, &device, name.as_deref(), binding_memlock())
            .and_then(|endpoint| FabricNic::new(endpoint, provider.clone(), crate::random()?))
            .map_err(|error| Error::new(error.kind(), format!("on {device}, {error}")));
        match nic {
            Ok(nic) => {
                if provider.name == "efa" && nic.traits().after_lapse == AfterLapse::Hold {
                    fabric.reason += &format!(
                        "; reads on {device} may be served in software, which is slower (device \
                         reads need Nitro v4 or p4d, and FI_EFA_USE_DEVICE_RDMA=1 before 1.18)"
                    );
                }
                fabric.address.loopback &= ip.is_none_or(|ip| ip.is_loopback());
                fabric.address.rails.push(RailAddress { device, name: nic.name().into() });
                fabric.nics.push(Box::new(nic));
            }
            Err(error) if wanted.is_empty() => {
                fabric.reason += &format!("; a device was left out ({error})");
                first_failure.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    match first_failure {
        Some(error) if fabric.nics.is_empty() => Err(error),
        _ => Ok(fabric),
    }
}
