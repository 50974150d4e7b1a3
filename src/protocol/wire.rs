//! The bytes of a packet. `docs/protocol.md` has the same as tables.

use std::time::Duration;

use crate::address::{Secret, WIRE_VERSION};
use crate::codec::{Reader, Writer};
use crate::key::{Key, Rank};
use crate::memory::{Meta, Remote};
use crate::request::Span;

/// A requester's random name for its dealings with one owner. Answers are addressed to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Token(pub u64);

/// One attempt at a fetch. Never reused, not even when a fetch starts over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub u64);

/// One pin of one owner. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PinId(pub u64);

/// When an ask was sent, on its sender's clock. The answer echoes it.
pub(crate) type Stamp = Duration;

/// How far a rank is through the shutdown barrier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Running,
    /// It and all ranks below it in the tree have finished or are lost.
    Finished,
    /// All ranks have.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header<'a> {
    /// Asks follow. `name` is the sender's NIC on the same rail, and `process` tells the sender
    /// from an earlier one that had that name.
    Ask { token: Token, secret: Secret, rank: Rank, process: u32, name: &'a [u8] },
    /// Answers follow.
    Answer { token: Token },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Trigger {
    pub id: RequestId,
    pub stamp: Stamp,
    pub key: Key,
    pub range: Span,
    pub min_version: Option<u64>,
    pub generation: Option<u64>,
    pub checksum: bool,
    pub hold: bool,
    /// An attachment was lost, so the bytes must be copied.
    pub copy: bool,
    pub earlier: Option<Earlier>,
}

/// What the owner has already said about a fetch, in case it has forgotten the request since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Earlier {
    /// It was waiting, when the owner had counted this many removals.
    Waited { removals: u64 },
    /// It was offered this generation, or with 0 one whose number it was not told.
    Offered { generation: u64 },
}

/// Why an owner has not replied yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Nothing is published under the key.
    Absent,
    /// The key has only this version.
    Older(u64),
    Hashing,
    /// The requester has yet to release earlier replies.
    Queued,
}

/// From a requester to an owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ask {
    Trigger(Trigger),
    Renew {
        id: RequestId,
        pin: PinId,
        stamp: Stamp,
    },
    /// Without a pin, it ends whatever the owner has for the request.
    Release {
        id: RequestId,
        pin: Option<PinId>,
    },
    Ping(Stamp),
    Status(Phase),
    /// The requester is going. Unless it `is_reading`, that releases all it has.
    Bye {
        is_reading: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reply<'a> {
    pub id: RequestId,
    pub stamp: Stamp,
    pub meta: Meta,
    pub checksum: Option<u64>,
    /// The owner keeps the generation until this is released. [`Body::Read`] always has one.
    pub pin: Option<PinId>,
    pub body: Body<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// The bytes of the range.
    Inline(&'a [u8]),
    /// The whole batch is attached to the packet.
    Shared,
    /// `remotes` has the batch's first byte for each rail, or nothing for a hold.
    Read { lease: Duration, chunk: u64, remotes: Vec<Remote> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    NotFound,
    Changed,
    OutOfRange { size: u64 },
    Closing,
    Overloaded,
    OutOfMemory,
}

/// From an owner to a requester.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Answer<'a> {
    Reply(Reply<'a>),
    Denied {
        id: RequestId,
        denial: Denial,
    },
    /// The owner has the trigger, and will reply when it can.
    Waiting {
        id: RequestId,
        stamp: Stamp,
        lease: Duration,
        /// For [`Earlier::Waited`].
        removals: u64,
        wait: Wait,
    },
    Renewed {
        id: RequestId,
        pin: PinId,
        stamp: Stamp,
    },
    /// The pin does not hold. The requester releases it once no read of it is in flight.
    Lapsed {
        id: RequestId,
        pin: PinId,
    },
    Pong(Stamp),
    Status(Phase),
    Bye,
    /// Asks a quiet requester for a ping.
    Probe,
}

/// An ask or an answer, to be appended to a packet.
pub(crate) trait Message {
    /// Writes all but [`inline`](Self::inline), which is at most [`MAX_MESSAGE`] bytes.
    fn encode_head(&self, out: &mut Vec<u8>);

    /// The bytes of a batch that it ends with.
    fn inline(&self) -> &[u8] {
        &[]
    }

    fn encode(&self, out: &mut Vec<u8>) {
        self.encode_head(out);
        out.extend_from_slice(self.inline());
    }
}

/// A reply with a memory key for each of the most rails.
pub(crate) const MAX_MESSAGE: usize = 640;

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn time(reader: &mut Reader<'_>) -> Option<Duration> {
    reader.u64().map(Duration::from_nanos)
}

fn id(reader: &mut Reader<'_>) -> Option<RequestId> {
    reader.u64().map(RequestId)
}

fn pin(reader: &mut Reader<'_>) -> Option<PinId> {
    reader.u64().map(PinId)
}

fn flag(reader: &mut Reader<'_>) -> Option<bool> {
    [false, true].get(usize::from(reader.u8()?)).copied()
}

fn phase(reader: &mut Reader<'_>) -> Option<Phase> {
    [Phase::Running, Phase::Finished, Phase::Released].get(usize::from(reader.u8()?)).copied()
}

/// A field that is there only if `present`. The outer `None` is a short packet.
fn optional(reader: &mut Reader<'_>, present: bool) -> Option<Option<u64>> {
    if present { reader.u64().map(Some) } else { Some(None) }
}

impl<'a> Header<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![WIRE_VERSION];
        match self {
            Self::Ask { token, secret, rank, process, name } => {
                out.u8(1).u64(token.0).put(secret).u32(rank.0).u32(*process).short(name)
            }
            Self::Answer { token } => out.u8(2).u64(token.0),
        };
        out
    }

    pub fn decode(r: &mut Reader<'a>) -> Option<Self> {
        match (r.u8()?, r.u8()?, Token(r.u64()?)) {
            (WIRE_VERSION, 1, token) => Some(Self::Ask {
                token,
                secret: r.array()?,
                rank: Rank(r.u32()?),
                process: r.u32()?,
                name: r.short()?,
            }),
            (WIRE_VERSION, 2, token) => Some(Self::Answer { token }),
            _ => None,
        }
    }
}

