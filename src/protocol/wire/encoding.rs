//! The bytes of each message. `docs/protocol.md` has the same as tables.
//!
//! A message starts with its tag and its length. So a rank skips a message that it does not know,
//! and ignores fields past those that it knows, and neither needs a new wire version.

use std::time::Duration;

use super::{
    Answer, Ask, Body, Denial, Earlier, Header, Phase, PinId, Reply, RequestId, Token, Trigger,
    Wait,
};
use crate::address::WIRE_VERSION;
use crate::codec::{Reader, Writer};
use crate::key::{Key, Rank};
use crate::memory::{Meta, Remote};
use crate::request::Span;

/// The most that a message takes besides its inline bytes: a reply with a memory key for each of
/// the most rails.
pub(crate) const MAX_MESSAGE: usize = 640;

mod header {
    pub const ASKS: u8 = 1;
    pub const ANSWERS: u8 = 2;
}

mod ask {
    pub const TRIGGER: u8 = 1;
    pub const RENEW: u8 = 2;
    pub const RELEASE_PIN: u8 = 3;
    pub const RELEASE_ANY: u8 = 4;
    pub const PING: u8 = 5;
    pub const STATUS: u8 = 6;
    pub const BYE: u8 = 7;
}

mod answer {
    pub const REPLY: u8 = 1;
    pub const DENIED: u8 = 2;
    pub const WAITING: u8 = 3;
    pub const RENEWED: u8 = 4;
    pub const LAPSED: u8 = 5;
    pub const PONG: u8 = 6;
    pub const STATUS: u8 = 7;
    pub const BYE: u8 = 8;
    pub const PROBE: u8 = 9;
}

/// A trigger's flags. Each of the first six adds a field, in this order.
mod option {
    pub const START: u32 = 1 << 0;
    pub const END: u32 = 1 << 1;
    pub const MIN_VERSION: u32 = 1 << 2;
    pub const GENERATION: u32 = 1 << 3;
    pub const WAITED: u32 = 1 << 4;
    pub const OFFERED: u32 = 1 << 5;
    pub const NAMED: u32 = 1 << 6;
    pub const CHECKSUM: u32 = 1 << 7;
    pub const HOLD: u32 = 1 << 8;
    pub const COPY: u32 = 1 << 9;
    /// An owner that ignored any other would give bytes that were not asked for.
    pub const KNOWN: u32 = (1 << 10) - 1;
}

/// A reply's flags. Each adds a field, in this order.
mod extra {
    pub const CHECKSUM: u8 = 1 << 0;
    pub const PIN: u8 = 1 << 1;
}

mod body {
    pub const INLINE: u8 = 1;
    pub const SHARED: u8 = 2;
    pub const READ: u8 = 3;
}

mod denial {
    pub const NOT_FOUND: u8 = 1;
    pub const CHANGED: u8 = 2;
    pub const OUT_OF_RANGE: u8 = 3;
    pub const CLOSING: u8 = 4;
    pub const OVERLOADED: u8 = 5;
    pub const OUT_OF_MEMORY: u8 = 6;
}

mod wait {
    pub const ABSENT: u8 = 1;
    pub const OLDER: u8 = 2;
    pub const HASHING: u8 = 3;
    pub const QUEUED: u8 = 4;
}

/// An ask or an answer.
pub(crate) trait Message<'a>: Sized {
    /// Writes its fields, but for [`inline`](Self::inline), and gives its tag.
    fn encode_fields(&self, out: &mut Vec<u8>) -> u8;

    /// `None` if the tag is unknown or the fields are malformed.
    fn decode_fields(tag: u8, fields: &mut Reader<'a>) -> Option<Self>;

    /// The bytes of a batch that it ends with.
    fn inline(&self) -> &[u8] {
        &[]
    }

    /// Appends all but [`inline`](Self::inline) to a packet.
    #[inline]
    fn encode_head(&self, out: &mut Vec<u8>) {
        let at = out.len();
        let tag = self.encode_fields(out.u32(0));
        let len = out.len() - at - 4 + self.inline().len();
        out[at..at + 4].copy_from_slice(&((len as u32) << 8 | u32::from(tag)).to_le_bytes());
    }

    fn encode(&self, out: &mut Vec<u8>) {
        self.encode_head(out);
        out.extend_from_slice(self.inline());
    }

    /// The packet's next message that this rank understands.
    #[inline]
    fn decode(packet: &mut Reader<'a>) -> Option<Self> {
        loop {
            let head = packet.u32()?;
            let mut fields = Reader(packet.bytes(head as usize >> 8)?);
            if let Some(message) = Self::decode_fields(head as u8, &mut fields) {
                return Some(message);
            }
        }
    }
}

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

