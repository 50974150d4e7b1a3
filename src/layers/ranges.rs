//! Several ranges of one generation.

use std::collections::VecDeque;
use std::ops::{Range, RangeBounds};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, mem};

use super::pump::{Plan, Pump, Step};
use super::source::{Source, try_collect};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Fetch;
use crate::limits::MAX_FETCHES;
use crate::memory::{Batch, Selection, Span};
use crate::request::Request;
use crate::transport::Transport;

/// From this length a range is worth a request of its own, which may share pages.
const LONG: u64 = 1 << 20;

/// The range, if it is fetched together with the other short ones.
fn short(span: Span) -> Option<Range<u64>> {
    let range = span.start..span.end?;
    let len = range.end.checked_sub(range.start)?;
    (len < LONG).then_some(range)
}

/// One selection of all the short ranges, if there are any, and then each of the others.
fn selections(spans: &[Span], source: &Source) -> impl Iterator<Item = (Selection, Option<u64>)> {
    let mut shorts = spans.iter().filter_map(|&span| short(span)).peekable();
    let together = shorts.peek().is_some().then(|| (Selection::ranges(shorts), None));
    let others = spans.iter().filter(|&&span| short(span).is_none());
    together.into_iter().chain(others.map(|&span| (span.into(), source.request.options.max_len)))
}

impl dyn Transport {
    /// Starts fetching several ranges, all from one generation of a batch, as a batch each.
    /// [`Request::ranges`] gives them as one.
    ///
    /// `ranges` take the place of the request's own selection, and may overlap or be out of order.
    /// If one is past the end, the whole call gives [`OutOfRange`](ErrorKind::OutOfRange).
    /// `max_len` limits each range, and `deadline` the whole call.
    pub fn fetch_ranges<R: RangeBounds<u64>>(
        self: &Arc<Self>,
        request: Request,
        ranges: impl IntoIterator<Item = R>,
    ) -> FetchRanges {
        let most = request.options.max_len.unwrap_or(u64::MAX);
        let is_too_long = |&span: &Span| short(span).is_some_and(|it| it.end - it.start > most);
        let source = Source::new(self, request);
        let spans = ranges.into_iter().map(Span::new).take(MAX_FETCHES + 1);
        let (stage, spans) = match try_collect(spans, "ranges") {
            Err(error) => (Stage::Done(Err(error)), Vec::new()),
            Ok(spans) if spans.len() > MAX_FETCHES => {
                let message = format!("there are more than {MAX_FETCHES} ranges");
                (Stage::Done(Err(source.error(ErrorKind::Limit, message))), Vec::new())
            }
            Ok(spans) if spans.iter().any(is_too_long) => {
                let message = "a range has more bytes than the request's max_len allows";
                (Stage::Done(Err(source.error(ErrorKind::TooLarge, message))), Vec::new())
            }
            // The key must still exist, at the version that was asked for.
            Ok(spans) if spans.is_empty() => (Stage::Holding(source.hold()), spans),
            // A batch is seldom replaced between two triggers, so the first try pays for no hold.
            Ok(spans) => {
                let parts = source.parts(selections(&spans, &source), None).into();
                (Stage::Fetching { parts, arrived: Vec::new(), _hold: None }, spans)
            }
        };
        FetchRanges(Pump::start(Ranges { source, spans, stage }))
    }
}

/// The future of [`fetch_ranges`](trait.Transport.html#method.fetch_ranges): one batch for each
/// range, in their order. It keeps its transport open.
#[must_use = "dropping a fetch cancels it"]
pub struct FetchRanges(Pump<Ranges>);

impl FetchRanges {
    /// See [`Fetch::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.0.take(|ranges| Ok(ranges.awaited().is_none())).unwrap_or(true)
    }

    /// Blocks until every range has arrived, or one has failed.
    pub fn wait(self) -> Result<Vec<Batch>> {
        self.0.wait();
        self.take()
    }

    /// Cuts the short ranges apart, outside the plan's lock.
    fn take(&self) -> Result<Vec<Batch>> {
        let (spans, parts) = self.0.take(Ranges::take)?;
        let mut parts = parts.into_iter();
        let has_short = spans.iter().any(|&span| short(span).is_some());
        let (together, mut offset) =
            (has_short.then(|| parts.next()).flatten().unwrap_or_default(), 0);
        let part = |span| {
            let Some(range) = short(span) else { return Ok(parts.next().expect("one each")) };
            let part = together.slice(offset..offset + (range.end - range.start) as usize);
            offset += part.len();
            match part.is_aligned() {
                true => Ok(part),
                false => Ok(Batch::copy_from(&part)?.with_meta(part.meta())),
            }
        };
        spans.into_iter().map(part).collect()
    }

    /// See [`Fetch::wait_timeout`].
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait_timeout(timeout)
    }

    /// See [`Fetch::poll_ready`].
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        self.0.poll_ready(context)
    }
}

impl Future for FetchRanges {
    type Output = Result<Vec<Batch>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_ready(context).map(|()| self.take())
    }
}

impl fmt::Debug for FetchRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchRanges").finish_non_exhaustive()
    }
}

enum Stage {
    Holding(Step),
    Fetching { parts: VecDeque<Step>, arrived: Vec<Batch>, _hold: Option<Batch> },
    Done(Result<Vec<Batch>>),
    Taken,
}

struct Ranges {
    source: Source,
    spans: Vec<Span>,
    stage: Stage,
}

impl Ranges {
    fn take(&mut self) -> Result<(Vec<Span>, Vec<Batch>)> {
        match mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Done(result) => Ok((mem::take(&mut self.spans), result?)),
            _ => Err(Error::invalid("the fetch's result was already taken")),
        }
    }

    /// The stage that follows this one, if it has ended.
    fn next_stage(&mut self, waker: &Waker) -> Option<Stage> {
        let error = match &mut self.stage {
            Stage::Done(_) | Stage::Taken => return None,
            Stage::Holding(hold) => match hold.poll(waker)?.clone() {
                Ok(hold) => {
                    let generation = Some(hold.meta().generation);
                    let parts =
                        self.source.parts(selections(&self.spans, &self.source), generation).into();
                    return Some(Stage::Fetching { parts, arrived: Vec::new(), _hold: Some(hold) });
                }
                Err(error) => return Some(Stage::Done(Err(error))),
            },
            Stage::Fetching { parts, arrived, .. } => loop {
                let Some(part) = parts.front_mut() else {
                    return Some(Stage::Done(Ok(mem::take(arrived))));
                };
                let generation = |batch: &Batch| batch.meta().generation;
                match part.poll(waker)?.clone() {
                    Ok(part)
                        if arrived
                            .first()
                            .is_some_and(|first| generation(first) != generation(&part)) =>
                    {
                        break self.source.error(ErrorKind::Changed, "the batch keeps changing");
                    }
                    Ok(part) => arrived.push(part),
                    Err(error) => break error,
                }
                parts.pop_front();
            },
        };
        let again = self.source.restarts_after(&error);
        Some(if again { Stage::Holding(self.source.hold()) } else { Stage::Done(Err(error)) })
    }
}

impl Plan for Ranges {
    fn advance(&mut self, waker: &Waker) {
        while let Some(stage) = self.next_stage(waker) {
            self.stage = stage;
        }
    }

    fn awaited(&self) -> Option<&Arc<Fetch>> {
        match &self.stage {
            Stage::Holding(hold) => hold.running(),
            Stage::Fetching { parts, .. } => parts.front()?.running(),
            Stage::Done(_) | Stage::Taken => None,
        }
    }
}
