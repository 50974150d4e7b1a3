//! The limit on locked memory, against which the kernel counts each registration on each rail.

use rustix::thread::{CapabilitySet, capabilities};

/// What a rail's own packet buffers lock, at most.
const PACKETS: u64 = 1 << 20;

/// The soft limit, or `None` if there is none.
pub(super) fn limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    Some(limit.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)
}

/// A limit that applies to this process, and what its rails take of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memlock {
    limit: u64,
    rails: u64,
    /// What the provider itself locks for each rail.
    provider_locks: u64,
}

impl Memlock {
    pub(super) fn binding(rails: usize, provider_locks: u64) -> Option<Self> {
        let exempt =
            capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
        limit().filter(|_| !exempt).map(|limit| Self { limit, rails: rails as u64, provider_locks })
    }

    fn need(self, registered: u64) -> u64 {
        self.rails * (self.provider_locks + registered.max(PACKETS))
    }

    /// Whether the rails can open, with no batch.
    pub(super) fn is_enough(self) -> bool {
        self.limit >= self.need(0)
    }

    /// The limit, the need for `more` bytes on each rail besides those `registered`, and the fix.
    pub(super) fn advice(self, registered: u64, more: u64) -> String {
        // If the sum seems to fit, then something that it leaves out has taken the room.
        let need = Some(self.need(registered + more)).filter(|&need| need > self.limit);
        let need =
            need.unwrap_or(self.limit + if more > 0 { self.rails * more } else { self.need(0) });
        format!(
            "the limit on locked memory is {} KiB and at least {} KiB are needed, for {} device(s) \
             that each lock every long batch too; raise it with `ulimit -l unlimited` (memlock in \
             /etc/security/limits.conf, LimitMEMLOCK in systemd, --ulimit memlock=-1 in Docker)",
            self.limit / 1024,
            need.div_ceil(1024),
            self.rails,
        )
    }
}
