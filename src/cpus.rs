//! Sets of CPUs, and which of them the library's threads run on.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Whether an OpenMP runtime is told to bind the main thread, which it may do before this library loads.
fn openmp_binds() -> bool {
    let says = |name| {
        let value = std::env::var(name).ok().filter(|it| !it.trim().is_empty())?.to_lowercase();
        Some(!value.split(',').any(|word| ["false", "none", "disabled"].contains(&word.trim())))
    };
    // An earlier one overrides the later ones.
    ["KMP_AFFINITY", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"].into_iter().find_map(says)
        == Some(true)
}

/// CPUs by number. The text form is the kernel's, such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cpus(Arc<BTreeSet<usize>>);

/// What the process was allowed when this library was loaded, before the program bound any thread.
static AT_LOAD: OnceLock<CpuSet> = OnceLock::new();

/// The number has it run before the program's own constructors.
#[unsafe(link_section = ".init_array.00200")]
static NOTE_AT_LOAD: extern "C" fn() = {
    extern "C" fn note() {
        let _ = sched_getaffinity(None).map(|allowed| AT_LOAD.get_or_init(|| allowed));
    }
    note
};

impl Cpus {
    fn in_set(set: &CpuSet) -> Self {
        (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
    }

    pub fn of_this_thread() -> Self {
        sched_getaffinity(None).map(|set| Self::in_set(&set)).unwrap_or_default()
    }

    /// All that the process's cgroup permits. The kernel cuts a thread's request down to those.
    pub fn permitted() -> Self {
        let ask = || (0..CpuSet::MAX_CPU).collect::<Self>().bind().map(|()| Self::of_this_thread());
        let answer = std::thread::scope(|scope| {
            crate::os::spawn_in(scope, "bt-open", ask).ok()?.join().ok()?.ok()
        });
        answer.unwrap_or_else(Self::of_this_thread)
    }

    /// Those that the launcher gave the process, as far as that can be told from a thread that the
    /// program may have bound since.
    pub fn of_this_process() -> Self {
        // This reference makes the linker take the entry from a static library too.
        std::hint::black_box(&NOTE_AT_LOAD);
        if openmp_binds() {
            return Self::permitted();
        }
        AT_LOAD.get().map(Self::in_set).unwrap_or_default().or(&Self::of_this_thread())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn and(&self, other: &Self) -> Self {
        self.0.intersection(&other.0).copied().collect()
    }

    pub fn or(&self, other: &Self) -> Self {
        self.0.union(&other.0).copied().collect()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Has this thread run on these. With none, it stays where it is.
    pub fn bind(&self) -> std::io::Result<()> {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&cpu| set.set(cpu));
        if self.is_empty() { Ok(()) } else { Ok(sched_setaffinity(None, &set)?) }
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(Arc::new(cpus.into_iter().collect()))
    }
}

impl FromStr for Cpus {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        Ok(ranges.ok_or(())?.into_iter().flatten().collect())
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = Vec::from_iter(self.0.iter());
        let runs = all.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&Vec::from_iter(runs).join(","))
    }
}

/// Where one transport's threads run. A thread whose set is empty stays where its starter was.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Affinity {
    pub polling: Cpus,
    pub helping: Cpus,
}

impl Affinity {
    /// `near` are the CPUs of the NICs' NUMA nodes, and `opener` those of the calling thread.
    pub fn automatic(allowed: Cpus, near: &Cpus, opener: &Cpus) -> Self {
        let near = near.and(&allowed);
        // Distance costs less than sharing one core with a thread that computes.
        let is_useless = near.is_empty() || near.len() == 1 && near == *opener;
        Self { polling: if is_useless { allowed.clone() } else { near }, helping: allowed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpus(text: &str) -> Cpus {
        text.parse().unwrap()
    }

    #[test]
    fn a_list_is_read_and_written_as_the_kernel_does() {
        assert_eq!(cpus(" 8,0-2, 3,10-11\n").to_string(), "0-3,8,10-11");
        for bad in ["", "3-1", "a", "1,,2", "0-99999999999", "-1"] {
            assert_eq!(bad.parse::<Cpus>(), Err(()), "{bad}");
        }
    }

    #[test]
    fn polling_is_near_the_nics_within_what_is_allowed() {
        let polling = |allowed, near, opener| {
            Affinity::automatic(cpus(allowed), &cpus(near), &cpus(opener)).polling.to_string()
        };
        assert_eq!(polling("0-15", "8-31", "0"), "8-15");
        assert_eq!(polling("0-7", "8-15", "0"), "0-7");
        assert_eq!(polling("0-1", "0", "0"), "0-1");
    }
}
