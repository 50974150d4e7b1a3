//! The connection that carries a caller's packets, and the answers to them.
//!
//! A frame is a `u32` and a packet. The low 24 bits are the packet's length, and the top byte is 1
//! if a memfd was sent with it. An empty frame is only a sign of life.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::socket::{Holder, Result, Socket};
use crate::memory::{Attachment, StreamBuffer};
use crate::nic::{Arrival, Event, INLINE_AT, PACKET_OVERHEAD, Packet, Refusal};

pub(crate) const INLINE: usize = 64 << 10;
pub(crate) const MAX_PACKET: usize = INLINE + PACKET_OVERHEAD;
const HEAD: usize = 4;
const HAS_FILE: u32 = 1 << 24;
/// Calls that one connection may receive with, before the others have their turn.
const TURN: usize = 4;

/// What a NIC's control connections share.
pub(super) struct Inbox {
    /// A connection keeps a buffer only while it has part of a frame.
    spare: Option<StreamBuffer>,
    takes_files: bool,
}

impl Inbox {
    pub fn new(takes_files: bool) -> Self {
        Self { spare: None, takes_files }
    }
}

pub(super) struct Control {
    pub socket: Socket,
    holder: Holder,
    partial: Option<StreamBuffer>,
    /// Those that came ahead of their frames' ends. `None` for one that this process had no room for.
    files: VecDeque<Option<OwnedFd>>,
    /// The rest of a frame that found the socket full.
    unsent: Vec<u8>,
    awaits_room: bool,
    has_left: bool,
    /// Whether bytes have come, and whether any have gone since, as of whoever last cleared these.
    pub has_received: bool,
    pub has_sent: bool,
}

impl Control {
    pub fn new(socket: Socket, holder: Holder) -> Result<Self> {
        socket.watch(holder, EventFlags::IN)?;
        Ok(Self {
            socket,
            holder,
            partial: None,
            files: VecDeque::new(),
            unsent: Vec::new(),
            awaits_room: false,
            has_left: false,
            has_received: false,
            has_sent: false,
        })
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    pub fn is_mid_packet(&self) -> bool {
        self.partial.is_some()
    }

    /// Takes a packet only if it can start to leave, so that the outbox decides what goes next.
    #[inline]
    pub fn send(&mut self, packet: &Packet) -> Result<(), Refusal> {
        let tail = packet.tail.as_deref().map_or(&[][..], |tail| tail);
        let mut transmit = |file: Option<BorrowedFd<'_>>| self.transmit(&packet.bytes, tail, file);
        let sent = match packet.shared.as_ref().and_then(|it| it.with_file(|it| transmit(Some(it))))
        {
            Some(sent @ (Ok(()) | Err(Errno::AGAIN))) => sent,
            // The kernel limits descriptors in flight. Without one, the peer asks for a copy.
            _ => transmit(None),
        };
        sent.map_err(|error| match error {
            Errno::AGAIN => {
                self.await_room(true);
                Refusal::Busy
            }
            Errno::NOMEM | Errno::NOBUFS => Refusal::Failed(format!("cannot send: {error}")),
            // The connection has failed, and goes once the peer's last frames have been received.
            _ => Refusal::Busy,
        })
    }

    #[inline]
    fn transmit(&mut self, bytes: &[u8], tail: &[u8], file: Option<BorrowedFd<'_>>) -> Result<()> {
        if !self.unsent.is_empty() {
            return Err(Errno::AGAIN);
        }
        let len = bytes.len() + tail.len();
        let head = (len as u32 | file.map_or(0, |_| HAS_FILE)).to_le_bytes();
        let mut parts = [&head[..], bytes, tail].map(IoSlice::new);
        let sent = self.socket.send(&parts[..2 + usize::from(!tail.is_empty())], file)?;
        self.has_sent = true;
        if sent < HEAD + len {
            let rest = &mut &mut parts[..];
            IoSlice::advance_slices(rest, sent);
            rest.iter().for_each(|part| self.unsent.extend_from_slice(part));
            self.await_room(true);
        }
        Ok(())
    }

    fn await_room(&mut self, awaits: bool) {
        let events = if awaits { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if awaits != self.awaits_room
            && self.rejoin()
            && self.socket.watch(self.holder, events).is_ok()
        {
            self.awaits_room = awaits;
        }
    }

    /// Stops giving events, which cost its sender time, until it [rejoins](Self::rejoin).
    pub fn leave(&mut self) {
        self.has_left |= !self.awaits_room && self.socket.leave().is_ok();
    }

    /// Says whether it gives events.
    pub fn rejoin(&mut self) -> bool {
        self.has_left = self.has_left && self.socket.join(self.holder, EventFlags::IN).is_err();
        !self.has_left
    }

    /// Sends what it owes, and gives `sink` the packets that have come. Says whether any bytes did.
    #[inline]
    pub fn serve(&mut self, inbox: &mut Inbox, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        if self.awaits_room {
            self.flush();
        }
        let mut buffer = match self.partial.take().or_else(|| inbox.spare.take()) {
            Some(buffer) => buffer,
            None => StreamBuffer::new(HEAD + MAX_PACKET, HEAD + INLINE_AT).ok_or(Errno::NOMEM)?,
        };
        let mut has_received = false;
        for _ in 0..TURN {
            let room = buffer.room().ok_or(Errno::NOMEM)?;
            let received = match inbox.takes_files {
                true => self.socket.receive_with_file(room),
                false => self.socket.receive(room).map(|len| (len, None)),
            };
            let (len, file) = match received {
                Err(Errno::AGAIN) => break,
                received => received?,
            };
            has_received = true;
            buffer.advance(len);
            self.files.extend(file);
            self.deliver(&mut buffer, sink)?;
            // A lone frame is the common case, and looking for a second would delay its answer.
            if buffer.unread().is_empty() {
                break;
            }
        }
        let keeper = if buffer.unread().is_empty() { &mut inbox.spare } else { &mut self.partial };
        *keeper = Some(buffer);
        if has_received {
            (self.has_received, self.has_sent) = (true, false);
        }
        Ok(has_received)
    }

    #[inline]
    fn deliver(
        &mut self,
        buffer: &mut StreamBuffer,
        sink: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        while let Some((head, rest)) = buffer.unread().split_first_chunk() {
            let head = u32::from_le_bytes(*head);
            let len = (head & !HAS_FILE) as usize;
            if len > MAX_PACKET {
                return Err(Errno::PROTO);
            }
            let Some(bytes) = rest.get(..len) else { break };
            let file = if head & HAS_FILE == 0 { None } else { self.files.pop_front().flatten() };
            if len > 0 {
                let (lent, shared) = (Some(buffer.whole()), file.map(Attachment::File));
                sink(Event::Packet(Arrival { bytes, lent, shared }));
            }
            buffer.consume(HEAD + len);
        }
        if self.files.len() > 1 { Err(Errno::PROTO) } else { Ok(()) }
    }

    #[cold]
    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            match self.socket.send(&[IoSlice::new(&self.unsent)], None) {
                Ok(sent) if sent < self.unsent.len() => _ = self.unsent.drain(..sent),
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => self.unsent = Vec::new(),
                Err(_) => {}
            }
        }
        self.await_room(!self.unsent.is_empty());
    }
}
