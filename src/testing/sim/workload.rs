//! What the ranks' programs do. Each function is one task, which checks all that it gets.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use super::oracle::{Publication, Watch};
use super::process::Process;
use super::world::{any_scale_up_to, one_in, pick, sleep, trace, up_to, world};
use crate::key::Key;
use crate::memory::{Batch, BatchMut, Meta};
use crate::request::{Request, Span};
use crate::stats::Counters;
use crate::testing::pattern;

const KEYS: u64 = 3;
/// The most units in a batch.
const LONGEST: usize = 24;

/// A batch in a memfd, with the pattern of seed 0. It is too slow to make one for each publish.
static FILE: LazyLock<Batch> = LazyLock::new(|| filled(1 << 20, 0, true));

fn filled(len: usize, content: u64, shareable: bool) -> Batch {
    let mut batch = BatchMut::allocate(len, shareable).expect("batches are small");
    pattern::fill(&mut batch, content, 0);
    batch.freeze()
}

pub(super) fn key(number: u64) -> Key {
    if number == 1 { "a name".into() } else { number.into() }
}

fn any_len() -> usize {
    let unit = world().setup.unit;
    if one_in(4) { fastrand::usize(..=unit) } else { fastrand::usize(..=unit * LONGEST) }
}

/// Publishes the next version of `key`.
pub(super) fn publish(process: &Process, key: Key, len: usize) {
    let world = world();
    let (content, batch) = match world.setup.shares && one_in(3) {
        true => (0, FILE.clone()),
        false => (process.generation.get(), filled(len, process.generation.get(), false)),
    };
    process.generation.set(process.generation.get() + 1);
    let mut oracle = world.oracle.borrow_mut();
    let earlier =
        oracle.publications.iter().filter(|it| (it.rank, &it.key) == (process.rank, &key));
    let (version, generation) = (earlier.count() as u64, process.generation.get());
    let meta = Meta { size: batch.len() as u64, version, generation };
    trace!("{} publishes {key}: {meta:?}", process.rank);
    oracle.publishing.insert(process.id, generation);
    oracle.publications.push(Publication {
        process: process.id,
        rank: process.rank,
        key: key.clone(),
        meta,
        content,
        memory: batch.downgrade(),
        during: world.now()..Duration::MAX,
    });
    drop(oracle);
    let stored = process.transport.store(key, version, batch);
    world.require(stored.is_ok() || !process.is_open(), || format!("a publish gave {stored:?}"));
}

/// Publishes every key.
pub(super) fn stock(process: &Process) {
    (0..KEYS).for_each(|number| publish(process, key(number), any_len()));
}

fn any_request(process: &Process) -> Request {
    let setup = &world().setup;
    let step = fastrand::u32(u32::from(!setup.reaches_itself)..setup.ranks);
    let mut request = Request::new((process.rank + step) % setup.ranks, key(fastrand::u64(..KEYS)));
    request.options.checksum = setup.corrupts || one_in(6);
    request
}

fn any_span() -> Span {
    let start = any_len() as u64 / 4;
    Span { start, end: one_in(2).then(|| start + any_len() as u64 / 2) }
}

/// How long a caller waits before it drops a fetch.
fn any_patience() -> Duration {
    if one_in(5) { any_scale_up_to(world().setup.config.timeout) } else { Duration::MAX }
}

/// Does any one thing.
pub(super) async fn any(process: Rc<Process>) {
    let (mut request, timeout) = (any_request(&process), process.config.timeout);
    if one_in(4) {
        request.options.range = any_span();
    }
    match fastrand::u32(..24) {
        0..6 => publish(&process, request.key, any_len()),
        6 => _ = process.transport.unpublish(&request.key),
        7 if one_in(2) => process.transport.clear(),
        8 => fetch(&process, request.deadline(any_scale_up_to(timeout)), any_patience()).await,
        9 => fetch(&process, request.max_len(any_len() as u64), any_patience()).await,
        10..13 => fetch_into(&process, request).await,
        13 => fetch_many(&process).await,
        14 | 15 => await_version(&process, request).await,
        16 => hold(&process, request).await,
        17 => stream(&process, request).await,
        18 if one_in(2) => ranges(&process, request).await,
        18 => prefetch(&process).await,
        _ => fetch(&process, request, any_patience()).await,
    }
}

