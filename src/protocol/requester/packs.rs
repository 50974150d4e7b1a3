//! Asking an owner for packs of short pieces, and releasing them once they have landed.

use std::ops::Range;

use super::answers::{Received, nonsense};
use super::attempt::Stage;
use super::session::Session;
use super::transfer::{Move, Pack, PackState, Part, Transfer};
use crate::error::{Error, ErrorKind};
use crate::protocol::Context;
use crate::protocol::wire::{
    Ask, MAX_PACK_LEN, PackAsk, PackBody, PackPieces, Packed, PinId, RequestId, Stamp,
};

/// The packs that a session has at once. Past that, each attempt may have one that fits in an
/// answer, for which the owner keeps no memory.
pub(super) const MOST_ASKED: usize = 8;
/// The pieces of a list that fit in the room which a packet has beyond its inline bytes.
const LISTED_IN_OVERHEAD: usize = 32;

impl Transfer {
    /// The next pack: the short pieces that come next, up to `most` bytes.
    fn next_pack(&self, most: usize, inline: usize) -> Range<usize> {
        let pieces = self.pieces.as_ref().expect("only pieces are packed");
        let (start, end) = (self.planned, self.next_end().min(self.planned + most));
        if pieces.stride_at(0).is_some() {
            return start..end;
        }
        let lens = pieces.ranges(start as u64..self.len as u64).map(|it| it.end - it.start);
        let lens = lens.take(inline / PackPieces::LISTED_LEN + LISTED_IN_OVERHEAD);
        let mut reached = start;
        for len in lens.take_while(|&len| len <= self.longest_packed) {
            reached += len as usize;
            if reached >= end {
                break;
            }
        }
        start..reached.min(end)
    }

    /// Every pack before this offset has landed.
    fn packs_done(&self) -> u64 {
        self.packs.front().map_or(self.planned, |pack| pack.range.start) as u64
    }

    fn ask_for(&self, id: RequestId, pin: PinId, range: &Range<usize>) -> Ask {
        let all = self.pieces.as_ref().expect("only pieces are packed");
        let (offset, len) = (range.start as u64, range.len() as u64);
        let pieces = match all.stride_at(offset) {
            Some((stride, skip)) => PackPieces::Stride { stride, skip, len },
            None => PackPieces::list(all.ranges(offset..offset + len)),
        };
        Ask::Pack(PackAsk { id, pin, offset, done: self.packs_done(), pieces })
    }
}

impl Session {
    /// Asks for a pack of an attempt's next bytes.
    pub fn add_pack(&mut self, cx: &mut Context, id: RequestId) {
        let attempt = self.attempts.get_mut(&id).expect("the caller has seen it");
        let Stage::Reading(lease, transfer) = &mut attempt.stage else { unreachable!() };
        let inline = cx.rails[self.links.control().rail].traits.inline;
        // A short result comes sooner in a few answers than by a further round trip of reads.
        let is_read = self.packs < MOST_ASKED && transfer.len > MOST_ASKED * inline;
        let range = transfer.next_pack(if is_read { MAX_PACK_LEN } else { inline }, inline);
        transfer
            .packs
            .push_back(Pack { range: range.clone(), state: PackState::Asked(cx.now.real) });
        (transfer.planned, self.packs) = (range.end, self.packs + 1);
        self.links.send(cx, &transfer.ask_for(id, lease.pin, &range));
    }

    /// The owner has answered a ping of `stamp`, so earlier asks that it has not were lost, or are
    /// still being worked on.
    pub fn repeat_packs(&mut self, cx: &mut Context, stamp: Stamp) {
        for (&id, attempt) in self.attempts.iter_mut().take_while(|_| self.packs > 0) {
            let Stage::Reading(lease, transfer) = &mut attempt.stage else { continue };
            for at in 0..transfer.packs.len() {
                if matches!(transfer.packs[at].state, PackState::Asked(asked) if asked < stamp) {
                    transfer.packs[at].state = PackState::Asked(cx.now.real);
                    self.links
                        .send(cx, &transfer.ask_for(id, lease.pin, &transfer.packs[at].range));
                }
            }
        }
    }

    pub fn on_packed<'a>(&mut self, cx: &mut Context, packed: Packed<'a>) -> Option<Received<'a>> {
        let Packed { id, pin, offset, checksum, body } = packed;
        let attempt = self.attempts.get_mut(&id).filter(|attempt| attempt.pin() == Some(pin))?;
        let (fetch, Stage::Reading(_, transfer)) = (attempt.fetch, &mut attempt.stage) else {
            return None;
        };
        let pack = transfer.pack_at(offset as usize)?;
        let PackState::Asked(_) = pack.state else { return None };
        let (range, mut received) = (pack.range.clone(), None);
        attempt.progress_at = cx.now.awake;
        self.links.progressed(cx);
        match body {
            PackBody::Later => return None,
            PackBody::Inline(bytes) if bytes.len() == range.len() => {
                received = Some(Received::Pack { attempt: id, offset: range.start, bytes });
            }
            PackBody::Read(remotes) if self.links.all.iter().all(|it| it.place < remotes.len()) => {
                pack.state = PackState::Readable(remotes);
                transfer.unposted.push_back(Part { range: range.clone(), in_extent: None });
            }
            PackBody::OutOfMemory => {
                let message = "the owner has no memory to pack the selection in";
                self.fail(cx, fetch, Error::new(ErrorKind::OutOfMemory, message));
                return None;
            }
            PackBody::Inline(_) | PackBody::Read(_) => {
                self.fail(
                    cx,
                    fetch,
                    nonsense("a pack of the wrong length, or too few memory keys"),
                );
                return None;
            }
        }
        transfer.checksums.iter_mut().for_each(|all| all.push((range.clone(), checksum)));
        if received.is_some() {
            self.on_pack_landed(cx, id, range.start);
        }
        self.advance(cx, id);
        received
    }

    /// Lets the owner free the packs that have landed with none missing before them.
    pub fn on_pack_landed(&mut self, cx: &mut Context, id: RequestId, offset: usize) {
        let attempt = self.attempts.get_mut(&id).expect("the caller has seen it");
        let Stage::Reading(lease, transfer) = &mut attempt.stage else { unreachable!() };
        // An abandoned attempt has forgotten its packs.
        let Some(pack) = transfer.pack_at(offset) else { return };
        pack.state = PackState::Landed;
        let landed = transfer.packs.iter().take_while(|it| matches!(it.state, PackState::Landed));
        let landed = landed.count();
        transfer.packs.drain(..landed);
        self.packs -= landed;
        // The release of the pin, or the next ask for a pack, would say the same.
        let is_implied = transfer.planned == transfer.len && transfer.reads.is_empty()
            || matches!(transfer.next_move(self.packs < MOST_ASKED), Some(Move::Pack));
        if landed > 0 && !is_implied {
            let done = transfer.packs_done();
            self.links.send(cx, &Ask::ReleasePacks { id, pin: lease.pin, done });
        }
    }
}