fn phase(reader: &mut Reader<'_>) -> Option<Phase> {
    [Phase::Running, Phase::Finished, Phase::Released].get(usize::from(reader.u8()?)).copied()
}

/// A field that is there only if `present`. The outer `None` is a short message.
fn optional(reader: &mut Reader<'_>, present: bool) -> Option<Option<u64>> {
    if present { reader.u64().map(Some) } else { Some(None) }
}

/// Gives `tag`, once the fields that `_written` stands for are in the packet.
fn tagged(tag: u8, _written: &mut Vec<u8>) -> u8 {
    tag
}

impl<'a> Header<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![WIRE_VERSION];
        match self {
            Self::Ask { token, secret, rank, process, name } => {
                out.u8(header::ASKS).u64(token.0).put(secret).u32(rank.0).u32(*process).short(name)
            }
            Self::Answer { token } => out.u8(header::ANSWERS).u64(token.0),
        };
        out
    }

    #[inline]
    pub fn decode(r: &mut Reader<'a>) -> Option<Self> {
        match (r.u8()?, r.u8()?, Token(r.u64()?)) {
            (WIRE_VERSION, header::ASKS, token) => Some(Self::Ask {
                token,
                secret: r.array()?,
                rank: Rank(r.u32()?),
                process: r.u32()?,
                name: r.short()?,
            }),
            (WIRE_VERSION, header::ANSWERS, token) => Some(Self::Answer { token }),
            _ => None,
        }
    }
}

impl Trigger {
    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        let (waited, offered) = match self.earlier {
            None => (None, None),
            Some(Earlier::Waited { removals }) => (Some(removals), None),
            Some(Earlier::Offered { generation }) => (None, Some(generation)),
        };
        let start = Some(self.range.start).filter(|&start| start > 0);
        let fields = [start, self.range.end, self.min_version, self.generation, waited, offered];
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let flags = flag(start.is_some(), option::START)
            | flag(self.range.end.is_some(), option::END)
            | flag(self.min_version.is_some(), option::MIN_VERSION)
            | flag(self.generation.is_some(), option::GENERATION)
            | flag(waited.is_some(), option::WAITED)
            | flag(offered.is_some(), option::OFFERED)
            | flag(matches!(self.key, Key::Name(_)), option::NAMED)
            | flag(self.checksum, option::CHECKSUM)
            | flag(self.hold, option::HOLD)
            | flag(self.copy, option::COPY);
        out.u64(self.id.0).u64(nanos(self.stamp)).u32(flags);
        if flags & (option::NAMED - 1) != 0 {
            fields.into_iter().flatten().for_each(|field| _ = out.u64(field));
        }
        match &self.key {
            Key::Int(key) => out.u64(*key),
            Key::Name(name) => out.short(name),
        }
    }

    #[inline]
    fn decode(r: &mut Reader<'_>) -> Option<Self> {
        let (id, stamp) = (id(r)?, time(r)?);
        let flags = r.u32().filter(|flags| flags & !option::KNOWN == 0)?;
        let has = |flag| flags & flag != 0;
        Some(Self {
            id,
            stamp,
            range: Span {
                start: optional(r, has(option::START))?.unwrap_or(0),
                end: optional(r, has(option::END))?,
            },
            min_version: optional(r, has(option::MIN_VERSION))?,
            generation: optional(r, has(option::GENERATION))?,
            earlier: match (has(option::WAITED), has(option::OFFERED)) {
                (false, false) => None,
                (true, false) => Some(Earlier::Waited { removals: r.u64()? }),
                (false, true) => Some(Earlier::Offered { generation: r.u64()? }),
                (true, true) => return None,
            },
            key: if has(option::NAMED) { r.short()?.into() } else { r.u64()?.into() },
            checksum: has(option::CHECKSUM),
            hold: has(option::HOLD),
            copy: has(option::COPY),
        })
    }
}

