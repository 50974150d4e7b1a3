//! One generation of a batch, as a file in fixed memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use super::pump::{Plan, Pump, Step};
use super::source::Source;
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Fetch;
use crate::memory::{Batch, Meta};
use crate::request::Request;
use crate::transport::Transport;

/// One turn of a fetch at the default chunk length, so that pieces end in the order they start.
const PIECE_LEN: usize = 4 << 20;
/// Pieces that are in flight or waiting for the consumer.
const PIECES_AHEAD: u64 = 4;

impl dyn Transport {
    /// Starts streaming a batch, or the request's selection of it, in pieces of 4 MiB.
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
        let pieces = StreamPlan { source, piece_len: piece_len as u64, stage, seen: None };
        Stream { pump: Pump::start(pieces), position: 0, current: None }
    }
}

/// A batch as a file: [`io::Read`], [`io::BufRead`], [`io::Seek`], or blocking or async pieces.
///
/// Four pieces are fetched ahead of the consumer, however slow it is. They all come from one
/// generation, even if the owner replaces or removes the batch. After an error every call gives
/// that error again, so a stream that was cut short never looks complete.
///
/// It keeps its transport open. Dropping it cancels the rest.
#[must_use = "dropping a stream cancels it"]
pub struct Stream {
    pump: Pump<StreamPlan>,
    position: u64,
    /// The last piece that `Read` used. It stays when it is used up, for a seek back into it.
    current: Option<Piece>,
}

struct Piece {
    /// The position of its first byte in the stream.
    start: u64,
    bytes: Batch,
}

impl Piece {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Where `position` is among the bytes, if it is.
    fn offset_of(&self, position: u64) -> Option<usize> {
        (self.start..self.end()).contains(&position).then(|| (position - self.start) as usize)
    }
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

    /// How far the next byte is from the stream's start.
    pub fn position(&self) -> u64 {
        self.position
    }

    fn heading(&self) -> Result<Heading> {
        if let Some(heading) = self.pump.take(|pieces| Ok(pieces.seen))? {
            return Ok(heading);
        }
        self.pump.wait();
        self.pump.take(StreamPlan::heading)
    }

    /// Where the next byte is in the current piece, if it is there.
    fn offset(&self) -> Option<usize> {
        self.current.as_ref()?.offset_of(self.position)
    }

    /// Blocks until the current piece has the next byte, and says where. `None` is the end.
    fn load(&mut self) -> Result<Option<usize>> {
        self.pump.check_process()?;
        if self.offset().is_none() {
            self.pump.wait();
            if let Some(piece) = self.pump.take(StreamPlan::pop)? {
                self.current = Some(piece);
            }
        }
        Ok(self.offset())
    }

    /// Blocks for the next bytes, with no copy. `None` is the end. A piece is never empty.
    pub fn next_piece(&mut self) -> Result<Option<Batch>> {
        let Some(offset) = self.load()? else { return Ok(None) };
        let piece = self.current.take().expect("loaded");
        self.position = piece.end();
        Ok(Some(piece.bytes.slice(offset..)))
    }

    /// Blocks for at most `timeout`, and says whether the next call of any other method would
    /// return at once.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.offset().is_some() || self.pump.wait_timeout(timeout)
    }

    /// Like [`wait_timeout`](Self::wait_timeout), but wakes the context's waker instead of blocking.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()> {
        if self.offset().is_some() { Poll::Ready(()) } else { self.pump.poll_ready(context) }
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
        let offset = self.load()?;
        Ok(self.current.as_ref().zip(offset).map_or(&[], |(piece, offset)| &piece.bytes[offset..]))
    }

    fn consume(&mut self, len: usize) {
        if let (Some(piece), Some(_)) = (&self.current, self.offset()) {
            self.position = self.position.saturating_add(len as u64).min(piece.end());
        }
    }
}

/// Positions count from the start of the request's selection, and one past the end reads nothing. A
/// seek blocks only until the stream's first piece has arrived, and keeps the pieces that are still
/// of use.
///
/// The owner keeps the generation until the last piece is taken or, after a seek, until the stream
/// is dropped. If the first seek comes later than that and the generation has gone, reading outside
/// the last piece gives [`Changed`](ErrorKind::Changed). `SeekFrom::Current(0)` is no seek.
impl io::Seek for Stream {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Current(0) => return Ok(self.position),
            io::SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            io::SeekFrom::End(distance) => self.total_len()?.checked_add_signed(distance),
            io::SeekFrom::Start(position) => Some(position),
        };
        let message = "a stream cannot seek to before its start, or past 2^64 bytes";
        let position = position.ok_or_else(|| Error::invalid(message))?;
        self.heading()?;
        let current = self.current.as_ref().filter(|piece| piece.offset_of(position).is_some());
        self.pump.take(|pieces| pieces.seek(current.map_or(position, Piece::end)))?;
        self.position = position;
        Ok(position)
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

