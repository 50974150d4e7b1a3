//! Serves guests: readers to whom this rank relays a batch that it is fetching itself.
//!
//! A guest asks for each part as for a batch that is yet to be published, and gets it under a pin
//! like any other. It can ask for nothing else.

use std::sync::Arc;

use super::Owner;
use super::entry::{Entry, Offer, State};
use crate::key::Rank;
use crate::memory::{Batch, Deferred, Exposed};
use crate::protocol::action::{Relaying, RequestOf};
use crate::protocol::wire::{Denial, PartName, Token, Trigger};
use crate::protocol::{Action, Context};

/// What one guest may have asked for and not released.
const MOST_PARTS: usize = 1024;
const MOST_BYTES: usize = 64 << 20;

impl Owner {
    #[cold]
    pub(super) fn on_guest(&mut self, cx: &mut Context, token: Token, trigger: Trigger) {
        let (id, entries) = (trigger.id, self.clients[&token].entries());
        let is_plain = trigger.range == Default::default() && !trigger.checksum && !trigger.hold;
        let Some(name) = PartName::from_key(&trigger.key).filter(|_| is_plain) else {
            return self.deny(cx, token, id, Denial::NotFound);
        };
        let names = entries.values().filter_map(|it| PartName::from_key(&it.trigger.key));
        let asked = names.fold(name.len(), |sum, it| sum.saturating_add(it.len()));
        if entries.len() >= MOST_PARTS || asked > MOST_BYTES {
            return self.deny(cx, token, id, Denial::Overloaded);
        }
        let state = State::Waiting { since: self.store.removals.count() };
        self.record(cx, token, trigger, state, None);
        cx.actions.push_back(Action::relaying(Relaying::Wanted { request: (token, id), name }));
    }

    /// The guest that still waits for the answer to this, if it does.
    pub fn waiting_guest(&self, (token, id): RequestOf) -> Option<Rank> {
        let client = self.clients.get(&token)?;
        client.entries().get(&id)?.offer().is_none().then_some(client.rank)
    }

    /// Answers a guest. With `None`, this rank will never have what it asked for.
    pub fn give_part(
        &mut self,
        cx: &mut Context,
        request @ (token, id): RequestOf,
        part: Option<(Batch, Option<Arc<Deferred<Exposed>>>)>,
    ) {
        if self.waiting_guest(request).is_none() {
            return;
        }
        let entry = self.clients.get_mut(&token).and_then(|client| client.take(id));
        let Entry { trigger, renewed_at, .. } = entry.expect("just seen");
        let Some((batch, exposed)) = part else {
            return self.deny(cx, token, id, Denial::NotFound);
        };
        let range = 0..batch.len();
        let generation = self.store.for_guest(trigger.key.clone(), batch, exposed);
        self.offer(
            cx,
            token,
            trigger,
            Offer { generation, range, checksum: None },
            Some(renewed_at),
        );
    }
}
