//! How much memory a process can have before the kernel kills it.

use std::fs::read_to_string;
use std::path::Path;

/// The host's memory or, under Slurm or in a container, the control group's limit; plus swap.
pub(super) fn of_this_process() -> u64 {
    let host = rustix::system::sysinfo();
    let [ram, swap] = [host.totalram, host.totalswap].map(|it| it * u64::from(host.mem_unit));
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    limit(Path::new("/sys/fs/cgroup"), &groups).map_or(ram, |limit| limit.min(ram)) + swap
}

/// The lowest limit of the `groups` and their ancestors, in either version of the interface.
fn limit(root: &Path, groups: &str) -> Option<u64> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.into(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "500\n"),
            ("other/memory.max", "100\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(limit(root.path(), "0::/job/step\n"), Some(500));
        assert_eq!(limit(root.path(), "5:cpu:/other\n4:memory:/docker/1\n0::/\n"), Some(700));
        assert_eq!(limit(root.path(), "0::/\n"), None);
    }
}
