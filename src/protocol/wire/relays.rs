//! What readers and their owner tell each other about [relays](crate::protocol::requester).

use std::ops::Range;

use super::encoding::{ending, id, pin};
use super::{PinId, RequestId};
use crate::codec::{Reader, Writer};
use crate::key::{Key, Rank};

/// Whether other ranks are reading the bytes that a reply offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Company {
    /// The owner arranges no relays for them.
    Never,
    NotYet,
    Others,
}

/// How a reader can be fetched from. It gives no right to anything but what `grant` names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    pub rank: Rank,
    pub grant: u64,
    /// The reader's address for guests.
    pub address: Vec<u8>,
}

/// What an owner must know to give a reader its place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Join {
    /// Tells apart selections that have the same extent and length.
    pub fingerprint: u64,
    pub host: u64,
    pub card: Card,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Fetching,
    /// It waits for a neighbour's pages, and wants to hear how far that has got.
    AwaitsPages,
    /// Its relay has failed it.
    Stranded,
    Ended,
    /// It has ended, and has pages for its neighbours.
    Holds,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    pub id: RequestId,
    pub pin: PinId,
    /// That of the last [`Direction`], or 0.
    pub turn: u32,
    /// How many bytes have arrived, with none missing before them.
    pub have: u64,
    /// In bytes a second, while it has read from the owner in this turn. 0 if that was too brief.
    pub rate: u64,
    /// How many owners share the reader's link.
    pub owners: u32,
    pub standing: Standing,
    /// Until the first direction has come.
    pub join: Option<Join>,
}

/// Where a reader is to get its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Direction {
    pub id: RequestId,
    /// Rises with each change.
    pub turn: u32,
    /// How many bytes to read from the owner first, to see how fast that is.
    pub trial: u64,
    /// How many bytes the relay has.
    pub ahead: u64,
    pub is_neighbour: bool,
    /// `None` for the owner itself.
    pub relay: Option<Card>,
}

/// What a guest asks a relay for, which it spells as a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PartName {
    pub grant: u64,
    /// Of the result. `None` asks for all of it, as shared pages.
    pub range: Option<Range<usize>>,
}

impl PartName {
    pub fn to_key(&self) -> Key {
        let Range { start, end } = self.range.clone().unwrap_or_default();
        [self.grant, start as u64, end as u64].map(u64::to_le_bytes).as_flattened().into()
    }

    pub fn from_key(key: &Key) -> Option<Self> {
        let Key::Name(name) = key else { return None };
        let r = &mut Reader(name);
        let (grant, range) = (r.u64()?, r.u64()? as usize..r.u64()? as usize);
        r.0.is_empty().then(|| Self { grant, range: Some(range).filter(|it| !it.is_empty()) })
    }

    pub fn len(&self) -> usize {
        self.range.as_ref().map_or(0, Range::len)
    }
}

impl Company {
    pub(super) fn decode(r: &mut Reader<'_>) -> Option<Self> {
        [Self::Never, Self::NotYet, Self::Others].get(usize::from(r.u8()?)).copied()
    }
}

impl Card {
    /// The address itself ends the message.
    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u32(self.rank.0).u64(self.grant).u32(self.address.len() as u32)
    }

    fn decode(r: &mut Reader<'_>) -> Option<Self> {
        Some(Self { rank: Rank(r.u32()?), grant: r.u64()?, address: ending(r)?.to_vec() })
    }
}

impl Progress {
    pub(super) fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u64(self.id.0).u64(self.pin.0).u32(self.turn).u64(self.have).u64(self.rate);
        out.u32(self.owners).u8(self.standing as u8).u8(self.join.is_some().into());
        match &self.join {
            Some(it) => it.card.encode(out.u64(it.fingerprint).u64(it.host)),
            None => out,
        }
    }

    pub(super) fn decode(r: &mut Reader<'_>) -> Option<Self> {
        use Standing::*;
        let (id, pin, turn, have, rate) = (id(r)?, pin(r)?, r.u32()?, r.u64()?, r.u64()?);
        let owners = r.u32()?;
        let standing =
            *[Fetching, AwaitsPages, Stranded, Ended, Holds].get(usize::from(r.u8()?))?;
        let join = match r.u8()? {
            0 => None,
            _ => Some(Join { fingerprint: r.u64()?, host: r.u64()?, card: Card::decode(r)? }),
        };
        Some(Self { id, pin, turn, have, rate, owners, standing, join })
    }
}

impl Direction {
    pub(super) fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u64(self.id.0).u32(self.turn).u64(self.trial).u64(self.ahead);
        out.u8(self.is_neighbour.into()).u8(self.relay.is_some().into());
        match &self.relay {
            Some(card) => card.encode(out),
            None => out,
        }
    }

    pub(super) fn decode(r: &mut Reader<'_>) -> Option<Self> {
        let (id, turn, trial, ahead) = (id(r)?, r.u32()?, r.u64()?, r.u64()?);
        let is_neighbour = r.u8()? != 0;
        let relay = if r.u8()? == 0 { None } else { Some(Card::decode(r)?) };
        Some(Self { id, turn, trial, ahead, is_neighbour, relay })
    }
}
