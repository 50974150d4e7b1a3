//! The names of things: ranks and keys.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_KEY_LEN;

/// One process of a job, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl Rank {
    /// The names for a file of this rank's, in the order in which to try them.
    pub(crate) fn file_names(self, extension: &str) -> impl Iterator<Item = String> {
        let later = (2_u64..).map(move |count| format!("rank-{self}.{count}.{extension}"));
        [format!("rank-{self}.{extension}")].into_iter().chain(later)
    }
}

impl From<u32> for Rank {
    fn from(rank: u32) -> Self {
        Self(rank)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What an owner publishes a batch under. The integer 7 and the name `"7"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// An integer, such as a record number.
    Int(u64),
    /// Any bytes, at most [`MAX_KEY_LEN`] of them.
    Name(Arc<[u8]>),
}

impl Key {
    /// Refuses a name longer than [`MAX_KEY_LEN`].
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Name(name) if name.len() > MAX_KEY_LEN => Err(Error::new(
                ErrorKind::Limit,
                format!("the key has {} bytes, and the limit is {MAX_KEY_LEN}", name.len()),
            )),
            _ => Ok(()),
        }
    }
}

impl From<u64> for Key {
    fn from(key: u64) -> Self {
        Self::Int(key)
    }
}

impl From<&[u8]> for Key {
    fn from(name: &[u8]) -> Self {
        Self::Name(name.into())
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        name.as_bytes().into()
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(key) => key.fmt(f),
            Self::Name(name) => {
                let shown = &name[..name.len().min(MAX_KEY_LEN)];
                write!(f, "{:?}", String::from_utf8_lossy(shown))
            }
        }
    }
}
