//! The reader's end of a lane. [`outflow`](super::outflow) has the format.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::outflow::{self, MAX_READS, RIGHT, TURN};
use super::socket::{Holder, Result, Socket};
use crate::memory::{Chunk, Remote};
use crate::nic::{BulkCopy, Event, ReadId};

/// The reads that one call may fill.
const READS_PER_TURN: usize = 32;
/// Closing a lane stops its owner, but costs a handshake. It pays if this many bytes that nobody
/// wants are yet to come: when there are no others, and when there are.
const WORTH_CLOSING: [usize; 2] = [128 << 10, 8 << 20];

pub(super) struct Reading {
    pub id: ReadId,
    /// It takes the first lane. Flows that share a queue can starve each other.
    pub is_in_order: bool,
    source: Remote,
    len: usize,
    /// `None` once it has been stopped. Its bytes still come, and are thrown away.
    chunk: Option<Chunk>,
    /// Counts the verdict too.
    received: usize,
    verdict: [u8; 1],
}

impl Reading {
    pub fn new(id: ReadId, source: Remote, chunk: Chunk, is_in_order: bool) -> Self {
        Self {
            id,
            is_in_order,
            source,
            len: chunk.len(),
            chunk: Some(chunk),
            received: 0,
            verdict: [0],
        }
    }

    fn left(&self) -> usize {
        self.len + 1 - self.received
    }

    /// Reports the read, unless that has been done.
    pub fn end(&mut self, result: Result<(), &str>, sink: &mut dyn FnMut(Event<'_>)) {
        if self.chunk.take().map(drop).is_some() {
            sink(Event::Read { id: self.id, result: result.map_err(Into::into) });
        }
    }

    pub fn stop(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.end(Err("it was stopped"), sink);
    }
}

pub(super) struct Inflow {
    pub socket: Arc<Socket>,
    holder: Holder,
    reads: VecDeque<Reading>,
    /// The earlier reads, while a [`Receiving`] has them, and whether each is to be stopped.
    lent: Vec<(ReadId, bool)>,
    /// What is left of all its reads.
    pub backlog: usize,
    /// When bytes last came, or it last began to wait for some.
    pub heard_at: Duration,
    has_received: bool,
}

impl Inflow {
    pub fn new(socket: Socket, holder: Holder, now: Duration) -> Result<Self> {
        let (socket, reads, lent) = (Arc::new(socket), VecDeque::new(), Vec::new());
        let lane =
            Self { socket, holder, reads, lent, backlog: 0, heard_at: now, has_received: false };
        lane.watch().map(|()| lane)
    }

    /// Has the socket give one event, when there is something to receive.
    pub fn watch(&self) -> Result<()> {
        self.socket.watch(self.holder, EventFlags::IN | EventFlags::ONESHOT)
    }

    pub fn len(&self) -> usize {
        self.reads.len() + self.lent.len()
    }

    pub fn has_room(&self) -> bool {
        self.len() < MAX_READS
    }

    pub fn is_lent(&self) -> bool {
        !self.lent.is_empty()
    }

    pub fn is_wanted(&self) -> bool {
        self.is_lent() || self.reads.iter().any(|read| read.chunk.is_some())
    }

    pub fn is_worth_closing(&self) -> bool {
        let unwanted = self.reads.iter().filter(|read| read.chunk.is_none()).map(Reading::left);
        !self.is_lent() && unwanted.sum::<usize>() > WORTH_CLOSING[usize::from(self.is_wanted())]
    }

    /// Asks for the rest of a read. The lane has it even after an error.
    pub fn post(&mut self, mut read: Reading, now: Duration) -> Result<()> {
        // A read that another lane began still needs a verdict, which needs a byte to be about.
        read.received = read.received.min(read.len - 1);
        let address = read.source.address.wrapping_add(read.received as u64);
        let ask = outflow::ask(Remote { address, ..read.source }, read.len - read.received);
        if self.len() == 0 {
            self.heard_at = now;
        }
        self.backlog += read.left();
        self.reads.push_back(read);
        self.socket.send_all(&ask)
    }

