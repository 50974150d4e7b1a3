//! Making one connection to an owner, at whichever of its addresses first proves to be that owner.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use socket2::SockAddr;

use super::handshake::{Hello, Id, Purpose, VERDICT_LEN, Verdict};
use super::socket::{self, Holder, Partial, Result, Socket, errno};
use super::{LEAST_PATIENCE, Shared};
use crate::address::Secret;
use crate::nic::Refusal;

/// An owner, as its address gives it.
pub(super) struct Target {
    pub id: Id,
    pub secret: Secret,
    /// The likeliest first.
    pub addresses: Vec<SockAddr>,
    /// The first of them has answered.
    pub is_found: bool,
}

/// A connection to one address.
struct Call {
    socket: Socket,
    to: SockAddr,
    hello: Hello,
    /// `None` until the hello has been sent.
    verdict: Option<Partial<VERDICT_LEN>>,
}

/// The error of a call that reached something other than the owner.
const IMPOSTOR: Errno = Errno::IDRM;

impl Call {
    fn begin(shared: &mut Shared, holder: Holder, to: SockAddr, hello: Hello) -> Result<Self> {
        let raw = shared.sockets.open(|| socket::create(to.domain()))?;
        shared.medium.prepare(&raw, &to)?;
        match raw.connect(&to).map_err(errno) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            // A Unix socket's backlog is full.
            Err(Errno::AGAIN) => return Err(Errno::BUSY),
            Err(error) => return Err(error),
        }
        shared.medium.admit(&raw)?;
        if hello.purpose == Purpose::Control {
            shared.medium.carries_packets(&raw);
        }
        let socket = shared.sockets.add(raw, holder, EventFlags::OUT)?;
        Ok(Self { socket, to, hello, verdict: None })
    }

    /// `Errno::AGAIN` until the connection is ready for use.
    fn advance(&mut self, holder: Holder, secret: &Secret) -> Result<()> {
        let Some(verdict) = &mut self.verdict else {
            self.socket.send_all(&self.hello.encode())?;
            self.verdict = Some(Partial::new());
            return self.socket.watch(holder, EventFlags::IN).and(Err(Errno::AGAIN));
        };
        match Verdict::decode(verdict.receive(&self.socket)?) {
            Some(Verdict::Welcome { nonce, proof }) => {
                self.socket.send_all(&self.hello.answer(secret, nonce, proof).ok_or(IMPOSTOR)?)
            }
            Some(Verdict::Full) => Err(Errno::BUSY),
            Some(Verdict::NotHere) | None => Err(IMPOSTOR),
        }
    }
}

/// What came of a dial, or `None` while it goes on.
pub(super) type Outcome = Option<Result<Socket, Refusal>>;

pub(super) struct Dial {
    pub purpose: Purpose,
    holder: Holder,
    untried: VecDeque<SockAddr>,
    calls: Vec<Call>,
    failures: Vec<(SockAddr, Errno)>,
    began_at: Duration,
    /// The latest call has had a whole tick.
    is_overdue: bool,
}

impl Dial {
    pub fn new(shared: &Shared, target: &Target, holder: Holder, purpose: Purpose) -> Self {
        let (untried, calls, failures) = (target.addresses.clone().into(), Vec::new(), Vec::new());
        Self { purpose, holder, untried, calls, failures, began_at: shared.now, is_overdue: false }
    }

    pub fn has(&self, descriptor: RawFd) -> bool {
        self.calls.iter().any(|call| call.socket.descriptor() == descriptor)
    }