impl Message<'_> for Ask {
    fn encode_fields(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Trigger(trigger) => tagged(ask::TRIGGER, trigger.encode(out)),
            Self::Renew { id, pin, stamp } => {
                tagged(ask::RENEW, out.u64(id.0).u64(pin.0).u64(nanos(*stamp)))
            }
            Self::Release { id, pin: Some(pin) } => {
                tagged(ask::RELEASE_PIN, out.u64(id.0).u64(pin.0))
            }
            Self::Release { id, pin: None } => tagged(ask::RELEASE_ANY, out.u64(id.0)),
            Self::Ping(stamp) => tagged(ask::PING, out.u64(nanos(*stamp))),
            Self::Status(phase) => tagged(ask::STATUS, out.u8(*phase as u8)),
            Self::Bye { is_reading } => tagged(ask::BYE, out.u8((*is_reading).into())),
        }
    }

    #[inline]
    fn decode_fields(tag: u8, r: &mut Reader<'_>) -> Option<Self> {
        Some(match tag {
            ask::TRIGGER => Self::Trigger(Trigger::decode(r)?),
            ask::RENEW => Self::Renew { id: id(r)?, pin: pin(r)?, stamp: time(r)? },
            ask::RELEASE_PIN => Self::Release { id: id(r)?, pin: Some(pin(r)?) },
            ask::RELEASE_ANY => Self::Release { id: id(r)?, pin: None },
            ask::PING => Self::Ping(time(r)?),
            ask::STATUS => Self::Status(phase(r)?),
            ask::BYE => Self::Bye { is_reading: r.u8()? != 0 },
            _ => return None,
        })
    }
}

