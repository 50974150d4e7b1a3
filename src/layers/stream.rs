//! One generation of a batch, in order and in fixed memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use super::pump::{Plan, Pump, Step};
use super::source::{Source, extent};
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Fetch;
use crate::memory::{Batch, Meta};
use crate::request::{Request, Span};
use crate::transport::Transport;

/// One turn of a fetch at the default chunk length, so that pieces end in the order they start.
const PIECE_LEN: usize = 4 << 20;
/// Pieces that are in flight or waiting for the consumer.
const PIECES_AHEAD: usize = 4;

impl dyn Transport {
    /// Starts streaming a batch, or the request's range of it, in pieces of 4 MiB.
    ///
    /// `checksum` covers each piece. `max_len` and `deadline` limit the whole stream.
    pub fn stream(self: &Arc<Self>, request: Request) -> Stream {
        self.stream_with(request, PIECE_LEN)
    }

    /// Like [`stream`](#method.stream), where every piece but the last has `piece_len` bytes.
    pub fn stream_with(self: &Arc<Self>, request: Request, piece_len: usize) -> Stream {
        let source = Source::new(self, request);
        let stage = match piece_len {
            0 => Stage::Failed(source.error(ErrorKind::InvalidInput, "a piece cannot be empty")),
            _ => Stage::Holding(source.hold()),
        };
        let pieces = Pieces { source, piece_len: piece_len as u64, stage, seen: None };
        Stream { pump: Pump::start(pieces), piece: None, consumed: 0 }
    }
}

/// A batch that arrives in order, as [`io::Read`], [`io::BufRead`], or blocking or async pieces.
///
/// Four pieces are fetched ahead of the consumer, however slow it is. They all come from one
/// generation, even if the owner replaces or removes the batch. After an error every call gives
/// that error again, so a stream that was cut short never looks complete.
///
/// It keeps its transport open. Dropping it cancels the rest.
#[must_use = "dropping a stream cancels it"]
pub struct Stream {
    pump: Pump<Pieces>,
    /// A piece of which `Read` has used only `consumed` bytes.
    piece: Option<Batch>,
    consumed: usize,
}

impl Stream {
    /// What the owner says about the batch. Blocks until the first piece has arrived.
    pub fn meta(&self) -> Result<Meta> {
        self.heading().map(|heading| heading.meta)
    }

    /// How many bytes the stream has from start to end. Blocks until the first piece has arrived.
    pub fn total_len(&self) -> Result<u64> {
        self.heading().map(|heading| heading.len)
    }

    fn heading(&self) -> Result<Heading> {
        if let Some(heading) = self.pump.take(|pieces| pieces.seen) {
            return Ok(heading);
        }
        self.pump.wait();
        self.pump.take(Pieces::heading)
    }

    /// Blocks for the next bytes, with no copy. `None` is the end. A piece is never empty.
    pub fn next_piece(&mut self) -> Result<Option<Batch>> {
        if let Some(piece) = self.piece.take() {
            return Ok(Some(piece.slice(self.consumed..)));
        }
        self.pump.wait();
        self.pump.take(Pieces::pop)
    }

    /// Blocks for at most `timeout`, and says whether the next call of any other method would
    /// return at once.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.piece.is_some() || self.pump.wait_timeout(timeout)
    }

    /// Like [`wait_timeout`](Self::wait_timeout), but wakes the context's waker instead of blocking.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        if self.piece.is_some() { Poll::Ready(()) } else { self.pump.poll_ready(context) }
    }
}

impl futures_core::Stream for Stream {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_ready(context).map(|()| self.next_piece().transpose())
    }
}

/// An error wraps this crate's [`Error`], which [`io::Error::downcast`] gives back.
impl io::BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_none() {
            self.piece = self.next_piece()?;
            self.consumed = 0;
        }
        Ok(self.piece.as_ref().map_or(&[], |piece| &piece[self.consumed..]))
    }

    fn consume(&mut self, len: usize) {
        self.consumed = self.consumed.saturating_add(len);
        self.piece.take_if(|piece| self.consumed >= piece.len());
    }
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = io::BufRead::fill_buf(self)?.read(buffer)?;
        io::BufRead::consume(self, len);
        Ok(len)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
struct Heading {
    meta: Meta,
    len: u64,
}

struct Flow {
    heading: Heading,
    /// Keeps the generation readable, until the last piece has arrived.
    hold: Option<Batch>,
    unrequested: Range<u64>,
    ahead: VecDeque<Step>,
}

enum Stage {
    Holding(Step),
    Flowing(Flow),
    Failed(Error),
}

struct Pieces {
    source: Source,
    piece_len: u64,
    stage: Stage,
    /// Set once the consumer has learnt anything of a generation, which binds the stream to it.
    seen: Option<Heading>,
}

impl Pieces {
    fn heading(&mut self) -> Result<Heading> {
        match &self.stage {
            Stage::Flowing(flow) => Ok(*self.seen.insert(flow.heading)),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Holding(_) => unreachable!("a stream that is ready never starts over"),
        }
    }

    fn pop(&mut self) -> Result<Option<Batch>> {
        self.heading()?;
        let Stage::Flowing(flow) = &mut self.stage else { unreachable!("it has a heading") };
        flow.ahead.pop_front().map(|piece| piece.into_result().expect("ready")).transpose()
    }

    /// The stage that follows this one, if it has ended.
    fn next_stage(&mut self, waker: &Waker) -> Option<Stage> {
        match &mut self.stage {
            Stage::Failed(_) => None,
            Stage::Holding(hold) => {
                let flow = hold.poll(waker)?.clone().and_then(|hold| {
                    let meta = hold.meta();
                    let unrequested = extent(&self.source.request, meta.size)?;
                    let heading = Heading { meta, len: unrequested.end - unrequested.start };
                    Ok(Flow { heading, hold: Some(hold), unrequested, ahead: VecDeque::new() })
                });
                Some(flow.map_or_else(Stage::Failed, Stage::Flowing))
            }
            Stage::Flowing(flow) => {
                let error = flow.advance(&self.source, self.piece_len, waker).err()?;
                let again = self.seen.is_none() && self.source.restarts_after(&error);
                Some(if again { Stage::Holding(self.source.hold()) } else { Stage::Failed(error) })
            }
        }
    }
}

impl Flow {
    /// Fills the window. A piece's error counts only when the pieces before it are delivered.
    fn advance(&mut self, source: &Source, piece_len: u64, waker: &Waker) -> Result<()> {
        let rest = &mut self.unrequested;
        let spans = std::iter::from_fn(|| {
            let start = rest.start;
            rest.start = rest.end.min(start.saturating_add(piece_len));
            (start < rest.start).then_some(Span { start, end: Some(rest.start) })
        });
        let spans = spans.take(PIECES_AHEAD - self.ahead.len());
        self.ahead.extend(source.parts(spans, Some(self.heading.meta.generation)));

        let all_arrived = self.ahead.iter_mut().all(|piece| piece.poll(waker).is_some());
        if all_arrived && self.unrequested.is_empty() {
            self.hold = None;
        }
        match self.ahead.front() {
            Some(Step::Done(Err(error))) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

impl Plan for Pieces {
    fn advance(&mut self, waker: &Waker) {
        while let Some(stage) = self.next_stage(waker) {
            self.stage = stage;
        }
    }

    fn awaited(&self) -> Option<&Arc<Fetch>> {
        match &self.stage {
            Stage::Holding(hold) => hold.running(),
            Stage::Flowing(flow) => flow.ahead.front()?.running(),
            Stage::Failed(_) => None,
        }
    }
}
