//! What a member gives its guests: parts as they arrive, and pages for those on its host.

use std::ops::Range;

use super::member::Member;
use crate::fetch::FetchId;
use crate::memory::Batch;
use crate::protocol::action::{Relaying, RequestOf};
use crate::protocol::requester::Requester;
use crate::protocol::wire::{MAX_PACK_LEN, PartName, RequestId};
use crate::protocol::{Action, Context};

/// How far a member is with moving its bytes into pages that neighbours can map.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pages {
    Unasked,
    /// The new buffer has this number.
    Preparing(RequestId),
    Ready(RequestId),
    InUse,
    Refused,
}

pub(super) struct Feed {
    pub grant: u64,
    /// The guests' requests, and the bytes that each waits for. `None` is the pages.
    waiting: Vec<(RequestOf, Option<Range<usize>>)>,
    pub has_guests: bool,
    pages: Pages,
}

fn refuse(cx: &mut Context, request: RequestOf) {
    cx.actions.push_back(Action::relaying(Relaying::Give { request, pages: None }));
}

impl Feed {
    pub fn new(grant: u64) -> Self {
        Self { grant, waiting: Vec::new(), has_guests: false, pages: Pages::Unasked }
    }

    /// Gives a part that has just come from a relay to those who wait for it, with no copy.
    pub fn pass_on(&mut self, cx: &mut Context, range: Range<usize>, bytes: &Batch) {
        let is_within = |it: &Range<usize>| range.start <= it.start && it.end <= range.end;
        for (request, wanted) in
            self.waiting.extract_if(.., |it| it.1.as_ref().is_some_and(is_within))
        {
            let wanted = wanted.expect("just seen");
            let bytes = bytes.slice(wanted.start - range.start..wanted.end - range.start);
            cx.actions.push_back(Action::relaying(Relaying::Expose { request, bytes }));
        }
    }

    fn refuse_pages(&mut self, cx: &mut Context, fetch: FetchId) {
        if let Pages::Ready(attempt) = std::mem::replace(&mut self.pages, Pages::Refused) {
            cx.actions.push_back(Action::FreeBuffer { fetch, attempt });
        }
        self.waiting.extract_if(.., |it| it.1.is_none()).for_each(|it| refuse(cx, it.0));
    }

    pub fn close(&mut self, cx: &mut Context, fetch: FetchId) {
        self.refuse_pages(cx, fetch);
        self.waiting.drain(..).for_each(|it| refuse(cx, it.0));
    }
}

impl Requester {
    /// A guest asks for a part. `is_awaited` says which earlier requests still stand.
    pub fn on_wanted(
        &mut self,
        cx: &mut Context,
        request: RequestOf,
        PartName { grant, range }: PartName,
        is_awaited: impl Fn(RequestOf) -> bool,
    ) {
        let member = self.relays.grants.get(&grant).and_then(|id| self.relays.members.get_mut(id));
        let fits = |len| range.as_ref().is_none_or(|it| it.end <= len && it.len() <= MAX_PACK_LEN);
        if let Some(member) = member.filter(|it| fits(it.len)) {
            member.feed.has_guests = true;
            let (id, waiting) = (member.id, &mut member.feed.waiting);
            if waiting.len() == waiting.capacity() {
                waiting.retain(|it| is_awaited(it.0));
            }
            waiting.push((request, range));
            return self.on_moved(cx, id);
        }
        let pages = self.relays.pages.get(&grant).and_then(|it| it.upgrade());
        cx.actions.push_back(Action::relaying(match (pages.filter(|it| fits(it.len())), range) {
            (Some(pages), Some(range)) => Relaying::Expose { request, bytes: pages.slice(range) },
            (pages, _) => Relaying::Give { request, pages },
        }));
    }