pub(super) async fn fetch(process: &Rc<Process>, request: Request, patience: Duration) {
    let watch = Watch::new(process, &request);
    if let Some(result) = watch.wait(patience, process.transport.fetch(request)).await {
        check(&watch, &result);
        if let (Ok(batch), true) = (result, one_in(3)) {
            keep(&watch, batch).await;
        }
    }
}

fn check(watch: &Watch, result: &crate::Result<Batch>) {
    watch.check(result.as_ref().map(|batch| (batch.meta(), &batch[..])));
}

/// Keeps a result for a while, during which nothing may write to it.
async fn keep(watch: &Watch, batch: Batch) {
    let (world, start) = (world(), batch.as_ptr().addr());
    world.oracle.borrow_mut().delivered.push(start..start + batch.len());
    sleep(up_to(world.setup.config.lease)).await;
    watch.check(Ok((batch.meta(), &batch)));
    world.oracle.borrow_mut().delivered.retain(|span| span.start != start);
}

/// A caller's buffer that objects to being freed under a read.
struct Canary(Vec<u8>);

impl AsMut<[u8]> for Canary {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        let (world, start) = (world(), self.0.as_ptr().addr());
        let is_written = world.network.borrow().is_written(start..start + self.0.len());
        world.require(!is_written, || "a buffer was returned or freed under a read".into());
    }
}

async fn fetch_into(process: &Rc<Process>, mut request: Request) {
    let world = world();
    let room = if one_in(8) { any_len() } else { world.setup.unit * LONGEST };
    if one_in(4) {
        request = request.deadline(any_scale_up_to(process.config.timeout));
    }
    let watch =
        Watch { has_buffer: true, ..Watch::new(process, &request.clone().max_len(room as u64)) };
    let fetch = process.transport.fetch_into(request, Canary(vec![1; room]));
    let (start, Counters { reads, retries, .. }) = (world.now(), process.transport.stats().total);
    match watch.wait(any_patience(), fetch).await {
        None => {}
        Some(Ok(filled)) => {
            let (bytes, rest) = filled.buffer.0.split_at(filled.len);
            watch.check(Ok((filled.meta, bytes)));
            let is_intact = rest.iter().all(|&byte| byte == 1);
            let may_have_restarted = process.transport.stats().total.retries != retries;
            world.require(is_intact || may_have_restarted, || {
                "a fetch wrote past its length".into()
            });
        }
        Some(Err(unfilled)) => {
            watch.check_error(&unfilled.error);
            let has_read = process.transport.stats().total.reads != reads;
            let is_excused =
                has_read || process.closing_since.get().is_some() || !process.is_open();
            world.require(unfilled.buffer.is_some() || is_excused, || {
                format!("a buffer lent at {start:?} was never read into, and did not come back")
            });
        }
    }
}

async fn fetch_many(process: &Rc<Process>) {
    // Now and then, more than an owner has places for.
    let is_flood = one_in(64);
    let (first, count) = (any_request(process), if is_flood { 300 } else { fastrand::usize(2..8) });
    let unit = world().setup.unit as u64;
    let next = |_| if is_flood { first.clone().range(..unit * 3) } else { any_request(process) };
    let requests: Vec<_> = (0..count).map(next).collect();
    let watches: Vec<_> = requests.iter().map(|request| Watch::new(process, request)).collect();
    for (watch, fetch) in watches.into_iter().zip(process.transport.fetch_many(requests)) {
        if let Some(result) = watch.wait(any_patience(), fetch).await {
            check(&watch, &result);
        }
    }
}