    /// Says whether it had the read.
    pub fn stop(&mut self, id: ReadId, sink: &mut dyn FnMut(Event<'_>)) -> bool {
        let lent = self.lent.iter_mut().find(|(lent, _)| *lent == id).map(|it| it.1 = true);
        lent.or_else(|| self.reads.iter_mut().find(|it| it.id == id).map(|it| it.stop(sink)))
            .is_some()
    }

    /// Tells of each read that is on its way, if bytes have come since the last call.
    pub fn report_progress(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        if std::mem::take(&mut self.has_received) {
            let wanted = self.reads.iter().filter(|read| read.chunk.is_some()).map(|read| read.id);
            self.lent.iter().map(|it| it.0).chain(wanted).for_each(|id| sink(Event::Reading(id)));
        }
    }

    /// The reads that somebody still wants. Those that are lent end when they come back.
    pub fn into_reads(self) -> impl Iterator<Item = Reading> {
        self.reads.into_iter().filter(|read| read.chunk.is_some())
    }

    /// Lends its next reads, to be filled. It must have some, and none lent.
    pub fn lend(&mut self) -> Receiving {
        let (mut reads, mut len) = (Vec::new(), 0);
        while let Some(read) =
            (len < TURN && reads.len() < READS_PER_TURN).then(|| self.reads.pop_front()).flatten()
        {
            len += read.left();
            self.lent.push((read.id, false));
            reads.push(read);
        }
        Receiving {
            socket: self.socket.clone(),
            holder: self.holder,
            reads,
            received: 0,
            outcome: Ok(()),
        }
    }

    pub fn take_back(&mut self, turn: Receiving, now: Duration, sink: &mut dyn FnMut(Event<'_>)) {
        if turn.received > 0 {
            (self.heard_at, self.has_received) = (now, true);
        }
        self.backlog -= turn.received;
        let mut unfinished = Vec::new();
        for (mut read, (_, is_stopped)) in turn.reads.into_iter().zip(self.lent.drain(..)) {
            match (read.left(), read.verdict) {
                (0, [RIGHT]) => read.end(Ok(()), sink),
                (0, _) => read.end(Err("the owner no longer offers that memory"), sink),
                _ => {
                    if is_stopped {
                        read.stop(sink);
                    }
                    unfinished.push(read);
                }
            }
        }
        unfinished.into_iter().rev().for_each(|read| self.reads.push_front(read));
    }
}

/// One turn of a lane, outside the engine's lock.
pub(super) struct Receiving {
    pub socket: Arc<Socket>,
    pub holder: Holder,
    pub reads: Vec<Reading>,
    pub received: usize,
    /// With more to receive, perhaps; or with `Errno::AGAIN`; or for good.
    pub outcome: Result<()>,
}

impl Receiving {
    fn receive(&mut self, unwanted: &mut Vec<u8>) -> Result<usize> {
        let (mut parts, mut budget) = (Vec::new(), TURN + READS_PER_TURN - self.received);
        for read in self.reads.iter_mut().filter(|read| read.left() > 0) {
            let len = read.left().min(budget);
            let Some(chunk) = &mut read.chunk else {
                unwanted.resize(64 << 10, 0);
                let len = len.min(unwanted.len());
                parts.push(IoSliceMut::new(&mut unwanted[..len]));
                break;
            };
            let rest = &mut chunk.bytes()[read.received..];
            if len <= rest.len() {
                parts.push(IoSliceMut::new(&mut rest[..len]));
                break;
            }
            parts.extend([rest, &mut read.verdict].map(IoSliceMut::new));
            budget -= len;
        }
        self.socket.receive_parts(&mut parts)
    }
}

impl BulkCopy for Receiving {
    fn run(&mut self) {
        let mut unwanted = Vec::new();
        while self.received < TURN && self.reads.iter().any(|read| read.left() > 0) {
            let mut len = match self.receive(&mut unwanted) {
                Ok(len) => len,
                Err(error) => return self.outcome = Err(error),
            };
            self.received += len;
            for read in &mut self.reads {
                let part = len.min(read.left());
                (read.received, len) = (read.received + part, len - part);
            }
        }
    }
}

/// Whether a lane that has no read is still of use, after its socket has given an event.
pub(super) fn is_quiet(lane: &Inflow) -> bool {
    lane.socket.receive(&mut [0]) == Err(Errno::AGAIN)
}