impl Trigger {
    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        let start = Some(self.range.start).filter(|&start| start > 0);
        let (waited, offered) = match self.earlier {
            None => (None, None),
            Some(Earlier::Waited { removals }) => (Some(removals), None),
            Some(Earlier::Offered { generation }) => (None, Some(generation)),
        };
        let fields = [start, self.range.end, self.min_version, self.generation, waited, offered];
        let switches = [matches!(self.key, Key::Name(_)), self.checksum, self.hold, self.copy];
        let flags = fields.map(|field| field.is_some()).into_iter().chain(switches);
        out.u64(self.id.0).u64(nanos(self.stamp));
        out.u16(flags.rev().fold(0, |bits, flag| bits << 1 | u16::from(flag)));
        fields.into_iter().flatten().for_each(|field| _ = out.u64(field));
        match &self.key {
            Key::Int(key) => out.u64(*key),
            Key::Name(name) => out.short(name),
        }
    }

    fn decode(r: &mut Reader<'_>) -> Option<Self> {
        let (id, stamp, bits) = (id(r)?, time(r)?, r.u16()?);
        let [start, end, min_version, generation, waited, offered, named, checksum, hold, copy] =
            std::array::from_fn(|bit| bits >> bit & 1 == 1);
        Some(Self {
            id,
            stamp,
            range: Span { start: optional(r, start)?.unwrap_or(0), end: optional(r, end)? },
            min_version: optional(r, min_version)?,
            generation: optional(r, generation)?,
            earlier: match (waited, offered) {
                (false, false) => None,
                (true, false) => Some(Earlier::Waited { removals: r.u64()? }),
                (false, true) => Some(Earlier::Offered { generation: r.u64()? }),
                (true, true) => return None,
            },
            key: if named { r.short()?.into() } else { r.u64()?.into() },
            checksum,
            hold,
            copy,
        })
    }
}

impl Message for Ask {
    fn encode_head(&self, out: &mut Vec<u8>) {
        match self {
            Self::Trigger(trigger) => trigger.encode(out.u8(1)),
            Self::Renew { id, pin, stamp } => out.u8(2).u64(id.0).u64(pin.0).u64(nanos(*stamp)),
            Self::Release { id, pin: Some(pin) } => out.u8(3).u64(id.0).u64(pin.0),
            Self::Release { id, pin: None } => out.u8(4).u64(id.0),
            Self::Ping(stamp) => out.u8(5).u64(nanos(*stamp)),
            Self::Status(phase) => out.u8(6).u8(*phase as u8),
            Self::Bye { is_reading } => out.u8(7).u8((*is_reading).into()),
        };
    }
}

impl Ask {
    #[inline]
    pub fn decode(r: &mut Reader<'_>) -> Option<Self> {
        Some(match r.u8()? {
            1 => Self::Trigger(Trigger::decode(r)?),
            2 => Self::Renew { id: id(r)?, pin: pin(r)?, stamp: time(r)? },
            3 => Self::Release { id: id(r)?, pin: Some(pin(r)?) },
            4 => Self::Release { id: id(r)?, pin: None },
            5 => Self::Ping(time(r)?),
            6 => Self::Status(phase(r)?),
            7 => Self::Bye { is_reading: flag(r)? },
            _ => return None,
        })
    }
}

