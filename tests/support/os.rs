//! What the operating system says about a process.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A figure of /proc/PID/status, such as `VmRSS`, in bytes.
pub fn memory(pid: u32, name: &str) -> u64 {
    figure(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), name)
}

/// In bytes, what a line of `text` that starts with `name` gives in KiB.
pub fn figure(text: &str, name: &str) -> u64 {
    let line = text.lines().find_map(|line| line.strip_prefix(name)).expect(name);
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() << 10
}

/// The numbers of a process's open descriptors.
pub fn descriptors(pid: u32) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// Whether each thread's state in /proc is `state`.
pub fn all_threads_are(pid: u32, state: char) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let mut stats = threads.filter_map(|it| fs::read_to_string(it.path().join("stat")).ok());
    stats.all(|stat| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(state)))
}

/// The processor time of all this process's threads.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Runs a command of words without quotes, which must succeed, and gives its output.
#[track_caller]
pub fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().expect(line);
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The CPUs that a process's thread of this name may run on, as the kernel lists them.
pub fn cpus_of(pid: u32, thread: &str) -> Option<String> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let mut statuses =
        tasks.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok());
    let status = statuses.find(|it| it.starts_with(&format!("Name:\t{thread}\n")))?;
    status.lines().find_map(|it| it.strip_prefix("Cpus_allowed_list:\t")).map(String::from)
}
