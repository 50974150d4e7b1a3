//! Fetches that take their bytes from other readers, and pass them on.
//!
//! A long fetch becomes a [`Member`] of its owner's line for those bytes. It keeps its pin and its
//! attempt there, so it can always go back to reading from the owner, from where it has got to.
//!
//! From a relay it takes *parts*. Each is a fetch of its own, in a session that it has as the
//! relay's guest, and is copied into the attempt's buffer once its own lease has covered it. So
//! whatever a relay does, it leaves no read pending in that buffer, and no doubtful byte.
//!
//! | File | Job |
//! |---|---|
//! | `member` | Follows the owner's directions, and reports to it |
//! | `parts` | Fetches parts from a relay |
//! | `ending` | Delivers the result, and keeps the pin while relayed bytes are checked |
//! | `feed` | Gives parts to guests, and shared pages to those on this host |

mod ending;
mod feed;
mod member;
mod parts;

use std::time::Duration;

use rustc_hash::FxHashMap;

use self::member::Member;
use super::session::Session;
use super::{Requester, Route};
use crate::fetch::FetchId;
use crate::key::Rank;
use crate::memory::WeakBatch;
use crate::nic::AfterLapse;
use crate::protocol::Context;
use crate::protocol::wire::{RequestId, Token};
use crate::table;

/// The way to a relay of this rank and address, if there is one.
pub(crate) type Router = Box<dyn Fn(Rank, &[u8]) -> Option<Route> + Send>;

/// What a rank needs in order to take part.
pub(crate) struct Relayer {
    /// Where guests find it, and what their packets must carry.
    pub address: Vec<u8>,
    pub pass: crate::address::Secret,
    /// Readers that have the same number here have no network between them.
    pub host: u64,
    pub router: Router,
}

#[derive(Default)]
pub(super) struct Relays {
    /// By attempt.
    members: FxHashMap<RequestId, Box<Member>>,
    grants: FxHashMap<u64, RequestId>,
    /// The results that neighbours may map, by grant.
    pages: FxHashMap<u64, WeakBatch>,
    /// The member and the session of each part that is being fetched.
    parts: FxHashMap<FetchId, (RequestId, Token)>,
    /// The session with each relay, by its address, and when it was last used.
    sessions: FxHashMap<Vec<u8>, (Token, Duration)>,
    /// How many owners it was last seen to be fetching from.
    owners: u32,
}

impl Relays {
    /// The sessions that stay although they are idle.
    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        self.sessions.values().map(|&(token, _)| token)
    }

    #[cfg(feature = "testing")]
    pub fn len(&self) -> usize {
        let Self { members, grants, pages, parts, sessions, .. } = self;
        members.len() + grants.len() + pages.len() + parts.len() + sessions.len()
    }
}

/// A number that nobody can guess who lacks this rank's pass.
fn random(cx: &mut Context) -> u64 {
    let id = cx.next_id().to_le_bytes();
    let hash = crate::address::keyed_hash(&cx.secret, &[b"relays", &id]);
    u64::from_le_bytes(*hash.first_chunk().expect("it has 16 bytes"))
}

impl Session {
    /// Whether a relay that was last used at `used_at` may still need to hear that a lapsed pin is
    /// free. It says so with each probe, so a probe that comes alone settles that.
    fn may_be_held_for(&self, cx: &Context, used_at: Duration) -> bool {
        let (since, lease) = (used_at.max(self.lapse_heard_at), cx.config.lease);
        cx.rails[self.links.control().rail].traits.after_lapse != AfterLapse::Free
            && self.links.gone.is_none()
            && self.links.heard_at() < since + 2 * lease
            && cx.since(since) < 2 * lease + 4 * cx.config.timeout
    }
}

impl Requester {
    /// Works on a member, and then takes its next step.
    fn with_member(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        work: impl FnOnce(&mut Self, &mut Context, &mut Member),
    ) {
        let Some(mut member) = self.relays.members.remove(&id) else { return };
        work(self, cx, &mut member);
        self.step(cx, &mut member);
        self.relays.members.insert(id, member);
    }

    fn member_ids(&self) -> Vec<RequestId> {
        let mut ids = Vec::from_iter(self.relays.members.keys().copied());
        ids.sort_unstable();
        ids
    }

    fn count_owners(&self) -> u32 {
        self.sessions.values().filter(|it| it.active > 0 && !it.is_guest).count() as u32
    }

    pub(super) fn tick_relays(&mut self, cx: &mut Context) {
        self.relays.owners = self.count_owners();
        for id in self.member_ids() {
            self.with_member(cx, id, Self::tick_member);
        }
        let Relays { members, grants, pages, parts, sessions, .. } = &mut self.relays;
        let used = rustc_hash::FxHashSet::from_iter(members.values().filter_map(|it| it.session()));
        sessions.retain(|_, (token, used_at)| {
            *used_at = if used.contains(token) { cx.now.awake } else { *used_at };
            cx.since(*used_at) <= cx.config.pool_idle
                || self.sessions[token].may_be_held_for(cx, *used_at)
        });
        pages.retain(|_, pages| pages.is_alive());
        table::shrink(members);
        table::shrink(grants);
        table::shrink(pages);
        table::shrink(parts);
        table::shrink(sessions);
    }
}