/// The pieces of one generation. Piece `n` starts at `n * piece_len`, wherever a seek leads.
struct Flow {
    heading: Heading,
    piece_len: u64,
    /// Keeps the generation readable. If it fails, the pieces still come while that is published.
    hold: Option<Step>,
    has_sought: bool,
    /// The piece that the consumer takes next, or `None` at the end.
    next: Option<u64>,
    ahead: BTreeMap<u64, Step>,
}

enum Stage {
    Holding(Step),
    Flowing(Flow),
    Failed(Error),
}

struct StreamPlan {
    source: Source,
    piece_len: u64,
    stage: Stage,
    /// Set once the consumer has learnt anything of a generation, which binds the stream to it.
    seen: Option<Heading>,
}

impl StreamPlan {
    fn heading(&mut self) -> Result<Heading> {
        match &self.stage {
            Stage::Flowing(flow) => Ok(*self.seen.insert(flow.heading)),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Holding(_) => unreachable!("a stream that is ready never starts over"),
        }
    }

    fn pop(&mut self) -> Result<Option<Piece>> {
        self.heading()?;
        let Stage::Flowing(flow) = &mut self.stage else { unreachable!("it has a heading") };
        let Some(index) = flow.next else { return Ok(None) };
        let bytes = flow.ahead.remove(&index).and_then(Step::into_result).expect("ready")?;
        let piece = Piece { start: index * flow.piece_len, bytes };
        flow.next = flow.index_of(piece.end());
        if flow.next.is_none() && !flow.has_sought {
            flow.hold = None;
        }
        Ok(Some(piece))
    }

    /// Makes the piece that has `position` the next one.
    fn seek(&mut self, position: u64) -> Result<()> {
        self.heading()?;
        let Stage::Flowing(flow) = &mut self.stage else { unreachable!("it has a heading") };
        flow.has_sought = true;
        flow.next = flow.index_of(position);
        if flow.next.is_some() && flow.hold.is_none() {
            flow.hold = Some(self.source.hold_again(flow.heading.meta.generation));
        }
        Ok(())
    }

    /// The stage that follows this one, if it has ended.
    fn next_stage(&mut self, waker: &Waker) -> Option<Stage> {
        match &mut self.stage {
            Stage::Failed(_) => None,
            Stage::Holding(hold) => {
                let flow = hold.poll(waker)?.clone().and_then(|hold| {
                    let meta = hold.meta();
                    let len = self.source.request.len_in(meta.size)?;
                    Ok(Flow {
                        heading: Heading { meta, len },
                        piece_len: self.piece_len,
                        hold: (len > 0).then_some(Step::Done(Ok(hold))),
                        has_sought: false,
                        next: (len > 0).then_some(0),
                        ahead: BTreeMap::new(),
                    })
                });
                Some(flow.map_or_else(Stage::Failed, Stage::Flowing))
            }
            Stage::Flowing(flow) => {
                let error = flow.advance(&self.source, waker).err()?;
                let again = self.seen.is_none() && self.source.restarts_after(&error);
                Some(if again { Stage::Holding(self.source.hold()) } else { Stage::Failed(error) })
            }
        }
    }
}

impl Flow {
    fn index_of(&self, position: u64) -> Option<u64> {
        (position < self.heading.len).then(|| position / self.piece_len)
    }

    fn range_of(&self, index: u64) -> Range<u64> {
        let position = index * self.piece_len;
        position..position + self.piece_len.min(self.heading.len - position)
    }

    /// Fills the window. A piece's error counts only when the consumer has come to that piece.
    fn advance(&mut self, source: &Source, waker: &Waker) -> Result<()> {
        // The window stays at the end, where readers go only to learn the length.
        let Some(next) = self.next else { return Ok(()) };
        let count = self.heading.len.div_ceil(self.piece_len);
        let window = next..count.min(next.saturating_add(PIECES_AHEAD));
        self.ahead.retain(|index, _| window.contains(index));
        let missing: Vec<_> = window.filter(|index| !self.ahead.contains_key(index)).collect();
        let parts = missing
            .iter()
            .map(|&index| (source.request.selection.part(self.range_of(index)), None));
        let started = source.parts(parts, Some(self.heading.meta.generation));
        self.ahead.extend(missing.into_iter().zip(started));
        match self.ahead.get_mut(&next).and_then(|piece| piece.poll(waker)) {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

impl Plan for StreamPlan {
    fn advance(&mut self, waker: &Waker) {
        while let Some(stage) = self.next_stage(waker) {
            self.stage = stage;
        }
    }

    fn awaited(&self) -> Option<&Arc<Fetch>> {
        match &self.stage {
            Stage::Holding(hold) => hold.running(),
            Stage::Flowing(flow) => flow.ahead.get(&flow.next?)?.running(),
            Stage::Failed(_) => None,
        }
    }
}