    /// Has the parts copied out that guests wait for, and that the member is sure of.
    pub(super) fn serve_guests(&mut self, cx: &mut Context, member: &mut Member) {
        let verified = self.transfer(member).map_or(0, |it| it.verified);
        let (attempt, Feed { grant, waiting, .. }) = (member.id, &mut member.feed);
        let is_there = |it: &Range<usize>| it.end <= verified;
        for (request, range) in waiting.extract_if(.., |it| it.1.as_ref().is_some_and(is_there)) {
            let name = PartName { grant: *grant, range };
            cx.actions.push_back(Action::relaying(Relaying::Cut { request, attempt, name }));
        }
    }

    /// Takes the next step towards pages, and says whether the member must stand still for it.
    pub(super) fn move_to_pages(&mut self, cx: &mut Context, member: &mut Member) -> bool {
        let is_wanted = member.feed.waiting.iter().any(|it| it.1.is_none());
        let Some(transfer) = self.transfer(member) else { return false };
        let Member { id: attempt, fetch, owner, len, has_destination, .. } = *member;
        // Later, copying what has arrived could take longer than the rest takes to arrive.
        let is_early = transfer.planned <= len / 2;
        match member.feed.pages {
            Pages::Unasked if is_wanted && is_early && !has_destination => {
                let pages = RequestId(cx.next_id());
                member.feed.pages = Pages::Preparing(pages);
                let allocate = Relaying::NeedPages { owner, attempt, pages, len };
                cx.actions.push_back(Action::relaying(allocate));
            }
            Pages::Ready(pages) if is_early => {
                let prefix = transfer.planned;
                if transfer.verified < prefix || transfer.boundaries.is_none() {
                    return true;
                }
                member.feed.pages = Pages::InUse;
                transfer.placing.extend((prefix > 0).then_some(0..prefix));
                transfer.verified = 0;
                member.drain_end = 0;
                let swap = Relaying::UsePages { owner, attempt, pages, prefix };
                cx.actions.push_back(Action::relaying(swap));
            }
            Pages::Unasked | Pages::Refused if is_wanted => member.feed.refuse_pages(cx, fetch),
            Pages::Ready(_) => member.feed.refuse_pages(cx, fetch),
            _ => {}
        }
        false
    }

    /// A member's pages have been allocated, or cannot be. Says whether they are to be kept.
    pub fn on_pages(&mut self, cx: &mut Context, id: RequestId, is_allocated: bool) -> bool {
        let is_member = self.relays.members.contains_key(&id);
        self.with_member(cx, id, |_, cx, member| match member.feed.pages {
            Pages::Preparing(pages) if is_allocated => member.feed.pages = Pages::Ready(pages),
            _ => member.feed.refuse_pages(cx, member.fetch),
        });
        is_member
    }

    /// The parts that guests still wait for as an attempt is delivered, if they are few enough to
    /// copy at once. Otherwise each reader down a chain would turn to the owner for its last part.
    pub fn take_last_parts(&mut self, id: RequestId) -> Vec<(RequestOf, Range<usize>)> {
        let Some(member) = self.relays.members.get_mut(&id) else { return Vec::new() };
        let waiting = &mut member.feed.waiting;
        let len: usize = waiting.iter().flat_map(|it| &it.1).map(Range::len).sum();
        let parts = waiting.extract_if(.., |it| it.1.is_some() && len <= member.chunk);
        parts.filter_map(|(request, range)| Some((request, range?))).collect()
    }

    /// An attempt's result is in pages that neighbours can map, for as long as the caller keeps it.
    pub fn share(&mut self, cx: &mut Context, id: RequestId, pages: &Batch) {
        let Some(feed) = self.relays.members.get_mut(&id).map(|it| &mut it.feed) else { return };
        let grant = feed.grant;
        self.relays.pages.insert(grant, pages.downgrade());
        self.relays.grants.remove(&grant);
        for (request, range) in std::mem::take(&mut feed.waiting) {
            self.on_wanted(cx, request, PartName { grant, range }, |_| true);
        }
    }
}
