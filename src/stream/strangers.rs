//! The listening sockets, and the connections that have yet to show the secret.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};

use super::Shared;
use super::handshake::{HELLO_LEN, Hello, PROOF_LEN, Proof, Purpose, Verdict};
use super::socket::{Holder, Partial, RawSocket, Socket};
use crate::address::{Secret, is_same};
use crate::error::Error;
use crate::log_later;

/// How many may wait: those that have not named this NIC, and all. A whole job may call at once,
/// but only those who have seen its address or its traffic know the name.
pub(super) const MOST_WAITING: [usize; 2] = [64, 512];
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// Connections that one event accepts.
const TURN: usize = 16;

enum Stage {
    Greeting(Partial<HELLO_LEN>),
    Proving { hello: Hello, expected: Proof, proof: Partial<PROOF_LEN> },
}

struct Stranger {
    socket: Socket,
    since: Duration,
    stage: Stage,
}

impl Stranger {
    fn is_nameless(&self) -> bool {
        matches!(self.stage, Stage::Greeting(_))
    }

    /// `Errno::AGAIN` until it has shown the secret.
    fn advance(&mut self, shared: &Shared, secret: &Secret, is_full: bool) -> Result<Hello> {
        match &mut self.stage {
            Stage::Greeting(hello) => {
                let hello = Hello::decode(hello.receive(&self.socket)?).ok_or(Errno::PROTO)?;
                let (welcome, expected) =
                    hello.welcome(secret, crate::random().or(Err(Errno::NOSYS))?);
                let verdict = match hello.purpose {
                    _ if hello.owner != shared.id => Verdict::NotHere,
                    Purpose::ExtraLane if is_full => Verdict::Full,
                    _ => welcome,
                };
                self.socket.send_all(&verdict.encode())?;
                self.stage = Stage::Proving { hello, expected, proof: Partial::new() };
                Err(if matches!(verdict, Verdict::Welcome { .. }) {
                    Errno::AGAIN
                } else {
                    Errno::ACCESS
                })
            }
            Stage::Proving { hello, expected, proof } => {
                is_same(*proof.receive(&self.socket)?, *expected)
                    .then_some(*hello)
                    .ok_or(Errno::ACCESS)
            }
        }
    }
}

pub(super) struct Strangers {
    pub listeners: Vec<Socket>,
    /// The listeners are not watched until the next tick, since there was no descriptor to accept with.
    is_resting: bool,
    has_warned: bool,
    secret: Secret,
    /// Oldest first.
    waiting: VecDeque<Stranger>,
}

impl Strangers {
    pub fn new(shared: &Shared, listeners: Vec<RawSocket>, secret: Secret) -> Result<Self> {
        let add = |raw| shared.sockets.add(raw, Holder::Listener, EventFlags::IN);
        let listeners = listeners.into_iter().map(add).collect::<Result<_>>()?;
        Ok(Self {
            listeners,
            is_resting: false,
            has_warned: false,
            secret,
            waiting: VecDeque::new(),
        })
    }

    fn listen(&mut self, on: bool) -> Result<()> {
        self.is_resting = !on;
        let events = if on { EventFlags::IN } else { EventFlags::empty() };
        self.listeners.iter().try_for_each(|listener| listener.watch(Holder::Listener, events))
    }

    pub fn accept(&mut self, shared: &mut Shared, descriptor: RawFd, is_full: bool) -> Result<()> {
        let Some(at) = self.listeners.iter().position(|it| it.descriptor() == descriptor) else {
            return Ok(());
        };
        for _ in 0..TURN {
            let raw = match shared.sockets.open(|| self.listeners[at].accept()) {
                Ok(raw) => raw,
                Err(Errno::AGAIN | Errno::CONNABORTED) => break,
                Err(error) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        let error = Error::os("accept a peer, which must wait", error);
                        log_later!(Warn, "{error}");
                    }
                    return self.listen(false);
                }
            };
            let admitted = shared.medium.admit(&raw);
            match admitted.and_then(|()| shared.sockets.add(raw, Holder::Stranger, EventFlags::IN))
            {
                Ok(socket) => {
                    let (descriptor, stage) =
                        (socket.descriptor(), Stage::Greeting(Partial::new()));
                    self.waiting.push_back(Stranger { socket, since: shared.now, stage });
                    // It can get no further than its hello yet.
                    self.on_ready(shared, descriptor, is_full);
                }
                Err(error) => log_later!(Debug, "refused a connection: {error}"),
            }
            let nameless = self.waiting.iter().filter(|it| it.is_nameless()).count();
            if nameless > MOST_WAITING[0] || self.waiting.len() > MOST_WAITING[1] {
                self.waiting
                    .remove(self.waiting.iter().position(Stranger::is_nameless).unwrap_or(0));
            }
        }
        Ok(())
    }

    /// Gives a connection that has shown the secret. `is_full` turns an extra lane away.
    pub fn on_ready(
        &mut self,
        shared: &Shared,
        descriptor: RawFd,
        is_full: bool,
    ) -> Option<(Socket, Hello)> {
        let at = self.waiting.iter().rposition(|it| it.socket.descriptor() == descriptor)?;
        let result = self.waiting[at].advance(shared, &self.secret, is_full);
        let stranger =
            (!matches!(result, Err(Errno::AGAIN))).then(|| self.waiting.remove(at))??;
        Some((stranger.socket, result.ok()?))
    }

    pub fn tick(&mut self, now: Duration) {
        self.waiting.retain(|stranger| now - stranger.since < PATIENCE);
        if self.is_resting && self.listen(true).is_err() {
            self.is_resting = true;
        }
    }
}

impl Drop for Strangers {
    fn drop(&mut self) {
        // A child that is being spawned has a copy for a moment, and must not keep the port.
        for listener in self.listeners.iter().filter(|it| it.raw.is_open()) {
            let _ = listener.raw.shutdown(std::net::Shutdown::Both);
        }
    }
}
