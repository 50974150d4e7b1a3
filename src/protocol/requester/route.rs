//! How to reach an owner.

use crate::address::Secret;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Route {
    pub secret: Secret,
    pub rails: Vec<RailPair>,
    /// No network lies between, so a relay would gain nothing.
    pub is_near: bool,
}

/// One of our rails, and the owner's NIC that it reaches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RailPair {
    pub rail: usize,
    /// The NIC's place among the owner's of that provider, and so in a reply's memory keys.
    pub place: usize,
    pub name: Vec<u8>,
}

impl Route {
    /// The owner's NICs, one for each of our rails from `first_rail`.
    pub fn in_order(secret: Secret, first_rail: usize, names: Vec<Vec<u8>>) -> Self {
        let pair = |(place, name)| RailPair { rail: first_rail + place, place, name };
        Self { secret, rails: names.into_iter().enumerate().map(pair).collect(), is_near: false }
    }
}