    /// Calls the next address that can be called, or all of them if the one that had answered refuses.
    pub fn call_next(&mut self, shared: &mut Shared, target: &Target) -> Outcome {
        self.is_overdue = false;
        while let Some(to) = self.untried.pop_front() {
            let call = crate::random().map_err(|_| Errno::NOSYS).and_then(|nonce| {
                let hello =
                    Hello { purpose: self.purpose, owner: target.id, caller: shared.id, nonce };
                let mut call = Call::begin(shared, self.holder, to.clone(), hello)?;
                match call.advance(self.holder, &target.secret) {
                    Ok(()) | Err(Errno::AGAIN) => Ok(call),
                    Err(error) => Err(error),
                }
            });
            match call {
                Ok(call) if self.is_refused(target) => self.calls.push(call),
                Ok(call) => {
                    self.calls.push(call);
                    return None;
                }
                Err(error) => self.failures.push((to, error)),
            }
        }
        let has_waited = shared.now - self.began_at >= LEAST_PATIENCE;
        (self.calls.is_empty() || has_waited && self.is_refused(target))
            .then(|| Err(self.refusal(shared, target)))
    }

    pub fn on_ready(
        &mut self,
        shared: &mut Shared,
        target: &mut Target,
        descriptor: RawFd,
    ) -> Outcome {
        let at = self.calls.iter().position(|call| call.socket.descriptor() == descriptor)?;
        let result = self.calls[at].advance(self.holder, &target.secret);
        let Call { socket, to, .. } =
            (result != Err(Errno::AGAIN)).then(|| self.calls.remove(at))?;
        if let Err(error) = result {
            self.failures.push((to, error));
            return self.call_next(shared, target);
        }
        target.addresses.sort_by_key(|address| *address != to);
        target.is_found = true;
        Some(Ok(socket))
    }

    /// Gives a silent address company, and gives up in the end, so that a new dial can start afresh.
    pub fn tick(&mut self, shared: &mut Shared, target: &Target) -> Outcome {
        let limit = (2 * shared.patience).max(Duration::from_secs(1));
        if self.untried.is_empty() && shared.now - self.began_at > limit {
            self.failures.extend(self.calls.drain(..).map(|call| (call.to, Errno::TIMEDOUT)));
        }
        std::mem::replace(&mut self.is_overdue, true).then(|| self.call_next(shared, target))?
    }

    /// Whether the owner is not where it was, or else not at any address that can be reached.
    fn is_refused(&self, target: &Target) -> bool {
        let is_no = |error| matches!(error, Errno::CONNREFUSED | IMPOSTOR);
        let is_out_of_reach = |to: &SockAddr, error| match error {
            // IPv6 is switched off. With IPv4, this host has run out of ports.
            Errno::ADDRNOTAVAIL => to.is_ipv6(),
            _ => matches!(error, Errno::NETUNREACH | Errno::AFNOSUPPORT),
        };
        match target.is_found {
            true => {
                self.failures.iter().any(|(to, error)| *to == target.addresses[0] && is_no(*error))
            }
            false => {
                self.untried.is_empty()
                    && self.calls.is_empty()
                    && self.failures.iter().any(|&(_, error)| is_no(error))
                    && self.failures.iter().all(|(to, it)| is_no(*it) || is_out_of_reach(to, *it))
            }
        }
    }

    fn refusal(&self, shared: &Shared, target: &Target) -> Refusal {
        let describe = |(to, error): &(SockAddr, Errno)| {
            let place = to.as_socket().map_or("on this host".into(), |to| format!("to {to}"));
            let cause = match *error {
                Errno::CONNREFUSED => "the port is closed, or a firewall rejects it".into(),
                IMPOSTOR => "another process has the port".into(),
                Errno::TIMEDOUT => "no answer".into(),
                Errno::PIPE | Errno::CONNRESET => "it hung up".into(),
                Errno::MFILE => format!("{error}; raise `ulimit -n`"),
                Errno::ACCESS if shared.is_local => {
                    format!("{error}; ranks that share pages must run as one user")
                }
                _ => error.to_string(),
            };
            format!("cannot connect {place}: {cause}")
        };
        let cause = Vec::from_iter(self.failures.iter().map(describe)).join("; ");
        let is_ours = |&(_, error): &(_, Errno)| {
            [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::ACCESS, Errno::PERM].contains(&error)
        };
        match self.is_refused(target) {
            true if shared.is_local => Refusal::Gone,
            true => Refusal::Closed(cause),
            false if self.failures.iter().any(is_ours) => Refusal::Failed(cause),
            false => Refusal::Unreachable(cause),
        }
    }
}