impl<'a> Reply<'a> {
    fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        let Meta { size, version, generation } = self.meta;
        let fixed = [self.id.0, nanos(self.stamp), size, version, generation].map(u64::to_le_bytes);
        let flags =
            self.checksum.map_or(0, |_| extra::CHECKSUM) | self.pin.map_or(0, |_| extra::PIN);
        out.put(fixed.as_flattened()).u8(flags);
        if let Some(checksum) = self.checksum {
            out.u64(checksum);
        }
        if let Some(pin) = self.pin {
            out.u64(pin.0);
        }
        match &self.body {
            Body::Inline(bytes) => out.u8(body::INLINE).u32(bytes.len() as u32),
            Body::Shared => out.u8(body::SHARED),
            Body::Read { lease, chunk, remotes } => {
                out.u8(body::READ).u64(nanos(*lease)).u64(*chunk).u8(remotes.len() as u8);
                remotes.iter().fold(out, |out, remote| out.u64(remote.address).u64(remote.key))
            }
        }
    }

    #[inline]
    fn decode(r: &mut Reader<'a>) -> Option<Self> {
        let fixed = &mut Reader(r.bytes(41)?);
        let (id, stamp) = (id(fixed)?, time(fixed)?);
        let meta = Meta { size: fixed.u64()?, version: fixed.u64()?, generation: fixed.u64()? };
        let flags = fixed.u8()?;
        let checksum = optional(r, flags & extra::CHECKSUM != 0)?;
        let pin = optional(r, flags & extra::PIN != 0)?.map(PinId);
        let body = match r.u8()? {
            // The bytes end the message, so that a field can be added before them.
            body::INLINE => {
                let len = r.u32()? as usize;
                Body::Inline(&r.0[r.0.len().checked_sub(len)?..])
            }
            body::SHARED => Body::Shared,
            body::READ => {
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

impl Denial {
    fn encode(self, out: &mut Vec<u8>) -> &mut Vec<u8> {
        match self {
            Self::NotFound => out.u8(denial::NOT_FOUND),
            Self::Changed => out.u8(denial::CHANGED),
            Self::OutOfRange { size } => out.u8(denial::OUT_OF_RANGE).u64(size),
            Self::Closing => out.u8(denial::CLOSING),
            Self::Overloaded => out.u8(denial::OVERLOADED),
            Self::OutOfMemory => out.u8(denial::OUT_OF_MEMORY),
        }
    }

    fn decode(r: &mut Reader<'_>) -> Option<Self> {
        Some(match r.u8()? {
            denial::NOT_FOUND => Self::NotFound,
            denial::CHANGED => Self::Changed,
            denial::OUT_OF_RANGE => Self::OutOfRange { size: r.u64()? },
            denial::CLOSING => Self::Closing,
            denial::OVERLOADED => Self::Overloaded,
            denial::OUT_OF_MEMORY => Self::OutOfMemory,
            _ => return None,
        })
    }
}

impl Wait {
    fn encode(self, out: &mut Vec<u8>) -> &mut Vec<u8> {
        match self {
            Self::Absent => out.u8(wait::ABSENT),
            Self::Older(version) => out.u8(wait::OLDER).u64(version),
            Self::Hashing => out.u8(wait::HASHING),
            Self::Queued => out.u8(wait::QUEUED),
        }
    }

    fn decode(r: &mut Reader<'_>) -> Option<Self> {
        Some(match r.u8()? {
            wait::ABSENT => Self::Absent,
            wait::OLDER => Self::Older(r.u64()?),
            wait::HASHING => Self::Hashing,
            wait::QUEUED => Self::Queued,
            _ => return None,
        })
    }
}

impl<'a> Message<'a> for Answer<'a> {
    fn encode_fields(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Reply(reply) => tagged(answer::REPLY, reply.encode(out)),
            Self::Denied { id, denial } => tagged(answer::DENIED, denial.encode(out.u64(id.0))),
            Self::Waiting { id, stamp, lease, removals, wait } => {
                out.u64(id.0).u64(nanos(*stamp)).u64(nanos(*lease)).u64(*removals);
                tagged(answer::WAITING, wait.encode(out))
            }
            Self::Renewed { id, pin, stamp } => {
                tagged(answer::RENEWED, out.u64(id.0).u64(pin.0).u64(nanos(*stamp)))
            }
            Self::Lapsed { id, pin } => tagged(answer::LAPSED, out.u64(id.0).u64(pin.0)),
            Self::Pong(stamp) => tagged(answer::PONG, out.u64(nanos(*stamp))),
            Self::Status(phase) => tagged(answer::STATUS, out.u8(*phase as u8)),
            Self::Bye => answer::BYE,
            Self::Probe => answer::PROBE,
        }
    }

    #[inline]
    fn decode_fields(tag: u8, r: &mut Reader<'a>) -> Option<Self> {
        Some(match tag {
            answer::REPLY => Self::Reply(Reply::decode(r)?),
            answer::DENIED => Self::Denied { id: id(r)?, denial: Denial::decode(r)? },
            answer::WAITING => Self::Waiting {
                id: id(r)?,
                stamp: time(r)?,
                lease: time(r)?,
                removals: r.u64()?,
                wait: Wait::decode(r)?,
            },
            answer::RENEWED => Self::Renewed { id: id(r)?, pin: pin(r)?, stamp: time(r)? },
            answer::LAPSED => Self::Lapsed { id: id(r)?, pin: pin(r)? },
            answer::PONG => Self::Pong(time(r)?),
            answer::STATUS => Self::Status(phase(r)?),
            answer::BYE => Self::Bye,
            answer::PROBE => Self::Probe,
            _ => return None,
        })
    }

    #[inline]
    fn inline(&self) -> &[u8] {
        match self {
            Self::Reply(Reply { body: Body::Inline(bytes), .. }) => bytes,
            _ => &[],
        }
    }
}
