//! What `/proc` says about the processes of this host.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io, iter};

/// One process, as it was when it was read.
#[derive(Clone)]
pub(super) struct Process {
    pub pid: u32,
    /// Ticks from boot until it started. They tell it from a later process with the same id.
    pub start: u64,
    /// The first 15 bytes of its program's name.
    pub name: String,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    /// It has ended, and waits for its parent to notice.
    is_zombie: bool,
}

impl Process {
    pub fn current() -> io::Result<Self> {
        Self::read("self")
    }

    fn read(pid: impl std::fmt::Display) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        Self::parse(&String::from_utf8_lossy(&stat)).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(stat: &str) -> Option<Self> {
        // The name may itself hold spaces and brackets.
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3).copied();
        Some(Self {
            pid: pid.parse().ok()?,
            start: field(22)?.parse().ok()?,
            name: name.into(),
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            // A main thread that ends before the other threads shows as a zombie too.
            is_zombie: field(3)? == "Z" && field(20)? == "1",
        })
    }

    /// Every running process that this one may see.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        pids.flat_map(Self::read).filter(|process| !process.is_zombie)
    }

    /// False if that cannot be told.
    pub fn has_ended(pid: u32, start: u64) -> bool {
        match Self::read(pid) {
            Ok(process) => process.is_zombie || process.start != start,
            Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        }
    }

    /// The number of its children that run on as copies of it.
    pub fn forks_of(pid: u32) -> usize {
        let Ok(arguments) = Self::read(pid).map(|parent| parent.arguments()) else { return 0 };
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let children: String =
            threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
        let children = children.split_whitespace().flat_map(Self::read);
        children.filter(|child| child.arguments() == arguments).count()
    }

    /// Its parent, that one's parent, and so on, as far as they can be seen.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        iter::successors(Self::read(self.parent).ok(), |child| Self::read(child.parent).ok())
    }

    pub fn executable(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/exe", self.pid)).ok()
    }

    pub fn arguments(&self) -> Vec<String> {
        self.strings("cmdline")
    }

    /// The `NAME=value` pairs that it started with, or none if they are another user's.
    pub fn environment(&self) -> Vec<String> {
        self.strings("environ")
    }

    fn strings(&self, file: &str) -> Vec<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
    }
}

/// A number for this process's namespace of a `kind` such as `pid`, which differs between hosts.
pub(super) fn namespace(kind: &str) -> io::Result<u64> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
    let inode = fs::metadata(format!("/proc/self/ns/{kind}"))?.ino();
    Ok(twox_hash::XxHash3_64::oneshot_with_seed(inode, &boot))
}
