//! How an attempt ends that has all its bytes, some of them perhaps from relays.

use crate::fetch::FetchId;
use crate::memory::Batch;
use crate::protocol::action::Relaying;
use crate::protocol::requester::attempt::Stage;
use crate::protocol::requester::session::Session;
use crate::protocol::wire::RequestId;
use crate::protocol::{Action, Context};

impl Session {
    /// Delivers a member's buffer, or else the `pages` in which a neighbour has the same bytes.
    #[cold]
    pub fn deliver_member(&mut self, cx: &mut Context, id: RequestId, pages: Option<Batch>) {
        let Some(attempt) = self.attempts.get_mut(&id).filter(|it| !it.is_abandoned) else {
            return;
        };
        let (fetch, Stage::Reading(_, transfer)) = (attempt.fetch, &mut attempt.stage) else {
            return;
        };
        let (meta, checksums) = (transfer.meta, transfer.checksums.take().unwrap_or_default());
        let len = if pages.is_some() { transfer.len } else { transfer.relayed };
        let again = (len > 0 && !checksums.is_empty()).then(|| {
            let mut request = self.fetches[&fetch].narrowed_to(self.links.rank, meta);
            request.options.avoids_relays = true;
            request
        });
        let is_idle = transfer.reads.is_empty() && transfer.packs.is_empty();
        let hold = (again.is_some() && is_idle).then(|| self.turn_into_hold(cx, id));
        cx.actions.push_back(Action::relaying(Relaying::Brought { fetch, len, again, hold }));
        match pages {
            Some(pages) => {
                // Its own reads, if it has any, keep the buffer until they have ended.
                if !self.cancel(cx, fetch) {
                    cx.actions.push_back(Action::FreeBuffer { fetch, attempt: id });
                }
                let deliver = Relaying::DeliverPages { fetch, pages, meta, checksums };
                cx.actions.push_back(Action::relaying(deliver));
            }
            None => {
                if self.fetches.remove(&fetch).is_some() {
                    self.retire(cx, id);
                }
                cx.actions.push_back(Action::relaying(Relaying::CutLast(id)));
                let path = cx.rails[self.links.control().rail].copying_path();
                cx.actions.push_back(Action::Deliver { fetch, attempt: id, meta, checksums, path });
            }
        }
        cx.actions.push_back(Action::relaying(Relaying::Ended { attempt: id, is_whole: true }));
    }

    /// Keeps an attempt's pin under a fetch of its own, so that its generation outlasts the check.
    fn turn_into_hold(&mut self, cx: &mut Context, id: RequestId) -> FetchId {
        self.deactivate(id);
        self.turns.retain(|&it| it != id);
        let (hold, attempt) =
            (FetchId(cx.next_id()), self.attempts.get_mut(&id).expect("just seen"));
        let state = self.fetches.remove(&std::mem::replace(&mut attempt.fetch, hold));
        self.fetches.extend(state.map(|state| (hold, state)));
        if let Stage::Reading(lease, _) = std::mem::replace(&mut attempt.stage, Stage::Triggered) {
            attempt.stage = Stage::Holding(lease);
        }
        hold
    }
}
