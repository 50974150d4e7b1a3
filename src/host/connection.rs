//! One connection, which carries packets and reads in both directions.
//!
//! A frame is one byte for its kind, and a body. Reads are answered in the order they were asked.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::regions::Regions;
use super::socket::{self, Name};
use crate::codec::Reader;
use crate::memory::{Attachment, Batch, Chunk, Remote, WeakBatch};
use crate::nic::{Arrival, Event, Packet, ReadId, Refusal};

type Result<T, E = Errno> = std::result::Result<T, E>;

/// The first frame from the side that connected: its name, then the other side's.
pub(super) const HELLO: u8 = 1;
/// A packet, perhaps with a memfd attached.
pub(super) const PACKET: u8 = 2;
/// Asks for bytes: memory key, offset, length.
pub(super) const READ: u8 = 3;
/// The next bytes of the oldest unanswered read.
pub(super) const DATA: u8 = 4;
/// Ends the oldest unanswered read, whose memory is not registered.
const REFUSED: u8 = 5;

/// Longer frames copy faster, but the kernel needs contiguous memory for all but 64 KiB of one.
const DATA_LEN: usize = 192 << 10;
const SHORT_DATA_LEN: usize = 64 << 10;
/// Frames that one connection may send, or receive, before the others have their turn.
pub(super) const TURN: usize = 4;
pub(super) const MAX_READS: usize = 256;
const MAX_QUEUED: usize = 16;

/// A frame that found the socket full. It keeps no batch alive for a reader that has stopped.
struct Queued {
    kind: u8,
    body: Vec<u8>,
    shared: Option<WeakBatch>,
}

struct Reading {
    chunk: Chunk,
    filled: usize,
    id: ReadId,
}

pub(super) struct Connection {
    pub socket: OwnedFd,
    /// `None` until the peer has said hello.
    pub peer: Option<Name>,
    /// These go before read data, so that a small fetch never waits for a large one.
    queue: VecDeque<Queued>,
    reading: VecDeque<Reading>,
    /// What is left of each of the peer's reads. The batch is looked up again for every frame, so
    /// a reader that has stopped holds no memory.
    serving: VecDeque<(Remote, u64)>,
}

