//! Turns the caller's request into the requests that a layer makes for it.

use std::sync::Arc;
use std::time::Instant;

use super::pump::Step;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Selection;
use crate::request::{Options, Request};
use crate::transport::Transport;

/// How often a layer starts over. A held generation goes only when the hold's lease lapses.
pub(super) const MAX_RESTARTS: u32 = 3;

/// Asks only for the [`Meta`](crate::Meta) of the batch that `request` would fetch.
pub(super) fn probe(request: &Request) -> Request {
    let mut probe = request.clone().meta_only();
    probe.options = Options { checksum: false, hold: false, exact_len: None, ..probe.options };
    probe
}

/// Collects as many items as the caller likes, where `collect` would abort for lack of memory.
pub(super) fn try_collect<T>(items: impl Iterator<Item = T>, what: &str) -> Result<Vec<T>> {
    let no_room = |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for so many {what}"));
    let mut all = Vec::new();
    all.try_reserve_exact(items.size_hint().0).map_err(no_room)?;
    for item in items {
        all.try_reserve(1).map_err(no_room)?;
        all.push(item);
    }
    Ok(all)
}

fn about(request: &Request, error: Error) -> Error {
    error.with_peer(request.owner).with_key(request.key.clone())
}

/// One batch that is fetched in parts, under one deadline.
pub(super) struct Source {
    transport: Arc<dyn Transport>,
    pub request: Request,
    started: Instant,
    restarts: u32,
}

impl Source {
    pub fn new(transport: &Arc<dyn Transport>, request: Request) -> Self {
        Self { transport: transport.clone(), request, started: Instant::now(), restarts: 0 }
    }

    pub fn error(&self, kind: ErrorKind, message: impl Into<String>) -> Error {
        about(&self.request, Error::new(kind, message))
    }

    /// Starts holding the generation that the request would fetch now.
    pub fn hold(&self) -> Step {
        self.start(vec![probe(&self.request).hold()]).pop().expect("one step for each request")
    }

    /// Starts holding a generation that was held before.
    pub fn hold_again(&self, generation: u64) -> Step {
        let request = probe(&self.request).hold().generation(generation);
        self.start(vec![request]).pop().expect("one step for each request")
    }

    /// Starts fetching `parts`, each with its `max_len`, of `generation` if one is held.
    pub fn parts(
        &self,
        parts: impl Iterator<Item = (Selection, Option<u64>)>,
        generation: Option<u64>,
    ) -> Vec<Step> {
        let mut options = Options { hold: false, exact_len: None, ..self.request.options };
        if generation.is_some() {
            options = Options { generation, version: None, min_version: None, ..options };
        }
        let part = |(selection, max_len)| Request {
            selection,
            options: Options { max_len, ..options },
            ..self.request.clone()
        };
        self.start(parts.map(part).collect())
    }

    fn start(&self, mut requests: Vec<Request>) -> Vec<Step> {
        if requests.is_empty() {
            return Vec::new();
        }
        if let Some(total) = self.request.options.deadline {
            let Some(left) = total.checked_sub(self.started.elapsed()) else {
                let message = format!("the deadline of {total:?} has passed");
                let error = self.error(ErrorKind::Timeout, message);
                return requests.iter().map(|_| Step::Done(Err(error.clone()))).collect();
            };
            requests.iter_mut().for_each(|request| request.options.deadline = Some(left));
        }
        self.transport.fetch_many(requests).into_iter().map(Step::from).collect()
    }

    /// Whether to start over with a newer generation after `error`. Counts the attempt.
    pub fn restarts_after(&mut self, error: &Error) -> bool {
        self.restarts += 1;
        error.kind() == ErrorKind::Changed
            && self.request.options.generation.is_none()
            && self.restarts <= MAX_RESTARTS
    }
}
