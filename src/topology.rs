//! Where this host's NICs and CPUs are, from sysfs. What a sandbox hides is unknown.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cpus::Cpus;

const RDMA: &str = "/sys/class/infiniband";
const CXI: &str = "/sys/class/cxi";
const CLASSES: [&str; 3] = [RDMA, CXI, "/sys/class/net"];
const NODES: &str = "/sys/devices/system/node";

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    names.sort_unstable();
    names
}

/// The CPUs of each NUMA node.
pub(crate) fn numa_nodes() -> Vec<(u32, Cpus)> {
    let node = |name: String| {
        let cpus = read(Path::new(NODES).join(&name).join("cpulist")).parse().ok()?;
        Some((name.strip_prefix("node")?.parse().ok()?, cpus))
    };
    entries(NODES).into_iter().filter_map(node).collect()
}

/// The NUMA node that this thread is bound to, if it is.
pub(crate) fn own_node() -> Option<u32> {
    let ours = Cpus::of_this_thread();
    numa_nodes().into_iter().find(|(_, cpus)| ours.is_within(cpus)).map(|(node, _)| node)
}

/// What the host says about an interface or an RDMA device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hardware {
    pub node: Option<u32>,
    pub cpus: Cpus,
    /// The bridges that lead to it, and then itself. Devices under one switch sort together.
    pub pci_path: PathBuf,
    /// The speed of its fastest active RDMA port, in Gbit/s.
    pub rate: Option<u32>,
    pub is_infiniband: bool,
}

impl Hardware {
    pub fn of(name: &str) -> Self {
        let mut folders = CLASSES.iter().map(|class| Path::new(class).join(name));
        let Some(folder) = folders.find(|folder| folder.exists()) else { return Self::default() };
        let ports =
            entries(folder.join("ports")).into_iter().map(|it| folder.join("ports").join(it));
        let active =
            Vec::from_iter(ports.filter(|port| read(port.join("state")).ends_with("ACTIVE")));
        let rate = |port: &PathBuf| read(port.join("rate")).split([' ', '.']).next()?.parse().ok();
        Self {
            node: read(folder.join("device/numa_node")).parse().ok(),
            cpus: read(folder.join("device/local_cpulist")).parse().unwrap_or_default(),
            pci_path: fs::canonicalize(folder.join("device")).unwrap_or_default(),
            rate: active.iter().map(|port| rate(port).unwrap_or(0)).max(),
            is_infiniband: active.iter().any(|port| read(port.join("link_layer")) == "InfiniBand"),
        }
    }
}

/// Whether any of libfabric's RDMA providers may have a device.
pub(crate) fn has_rdma() -> bool {
    !entries(CXI).is_empty() || !active_rdma_devices().is_empty()
}

/// The RDMA devices that have an active port.
pub(crate) fn active_rdma_devices() -> Vec<String> {
    entries(RDMA).into_iter().filter(|name| Hardware::of(name).rate.is_some()).collect()
}
