//! The counters of the stand-in EFA devices that `ci/efa-run` provides.

use std::path::PathBuf;

/// `tests/efa-device/counters.h` has the layout of a process's file.
const NAMES_LEN: usize = 256;

fn directory() -> Option<PathBuf> {
    std::env::var_os("BT_TEST_EFA_DIRECTORY").map(PathBuf::from)
}

/// Whether this process runs on the stand-in.
pub fn is_stand_in() -> bool {
    directory().is_some()
}

/// Whether the stand-in has no RDMA read, so that libfabric emulates it with messages.
pub fn lacks_reads() -> bool {
    std::env::var("BT_TEST_EFA_READ").is_ok_and(|it| it == "0")
}

/// A counter, such as `read_bytes`, over all of a process's devices. The process may have died.
pub fn total(pid: u32, name: &str) -> u64 {
    column(pid, name)[0]
}

/// A counter for each of the 32 devices that a process can have, in order of PCI address.
pub fn by_device(pid: u32, name: &str) -> Vec<u64> {
    column(pid, name).split_off(1)
}

fn column(pid: u32, name: &str) -> Vec<u64> {
    let directory = directory().expect("run this test with ci/efa-run");
    let file = std::fs::read(directory.join(format!("counters/{pid}"))).unwrap();
    let (names, rows) = file.split_at(NAMES_LEN);
    let names: Vec<_> = str::from_utf8(names).unwrap().lines().next().unwrap().split(' ').collect();
    let index = names.iter().position(|it| *it == name).expect(name);
    let numbers = rows.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
    numbers.skip(index).step_by(names.len()).collect()
}
