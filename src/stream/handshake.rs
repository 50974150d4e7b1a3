//! How a connection begins. Each side shows that it has the owner's secret, without sending it.
//!
//! ```text
//! caller                  owner
//!   Hello      ───────▶
//!              ◀───────   Verdict, with the owner's nonce and proof
//!   proof      ───────▶
//! ```
//!
//! A proof is an HMAC of the hello and both nonces, so one that was overheard is of no use later.

use crate::address::{Secret, WIRE_VERSION, is_same, keyed_hash};
use crate::codec::{Reader, Writer};

const MAGIC: [u8; 3] = [b'b', b't', WIRE_VERSION];
pub(crate) const HELLO_LEN: usize = 52;
pub(crate) const VERDICT_LEN: usize = 33;
pub(crate) const PROOF_LEN: usize = 16;

/// A NIC's random name, which is no secret.
pub(crate) type Id = [u8; 16];
pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; PROOF_LEN];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Control = 1,
    /// The lane without which the caller cannot read.
    Lane,
    ExtraLane,
}

#[derive(Clone, Copy)]
pub(crate) struct Hello {
    pub purpose: Purpose,
    pub owner: Id,
    pub caller: Id,
    pub nonce: Nonce,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.u8(self.purpose as u8).put(&self.owner).put(&self.caller).put(&self.nonce);
        out
    }

    pub fn decode(bytes: &[u8; HELLO_LEN]) -> Option<Self> {
        let r = &mut Reader(bytes.strip_prefix(&MAGIC)?);
        let code = r.u8()?;
        let purposes = [Purpose::Control, Purpose::Lane, Purpose::ExtraLane];
        let purpose = purposes.into_iter().find(|&it| it as u8 == code)?;
        Some(Self { purpose, owner: r.array()?, caller: r.array()?, nonce: r.array()? })
    }

    /// The owner's verdict, and the proof that the caller must then give.
    pub fn welcome(&self, secret: &Secret, nonce: Nonce) -> (Verdict, Proof) {
        let proof = |side: &[u8]| keyed_hash(secret, &[side, &self.encode(), &nonce]);
        (Verdict::Welcome { nonce, proof: proof(b"owner") }, proof(b"caller"))
    }

    /// The caller's proof, if the owner's is right.
    pub fn answer(&self, secret: &Secret, nonce: Nonce, owners: Proof) -> Option<Proof> {
        match self.welcome(secret, nonce) {
            (Verdict::Welcome { proof, .. }, callers) if is_same(proof, owners) => Some(callers),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Welcome {
        nonce: Nonce,
        proof: Proof,
    },
    /// The hello is for some other NIC.
    NotHere,
    /// The owner takes no more extra lanes.
    Full,
}

impl Verdict {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = match self {
            Self::Welcome { nonce, proof } => [&[1], &nonce[..], proof].concat(),
            Self::NotHere => vec![2],
            Self::Full => vec![3],
        };
        out.resize(VERDICT_LEN, 0);
        out
    }

    pub fn decode(bytes: &[u8; VERDICT_LEN]) -> Option<Self> {
        let r = &mut Reader(bytes);
        match r.u8()? {
            1 => Some(Self::Welcome { nonce: r.array()?, proof: r.array()? }),
            2 => Some(Self::NotHere),
            3 => Some(Self::Full),
            _ => None,
        }
    }
}
