//! The names and contents of a round's files.

use std::collections::HashSet;

use crate::bootstrap::family::Lineage;
use crate::bootstrap::{put_error, read_error};
use crate::codec::{Reader, Writer};
use crate::error::Result;

/// Holds the tag of the first round, in a job that its id alone defines.
pub(super) const CALL: &str = "call";

/// One process's claim to be a rank in one round. It is the name of the file with its answer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    pub tag: u64,
    pub rank: u32,
    pub ranks: u32,
    pub nonce: u64,
    pub lineage: Lineage,
}

impl Claim {
    pub fn name(self) -> String {
        let Self { tag, rank, ranks, nonce, lineage } = self;
        format!("{tag:016x}.{rank}.{ranks}.{nonce:016x}.{lineage}")
    }

    pub fn parse(name: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let [tag, rank, ranks, nonce, lineage] = name.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            tag: hex(tag)?,
            rank: rank.parse().ok()?,
            ranks: ranks.parse().ok()?,
            nonce: hex(nonce)?,
            lineage: Lineage::parse(lineage)?,
        })
    }

    /// Whether this is rank 0's claim in a first round, whose tag is its own nonce.
    pub fn is_call(self) -> bool {
        self.rank == 0 && self.tag == self.nonce
    }
}

/// Every rank's bytes, or why the ranks could not meet.
pub(super) type Outcome = Result<Vec<Vec<u8>>>;

pub(super) fn verdict_name(tag: u64) -> String {
    format!("{tag:016x}.verdict")
}

pub(super) fn encode_verdict(claims: &HashSet<Claim>, outcome: &Outcome) -> Vec<u8> {
    let mut out = Vec::new();
    out.u32(claims.len() as u32);
    claims.iter().for_each(|claim| _ = out.u64(claim.nonce));
    out.u8(outcome.is_ok().into());
    match outcome {
        Ok(all) => all.iter().for_each(|bytes| _ = out.u32(bytes.len() as u32).put(bytes)),
        Err(error) => _ = put_error(&mut out, error),
    }
    out
}

/// `None` if the verdict is damaged, or not meant for `nonce`.
pub(super) fn decode_verdict(bytes: &[u8], nonce: u64) -> Option<Outcome> {
    let mut reader = Reader(bytes);
    let count = reader.u32()? as usize;
    reader.bytes(count.checked_mul(8)?)?.chunks(8).find(|listed| *listed == nonce.to_le_bytes())?;
    if reader.u8()? == 0 {
        return read_error(reader).map(Err);
    }
    let mut entry = || reader.u32().and_then(|len| reader.bytes(len as usize)).map(Vec::from);
    (0..count).map(|_| entry()).collect::<Option<_>>().map(Ok)
}
