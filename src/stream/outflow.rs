//! The owner's end of a lane: a connection that carries only reads.
//!
//! A read is asked for by its memory key, offset and length, `u64` each. The answer is exactly that
//! many bytes, and one more that says whether they are right. So memory can go in the middle of a
//! read, and a reader that has stopped holds none.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};

use super::regions::Regions;
use super::socket::{Holder, Socket};
use crate::limits::MAX_CHUNK_LEN;
use crate::memory::Remote;
use crate::nic::BulkCopy;

pub(crate) const ASK_LEN: usize = 24;
/// The unanswered reads of one lane.
pub(crate) const MAX_READS: usize = 256;
/// The byte after an answer that is right. After any other, the answer is padding.
pub(crate) const RIGHT: u8 = 1;
/// The bytes that one lane may send, or receive, before the others have their turn.
pub(super) const TURN: usize = 1 << 20;
/// A shorter batch has no huge page, and copying small pages is faster than handing each over.
const SENT_AS_PAGES_FROM: usize = 2 << 20;
static PADDING: [u8; 16 << 10] = [0; _];

pub(crate) fn ask(source: Remote, len: usize) -> [u8; ASK_LEN] {
    let fields = [source.key, source.address, len as u64].map(u64::to_le_bytes);
    fields.as_flattened().try_into().expect("three fields")
}

/// What is left of one read.
struct Serving {
    source: Remote,
    left: usize,
    is_right: bool,
}

pub(super) struct Outflow {
    pub socket: Socket,
    pub is_extra: bool,
    /// When its last turn ended.
    pub served_at: Duration,
    regions: Regions,
    /// It ends with part of an ask, if one has come in parts.
    asks: Vec<u8>,
    serving: VecDeque<Serving>,
    /// How its last turn ended: with more to do, or with `Errno::AGAIN`, or for good.
    pub outcome: Result<()>,
}

impl Outflow {
    pub fn new(socket: Socket, regions: Regions, is_extra: bool) -> Self {
        let (asks, serving) = Default::default();
        Self {
            socket,
            is_extra,
            served_at: Duration::ZERO,
            regions,
            asks,
            serving,
            outcome: Err(Errno::AGAIN),
        }
    }

    /// Has the socket give one event, when there is something to do.
    pub fn watch(&self) -> Result<()> {
        let room = if self.serving.is_empty() { EventFlags::empty() } else { EventFlags::OUT };
        self.socket.watch(Holder::Outflow, EventFlags::IN | EventFlags::ONESHOT | room)
    }

    fn take_asks(&mut self) -> Result<()> {
        let mut room = [0; 64 * ASK_LEN];
        let len = match self.socket.receive(&mut room) {
            Err(Errno::AGAIN) => return Ok(()),
            len => len?,
        };
        self.asks.extend_from_slice(&room[..len]);
        for ask in self.asks.as_chunks::<8>().0.as_chunks().0 {
            let [key, address, len] = ask.map(u64::from_le_bytes);
            if len > MAX_CHUNK_LEN || self.serving.len() == MAX_READS {
                return Err(Errno::PROTO);
            }
            let source = Remote { key, address };
            self.serving.push_back(Serving { source, left: len as usize, is_right: true });
        }
        self.asks.drain(..self.asks.len() / ASK_LEN * ASK_LEN);
        Ok(())
    }

    fn take_turn(&mut self) -> Result<()> {
        self.take_asks()?;
        let mut budget = TURN;
        loop {
            let read = self.serving.front_mut().ok_or(Errno::AGAIN)?;
            if budget == 0 && read.left > 0 {
                return Ok(());
            }
            let len = read.left.min(budget);
            let sent = read.send(&self.socket, &self.regions, len)?;
            budget = budget.saturating_sub(sent);
            if sent > read.left {
                self.serving.pop_front();
            } else {
                read.left -= sent;
                read.source.address = read.source.address.wrapping_add(sent as u64);
            }
        }
    }
}

impl Serving {
    /// Sends up to `len` bytes and, if they are the last, perhaps the byte that follows them.
    fn send(&mut self, socket: &Socket, regions: &Regions, len: usize) -> Result<usize> {
        let is_needed = self.is_right && self.left > 0;
        let batch = is_needed.then(|| regions.find(self.source, self.left as u64)).flatten();
        self.is_right &= batch.is_some() || self.left == 0;
        let start = self.source.address;
        let bytes = match &batch {
            Some(batch) if batch.len() < SENT_AS_PAGES_FROM => &batch[start as usize..][..len],
            // A sealed file never changes, so the kernel can send its pages as they are.
            Some(batch) => {
                match batch.with_pages(|file, at| socket.send_pages(file, at + start, len)) {
                    Some(sent @ (Ok(1..) | Err(Errno::AGAIN))) => return sent,
                    _ => &batch[start as usize..][..len],
                }
            }
            None => &PADDING[..len.min(PADDING.len())],
        };
        let verdict = [if self.is_right { RIGHT } else { 0 }];
        let parts = [bytes, &verdict[..usize::from(bytes.len() == self.left)]];
        socket.send(&parts.map(IoSlice::new), None)
    }
}

impl BulkCopy for Outflow {
    fn run(&mut self) {
        self.outcome = self.take_turn();
    }
}
