//! Which processes of one host were started together.
//!
//! Ranks with no launcher and no name have nothing else to tell their job from another. A wrong
//! "yes" here mixes two jobs' data, and a wrong "no" only asks for a name, so doubt means no.

use std::fmt;

use super::process::{Process, namespace};

/// Programs that run one command as their child, and no other beside it.
const WRAPPERS: [&str; 17] = [
    "cargo", "doas", "faketime", "flock", "gdb", "ltrace", "nsenter", "perf", "runuser", "setsid",
    "strace", "su", "sudo", "time", "timeout", "unshare", "uv",
];
const SHELLS: [&str; 4] = ["ash", "bash", "dash", "sh"];

/// A process id, and the time at which that process started.
type Id = (u32, u64);

/// A process and its parent, in a form that other processes can compare with their own.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Lineage {
    /// Where the process ids have their meaning. 0 if `/proc` does not say.
    host: u64,
    /// The rank that a launcher gave to this process or to an ancestor. Each of a launcher's
    /// ranks heads a family of its own.
    launched_as: u32,
    process: Id,
    parent: Option<Id>,
}

impl Lineage {
    pub fn current(launched_as: u32) -> Self {
        let (Ok(host), Ok(me)) = (namespace("pid"), Process::current()) else {
            return Self::default();
        };
        let parent = parent_of(&me).filter(|_| !is_adopted(&me));
        Self { host, launched_as, process: id(&me), parent: parent.as_ref().map(id) }
    }

    fn shares_host(self, other: Self) -> bool {
        self.host != 0 && self.host == other.host
    }

    fn can_be_related(self, other: Self) -> bool {
        self.shares_host(other) && self.launched_as == other.launched_as
    }

    pub fn is_same_process(self, other: Self) -> bool {
        self.shares_host(other) && self.process == other.process
    }

    /// Whether the two are one process, or a parent and its child.
    pub fn is_in_line_with(self, other: Self) -> bool {
        self.can_be_related(other)
            && (self.process == other.process
                || self.parent == Some(other.process)
                || other.parent == Some(self.process))
    }

    /// Whether the two are one process, a parent and its child, or siblings. Siblings that have
    /// each forked just the rest of a job of `ranks` look more like two jobs than one.
    pub fn is_related_to(self, other: Self, ranks: u32) -> bool {
        let are_siblings =
            self.can_be_related(other) && self.parent.is_some() && self.parent == other.parent;
        let heads_a_job = |it: Self| Process::forks_of(it.process.0) + 1 == ranks as usize;
        self.is_in_line_with(other) || are_siblings && !(heads_a_job(self) && heads_a_job(other))
    }

    /// Whether this process, which `self` describes, and `other` were left running by one script.
    ///
    /// Only their process group remains of that script, and several scripts may share a group.
    /// But a script that has ended has started all its ranks, so a second job would show as more
    /// than `ranks` processes.
    pub fn is_orphaned_with(self, other: Self, ranks: u32) -> bool {
        let Ok(me) = Process::current() else { return false };
        if !self.can_be_related(other) || !is_adopted(&me) {
            return false;
        }
        let executable = me.executable();
        let orphans = Process::all()
            .filter(|it| it.group == me.group && it.executable() == executable)
            .filter(is_adopted);
        let orphans: Vec<_> = orphans.map(|it| id(&it)).collect();
        orphans.len() == ranks as usize && orphans.contains(&other.process)
    }

    /// Whether `other` is known to have ended, which it never is on another host.
    pub fn has_outlived(self, other: Self) -> bool {
        self.shares_host(other) && Process::has_ended(other.process.0, other.process.1)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let numbers = text.split('-').map(|number| u64::from_str_radix(number, 16).ok());
        let [host, launched_as, pid, start, parent, parent_start] =
            numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        let parent = (parent != 0).then_some((parent as u32, parent_start));
        Some(Self { host, launched_as: launched_as as u32, process: (pid as u32, start), parent })
    }
}

impl fmt::Display for Lineage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, launched_as, process: (pid, start), parent } = self;
        let (parent, parent_start) = parent.unwrap_or_default();
        write!(f, "{host:x}-{launched_as:x}-{pid:x}-{start:x}-{parent:x}-{parent_start:x}")
    }
}

fn id(process: &Process) -> Id {
    (process.pid, process.start)
}

/// The process that asked for `child` to be started: its nearest ancestor that is no go-between.
pub(super) fn parent_of(child: &Process) -> Option<Process> {
    child.ancestors().find(|ancestor| !is_go_between(ancestor))
}

fn is_go_between(process: &Process) -> bool {
    let name = process.name.as_str();
    WRAPPERS.contains(&name)
        || match &process.arguments()[..] {
            [_, option, script, ..] if SHELLS.contains(&name) => {
                option.starts_with('-')
                    && !option.starts_with("--")
                    && option.ends_with('c')
                    && runs_one_command_at_a_time(script)
            }
            // Python's fork server. The processes that it forks keep its arguments.
            arguments => {
                arguments.iter().any(|it| it.starts_with("from multiprocessing.forkserver import"))
                    && process.ancestors().next().is_some_and(|it| it.arguments() != arguments)
            }
        }
}

/// A shell that may run two commands at once may be the parent of a whole job.
fn runs_one_command_at_a_time(script: &str) -> bool {
    let script = script.replace("&&", ";").replace("||", ";").replace(">&", ">");
    let runs_unseen_code = |word: &str| {
        [".", "source", "eval", "coproc"].contains(&word)
            || std::env::var_os(format!("BASH_FUNC_{word}%%")).is_some()
    };
    let mut words = script.split(|c: char| c.is_whitespace() || ";()".contains(c));
    !["&", "|", "<(", ">("].iter().any(|mark| script.contains(mark)) && !words.any(runs_unseen_code)
}

/// Whether its parent is the kind that takes in orphans or starts services, whose children have
/// nothing to do with each other.
fn is_adopted(process: &Process) -> bool {
    let Some(parent) = parent_of(process) else { return false };
    let go_betweens = process.ancestors().take_while(|ancestor| ancestor.pid != parent.pid);
    let child = go_betweens.last().unwrap_or_else(|| process.clone());
    if parent.name == "systemd" {
        return true;
    }
    // A child has its parent's session, unless it has made one of its own. In a container, the
    // first process may be the program that starts the ranks.
    parent.session != child.session
        && (child.session != child.pid || parent.pid == 1 && parent.name != process.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_that_cannot_start_two_ranks_is_looked_through() {
        for script in ["rank 0", "cd /tmp && rank 0 >log 2>&1", "sleep 1; rank $(cat n) || exit"] {
            assert!(runs_one_command_at_a_time(script), "{script}");
        }
        for script in ["a & b", "a&&b&c", "a | b", "a <(b)", ". ./job", "cd x;eval $job", "a &>b c"]
        {
            assert!(!runs_one_command_at_a_time(script), "{script}");
        }
    }

    #[test]
    fn equal_process_ids_on_another_host_are_strangers_of_unknown_health() {
        let me = Lineage::current(0);
        assert!(Lineage::parse(&me.to_string()).is_some_and(|read| read == me));
        assert!(me.is_related_to(me, 2) && !me.has_outlived(me));
        let earlier = Lineage { process: (me.process.0, me.process.1 ^ 1), ..me };
        assert!(me.has_outlived(earlier));
        assert!(!me.is_related_to(Lineage { host: !me.host, ..me }, 2));
        assert!(!me.has_outlived(Lineage { host: !me.host, ..earlier }));
    }
}