async fn await_version(process: &Rc<Process>, request: Request) {
    let request = request.min_version(fastrand::u64(..3));
    let watch = Watch::new(process, &request);
    match watch.wait(up_to(process.config.timeout * 2), process.transport.fetch(request)).await {
        Some(result) => check(&watch, &result),
        None => watch.check_unanswered(),
    }
}

async fn hold(process: &Rc<Process>, request: Request) {
    let holding = request.clone().hold();
    let watch = Watch::new(process, &holding);
    let Some(result) = watch.wait(any_patience(), process.transport.fetch(holding)).await else {
        return;
    };
    check(&watch, &result);
    let Ok(held) = result else { return };
    sleep(up_to(process.config.lease * 2)).await;
    let request = request.generation(held.meta().generation);
    let watch = Watch { held_since: Some(watch.began), ..Watch::new(process, &request) };
    if let Some(result) = watch.wait(Duration::MAX, process.transport.fetch(request)).await {
        check(&watch, &result);
    }
}

async fn stream(process: &Rc<Process>, request: Request) {
    let watch = Watch { is_layered: true, ..Watch::new(process, &request) };
    let watch = Watch { held_since: Some(watch.began), ..watch };
    let piece_len = world().setup.unit * pick(&[3, 7]);
    let mut stream = process.transport.stream_with(request.clone(), piece_len);
    let (mut offset, mut first) = (request.options.range.start, None);
    let pause = pick(&[Duration::ZERO, process.config.timeout / 2]);
    while watch.wait(any_patience(), poll_fn(|context| stream.poll_ready(context))).await.is_some()
    {
        match stream.next_piece() {
            Ok(Some(piece)) => {
                let is_same = *first.get_or_insert(piece.meta()) == piece.meta();
                world().require(is_same, || "a stream mixed two generations".into());
                watch.check_bytes(piece.meta(), offset, &piece);
                offset += piece.len() as u64;
            }
            Ok(None) => {
                let size = stream.meta().expect("it has ended well").size;
                let is_whole = offset == request.options.range.end.unwrap_or(size);
                return world().require(is_whole, || "a stream ended early".into());
            }
            Err(error) => return watch.check_error(&error),
        }
        sleep(any_scale_up_to(pause)).await;
    }
}

async fn ranges(process: &Rc<Process>, mut request: Request) {
    request.options.range = Span::default();
    let watch = Watch { is_layered: true, ..Watch::new(process, &request) };
    let spans = [any_span(), any_span()].map(|span| span.start..span.end.unwrap_or(span.start + 1));
    match watch.wait(any_patience(), process.transport.fetch_ranges(request, spans.clone())).await {
        None => {}
        Some(Err(error)) => watch.check_error(&error),
        Some(Ok(parts)) => {
            let lens = spans.iter().map(|span| (span.end - span.start) as usize);
            let is_right =
                parts[0].meta() == parts[1].meta() && lens.eq(parts.iter().map(|part| part.len()));
            world().require(is_right, || "ranges have mixed generations or wrong lengths".into());
            for (span, part) in spans.iter().zip(&parts) {
                watch.check_bytes(part.meta(), span.start, part);
            }
        }
    }
}

async fn prefetch(process: &Rc<Process>) {
    let requests: Vec<_> = (0..3).map(|_| any_request(process)).collect();
    let watch = |request| Watch { is_layered: true, ..Watch::new(process, request) };
    let watches: Vec<_> = requests.iter().map(watch).collect();
    let mut batches = process.transport.prefetch(requests, any_len() as u64 * 2);
    for watch in watches {
        if watch
            .wait(any_patience(), poll_fn(|context| batches.poll_ready(context)))
            .await
            .is_none()
        {
            return;
        }
        check(&watch, &batches.next().expect("one for each request"));
    }
}