impl Connection {
    pub fn new(socket: OwnedFd, peer: Option<Name>) -> Self {
        let (queue, reading, serving) = Default::default();
        Self { socket, peer, queue, reading, serving }
    }

    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.iter().map(|queued| queued.body.len()).sum()
    }

    pub fn has_output(&self) -> bool {
        self.has_queued() || !self.serving.is_empty()
    }

    pub fn is_reading(&self) -> bool {
        !self.reading.is_empty()
    }

    pub fn send(&mut self, packet: &Packet) -> Result<(), Refusal> {
        self.submit(PACKET, &packet.bytes, packet.shared.as_deref())
    }

    pub fn read(&mut self, source: Remote, chunk: Chunk, id: ReadId) -> Result<(), Refusal> {
        if self.reading.len() == MAX_READS {
            return Err(Refusal::Busy);
        }
        let fields = [source.key, source.address, chunk.len() as u64].map(u64::to_le_bytes);
        self.submit(READ, fields.as_flattened(), None)?;
        self.reading.push_back(Reading { chunk, filled: 0, id });
        Ok(())
    }

    fn submit(&mut self, kind: u8, body: &[u8], shared: Option<&Batch>) -> Result<(), Refusal> {
        let sent =
            if self.has_queued() { Err(Errno::AGAIN) } else { self.transmit(kind, body, shared) };
        match sent {
            Ok(()) => Ok(()),
            Err(Errno::AGAIN) if self.queue.len() < MAX_QUEUED => {
                let (mut copy, shared) = (Vec::new(), shared.map(Batch::downgrade));
                copy.try_reserve_exact(body.len()).map_err(|_| Refusal::Busy)?;
                copy.extend_from_slice(body);
                self.queue.push_back(Queued { kind, body: copy, shared });
                Ok(())
            }
            // A closed connection goes once the peer's last frames have been received.
            Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => {
                Err(Refusal::Busy)
            }
            Err(error) => Err(Refusal::Failed(format!("cannot send on this host: {error}"))),
        }
    }

    fn transmit(&self, kind: u8, body: &[u8], shared: Option<&Batch>) -> Result<()> {
        let attach = |batch: &Batch| {
            batch.with_file(|file| socket::send(&self.socket, kind, body, Some(file)))
        };
        match shared.and_then(attach) {
            Some(sent @ (Ok(()) | Err(Errno::AGAIN))) => sent,
            // The kernel limits descriptors in flight. Without one, the peer asks for a copy.
            _ => socket::send(&self.socket, kind, body, None),
        }
    }

    /// Sends one turn's frames.
    pub fn flush(&mut self, regions: &Regions) -> Result<()> {
        match (0..TURN).try_for_each(|_| self.send_next(regions)) {
            Err(Errno::AGAIN) => Ok(()),
            // The peer has closed, and receiving finds that out after its last frames.
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => {
                self.queue.clear();
                self.serving.clear();
                Ok(())
            }
            result => result,
        }
    }

    fn send_next(&mut self, regions: &Regions) -> Result<()> {
        if let Some(Queued { kind, body, shared }) = self.queue.front() {
            self.transmit(*kind, body, shared.as_ref().and_then(WeakBatch::upgrade).as_ref())?;
            self.queue.pop_front();
        } else if let Some((source, left)) = self.serving.front_mut() {
            if let Some(rest) = regions.find(*source, *left) {
                let send = |most: usize| {
                    let data = &rest[..most.min(rest.len())];
                    socket::send(&self.socket, DATA, data, None).map(|()| data.len() as u64)
                };
                let len = match send(DATA_LEN) {
                    Err(Errno::NOBUFS | Errno::NOMEM | Errno::MSGSIZE) => send(SHORT_DATA_LEN),
                    sent => sent,
                }?;
                source.address += len;
                *left -= len;
            } else {
                socket::send(&self.socket, REFUSED, &[], None)?;
                *left = 0;
            }
            if *left == 0 {
                self.serving.pop_front();
            }
        }
        Ok(())
    }

    /// Handles one frame. `Errno::AGAIN` means that there is none.
    pub fn receive(
        &mut self,
        me: &Name,
        buffer: &mut [u8],
        sink: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        if let Some(read) = self.reading.front_mut()
            && socket::peek(&self.socket)? == DATA
        {
            read.filled +=
                socket::receive(&self.socket, &mut read.chunk.bytes()[read.filled..])?.len;
            if read.filled == read.chunk.len() {
                self.finish_read(Ok(()), sink);
            }
            return Ok(());
        }
        let frame = socket::receive(&self.socket, buffer)?;
        let mut body = Reader(&buffer[..frame.len]);
        match (frame.kind, self.peer) {
            (HELLO, None) => {
                let peer = body.array().filter(|_| body.0 == me.0).ok_or(Errno::ACCESS)?;
                self.peer = Some(Name(peer));
            }
            (PACKET, Some(_)) => {
                let shared = frame.file.map(Attachment::File);
                sink(Event::Packet(Arrival { bytes: body.0, lent: None, shared }));
            }
            (READ, Some(_)) if self.serving.len() < MAX_READS => {
                let mut field = || body.u64().ok_or(Errno::PROTO);
                self.serving.push_back((Remote { key: field()?, address: field()? }, field()?));
            }
            (REFUSED, Some(_)) if self.is_reading() => {
                self.finish_read(Err("the owner no longer offers that memory".into()), sink);
            }
            _ => return Err(Errno::PROTO),
        }
        Ok(())
    }

    fn finish_read(&mut self, result: Result<(), String>, sink: &mut dyn FnMut(Event<'_>)) {
        if let Some(Reading { chunk, id, .. }) = self.reading.pop_front() {
            drop(chunk);
            sink(Event::Read { id, result });
        }
    }

    pub fn fail_reads(&mut self, cause: &str, sink: &mut dyn FnMut(Event<'_>)) {
        while self.is_reading() {
            self.finish_read(Err(cause.into()), sink);
        }
    }
}