impl<'a> Reply<'a> {
    fn encode_head<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u64(self.id.0).u64(nanos(self.stamp));
        out.u64(self.meta.size).u64(self.meta.version).u64(self.meta.generation);
        out.u8(u8::from(self.checksum.is_some()) | u8::from(self.pin.is_some()) << 1);
        [self.checksum, self.pin.map(|pin| pin.0)]
            .into_iter()
            .flatten()
            .for_each(|it| _ = out.u64(it));
        match &self.body {
            Body::Inline(bytes) => out.u8(1).u32(bytes.len() as u32),
            Body::Shared => out.u8(2),
            Body::Read { lease, chunk, remotes } => {
                out.u8(3).u64(nanos(*lease)).u64(*chunk).u8(remotes.len() as u8);
                remotes.iter().fold(out, |out, remote| out.u64(remote.address).u64(remote.key))
            }
        }
    }

    fn decode(r: &mut Reader<'a>) -> Option<Self> {
        let (id, stamp) = (id(r)?, time(r)?);
        let meta = Meta { size: r.u64()?, version: r.u64()?, generation: r.u64()? };
        let bits = r.u8()?;
        let (checksum, pin) = (optional(r, bits & 1 != 0)?, optional(r, bits & 2 != 0)?.map(PinId));
        let body = match r.u8()? {
            1 => Body::Inline(r.u32().and_then(|len| r.bytes(len as usize))?),
            2 => Body::Shared,
            3 => {
                let (lease, chunk, count) = (time(r)?, r.u64()?, r.u8()?);
                let remote = |_| Some(Remote { address: r.u64()?, key: r.u64()? });
                let remotes = (0..count).map(remote).collect::<Option<_>>()?;
                Body::Read { lease, chunk, remotes }
            }
            _ => return None,
        };
        Some(Self { id, stamp, meta, checksum, pin, body })
    }
}

impl Message for Answer<'_> {
    fn encode_head(&self, out: &mut Vec<u8>) {
        match self {
            Self::Reply(reply) => reply.encode_head(out.u8(1)),
            Self::Denied { id, denial } => match (out.u8(2).u64(id.0), denial) {
                (out, Denial::NotFound) => out.u8(1),
                (out, Denial::Changed) => out.u8(2),
                (out, Denial::OutOfRange { size }) => out.u8(3).u64(*size),
                (out, Denial::Closing) => out.u8(4),
                (out, Denial::Overloaded) => out.u8(5),
                (out, Denial::OutOfMemory) => out.u8(6),
            },
            Self::Waiting { id, stamp, lease, removals, wait } => {
                out.u8(3).u64(id.0).u64(nanos(*stamp)).u64(nanos(*lease)).u64(*removals);
                match wait {
                    Wait::Absent => out.u8(1),
                    Wait::Older(version) => out.u8(2).u64(*version),
                    Wait::Hashing => out.u8(3),
                    Wait::Queued => out.u8(4),
                }
            }
            Self::Renewed { id, pin, stamp } => out.u8(4).u64(id.0).u64(pin.0).u64(nanos(*stamp)),
            Self::Lapsed { id, pin } => out.u8(5).u64(id.0).u64(pin.0),
            Self::Pong(stamp) => out.u8(6).u64(nanos(*stamp)),
            Self::Status(phase) => out.u8(7).u8(*phase as u8),
            Self::Bye => out.u8(8),
            Self::Probe => out.u8(9),
        };
    }

    fn inline(&self) -> &[u8] {
        match self {
            Self::Reply(Reply { body: Body::Inline(bytes), .. }) => bytes,
            _ => &[],
        }
    }
}

impl<'a> Answer<'a> {
    #[inline]
    pub fn decode(r: &mut Reader<'a>) -> Option<Self> {
        Some(match r.u8()? {
            1 => Self::Reply(Reply::decode(r)?),
            2 => Self::Denied {
                id: id(r)?,
                denial: match r.u8()? {
                    1 => Denial::NotFound,
                    2 => Denial::Changed,
                    3 => Denial::OutOfRange { size: r.u64()? },
                    4 => Denial::Closing,
                    5 => Denial::Overloaded,
                    6 => Denial::OutOfMemory,
                    _ => return None,
                },
            },
            3 => Self::Waiting {
                id: id(r)?,
                stamp: time(r)?,
                lease: time(r)?,
                removals: r.u64()?,
                wait: match r.u8()? {
                    1 => Wait::Absent,
                    2 => Wait::Older(r.u64()?),
                    3 => Wait::Hashing,
                    4 => Wait::Queued,
                    _ => return None,
                },
            },
            4 => Self::Renewed { id: id(r)?, pin: pin(r)?, stamp: time(r)? },
            5 => Self::Lapsed { id: id(r)?, pin: pin(r)? },
            6 => Self::Pong(time(r)?),
            7 => Self::Status(phase(r)?),
            8 => Self::Bye,
            9 => Self::Probe,
            _ => return None,
        })
    }

    /// When the ask that this answers was sent, if it says.
    pub fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::Reply(Reply { stamp, .. })
            | Self::Waiting { stamp, .. }
            | Self::Renewed { stamp, .. }
            | Self::Pong(stamp) => Some(*stamp),
            _ => None,
        }
    }
}
