//! How a packet is laid out, and the fields that asks and answers share.
//!
//! A message starts with its tag and its length. So a rank skips a message that it does not know,
//! and ignores fields past those that it knows, and neither needs a new wire version.

use std::time::Duration;

use super::tags::{ABSENCES, header};
use super::{BarrierFault, BarrierStatus, Header, Phase, PinId, RequestId, Token};
use crate::address::WIRE_VERSION;
use crate::codec::{Reader, Writer};
use crate::key::Rank;
use crate::memory::Remote;

/// The most that a message takes besides its inline bytes: a reply with a memory key for each of
/// the most rails.
pub(crate) const MAX_MESSAGE: usize = 640;

/// An ask or an answer.
pub(crate) trait Message<'a>: Sized {
    /// Writes its fields, but for [`inline`](Self::inline), and gives its tag.
    fn encode_fields(&self, out: &mut Vec<u8>) -> u8;

    /// `None` if the tag is unknown or the fields are malformed.
    fn decode_fields(tag: u8, fields: &mut Reader<'a>) -> Option<Self>;

    /// Whether it goes ahead of the messages that carry bytes, and of those that wait with them.
    fn may_overtake(&self) -> bool;

    /// The bytes of a batch, or the list of pieces, that it ends with.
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

    #[cfg(feature = "testing")]
    fn encode(&self, out: &mut Vec<u8>) {
        self.encode_head(out);
        out.extend_from_slice(self.inline());
    }

    /// The packet's next message that this rank understands.
    #[inline(always)]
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

pub(super) fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

pub(super) fn time(reader: &mut Reader<'_>) -> Option<Duration> {
    reader.u64().map(Duration::from_nanos)
}

pub(super) fn id(reader: &mut Reader<'_>) -> Option<RequestId> {
    reader.u64().map(RequestId)
}

pub(super) fn pin(reader: &mut Reader<'_>) -> Option<PinId> {
    reader.u64().map(PinId)
}

pub(super) fn phase(reader: &mut Reader<'_>) -> Option<Phase> {
    [Phase::Running, Phase::Finished, Phase::Released].get(usize::from(reader.u8()?)).copied()
}

/// A field that is there only if `present`. The outer `None` is a short message.
pub(super) fn optional(reader: &mut Reader<'_>, present: bool) -> Option<Option<u64>> {
    if present { reader.u64().map(Some) } else { Some(None) }
}

/// `len` bytes at the end of a message, so that a field can be added before them.
pub(super) fn ending<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let len = reader.u32()? as usize;
    Some(&reader.0[reader.0.len().checked_sub(len)?..])
}

pub(super) fn remotes(reader: &mut Reader<'_>) -> Option<Vec<Remote>> {
    (0..reader.u8()?).map(|_| Some(Remote { address: reader.u64()?, key: reader.u64()? })).collect()
}

pub(super) fn put_remotes<'o>(out: &'o mut Vec<u8>, remotes: &[Remote]) -> &'o mut Vec<u8> {
    remotes.iter().fold(out.u8(remotes.len() as u8), |out, it| out.u64(it.address).u64(it.key))
}

/// Gives `tag`, once the fields that `_written` stands for are in the packet.
pub(super) fn tagged(tag: u8, _written: &mut Vec<u8>) -> u8 {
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

    #[inline(always)]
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

impl BarrierStatus {
    pub(super) fn encode<'o>(&self, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.u64(self.entered).u64(self.arrived).u64(self.passed);
        match self.fault {
            None => out.u8(0),
            Some(it) => out.u8(it.absence as u8 + 1).u64(it.first).u32(it.rank.0),
        }
    }

    pub(super) fn decode(r: &mut Reader<'_>) -> Option<Self> {
        let (entered, arrived, passed) = (r.u64()?, r.u64()?, r.u64()?);
        let fault = match usize::from(r.u8()?).checked_sub(1) {
            None => None,
            Some(at) => Some(BarrierFault {
                absence: *ABSENCES.get(at)?,
                first: r.u64()?,
                rank: Rank(r.u32()?),
            }),
        };
        Some(Self { entered, arrived, passed, fault })
    }
}
