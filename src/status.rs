//! A rank's status: its keys, counters and pending work as JSON, which a peer fetches in parts.
//!
//! It is generation 0 of its key, which no published batch is. Asking for its first part makes a new
//! one. Each part fits a reply, so nothing is registered or pinned.

use crate::error::{Error, ErrorKind, Result};
use crate::json;
use crate::key::{Key, Rank};
use crate::memory::Meta;
use crate::pending::Pending;
use crate::request::Request;
use crate::stats::{Counters, Stats};
use crate::transport::Transport;

pub(crate) const KEY: &[u8] = b"batch-transport status";
/// The most keys, peers and pieces of work that it lists.
pub(crate) const MOST_LISTED: usize = 1000;
/// Spaces make its length a multiple of this.
const PART: u64 = 2048;
/// More than it takes, if every key has 255 bytes that need escaping.
const MAX_LEN: u64 = 16 << 20;

fn counters(of: &Counters) -> String {
    json::object(&[
        ("fetches", &of.fetches),
        ("errors", &of.errors),
        ("retries", &of.retries),
        ("reads", &of.reads),
        ("fabric_bytes", &of.fabric_bytes),
        ("socket_bytes", &of.socket_bytes),
        ("shared_bytes", &of.shared_bytes),
        ("copied_bytes", &of.copied_bytes),
        ("served_bytes", &of.served_bytes),
        ("relayed_bytes", &of.relayed_bytes),
        ("blocked", &of.blocked.as_secs_f64()),
        ("pins", &of.pins),
        ("pinned_bytes", &of.pinned_bytes),
        ("held_bytes", &of.held_bytes),
    ])
}

fn work(it: &Pending) -> String {
    json::object(&[
        ("kind", &json::text(it.kind)),
        ("peer", &it.peer),
        ("key", &json::or_null(it.key.as_ref().map(json::key))),
        ("version", &json::or_null(it.version)),
        ("state", &json::text(&it.state)),
        ("age", &it.age.as_secs_f64()),
        ("bytes", &it.bytes),
        ("len", &json::or_null(it.len)),
        ("text", &json::text(it)),
    ])
}

/// `keys` have their newest generation and their oldest version. Both lists come with their full length.
pub(crate) fn encode(
    rank: Rank,
    stats: &Stats,
    (keys, key_count): (Vec<(Key, Meta, u64)>, usize),
    (pending, pending_count): (Vec<Pending>, usize),
) -> Vec<u8> {
    let keys = keys.iter().map(|(key, Meta { version, size, .. }, oldest)| {
        json::object(&[
            ("key", &json::key(key)),
            ("version", version),
            ("size", size),
            ("oldest_version", oldest),
        ])
    });
    let peers = stats.peers.iter().take(MOST_LISTED);
    let peers =
        peers.map(|(rank, of)| json::object(&[("rank", rank), ("counters", &counters(of))]));
    let status = json::object(&[
        ("rank", &rank),
        ("pid", &std::process::id()),
        ("key_count", &key_count),
        ("keys", &json::list(keys)),
        ("stored_bytes", &stats.stored_bytes),
        ("pooled_bytes", &stats.pooled_bytes),
        ("total", &counters(&stats.total)),
        ("peers", &json::list(peers)),
        ("pending_count", &pending_count),
        ("pending", &json::list(pending.iter().map(work))),
    ]);
    let mut text = status.into_bytes();
    text.resize(text.len().next_multiple_of(PART as usize), b' ');
    text
}

impl dyn Transport {
    /// Blocks for what `batch-transport status --json` prints: the keys, counters and pending work
    /// of a rank of a built-in backend. The polling thread answers, whatever that rank's program does.
    pub fn status_of(&self, rank: impl Into<Rank>) -> Result<String> {
        let rank = rank.into();
        let part = |start| Request::new(rank, KEY).generation(0).range(start..start + PART);
        let first = self.fetch(part(0)).wait()?;
        let (meta, mut text) = (first.meta(), first.to_vec());
        let damaged = || Error::new(ErrorKind::Protocol, "its status is damaged").with_peer(rank);
        if meta.size > MAX_LEN {
            return Err(damaged());
        }
        let rest = (PART..meta.size).step_by(PART as usize).map(part);
        for fetch in self.fetch_many(rest.collect()) {
            let part = fetch.wait()?;
            if part.meta() != meta {
                let message = "another thread asked for its status meanwhile";
                return Err(Error::new(ErrorKind::Changed, message).with_peer(rank));
            }
            text.extend_from_slice(&part);
        }
        text.truncate(text.trim_ascii_end().len());
        String::from_utf8(text).map_err(|_| damaged())
    }
}
