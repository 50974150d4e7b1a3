//! Streams, and several ranges at once.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake};

use super::*;

const PIECE: usize = 40 * KIB;

pub fn a_stream_gives_every_byte_in_order(job: &mut Job) {
    let lens = [0, 1, PIECE - 1, PIECE, PIECE + 1, 9 * PIECE, 9 * PIECE + 1];
    job.all_offer_each(&lens);
    for (len, n) in lens.into_iter().zip(0..) {
        let [mut blocking, mut awaited] = [(); 2].map(|()| job.stream_with(job.ask(n), PIECE));
        for start in (0..len).step_by(PIECE) {
            for piece in [blocking.next_piece().transpose(), next_async(&mut awaited)] {
                job.check(&piece.unwrap().unwrap(), n, start..len.min(start + PIECE));
            }
        }
        assert!(blocking.next_piece().unwrap().is_none() && next_async(&mut awaited).is_none());
        assert_eq!(blocking.read(&mut [0]).unwrap(), 0);
        assert_eq!(
            (blocking.total_len().unwrap(), awaited.meta().unwrap().version),
            (len as u64, n)
        );
    }
}

pub fn the_ways_to_read_a_stream_can_be_mixed(job: &mut Job) {
    let len = 4 * MIB + 100;
    job.all_offer("batch", len);
    let mut stream = job.stream(job.ask("batch"));
    let mut header = [0; 10];
    stream.read_exact(&mut header).unwrap();
    job.check(&header, 1, 0..10);
    job.check(&stream.fill_buf().unwrap()[..5], 1, 10..15);
    stream.consume(3);
    job.check(&stream.next_piece().unwrap().unwrap(), 1, 13..4 * MIB);
    job.check(&read_all(&mut stream).unwrap(), 1, 4 * MIB..len);
}

pub fn a_stream_obeys_the_options_of_its_request(job: &mut Job) {
    let len = 10 * PIECE;
    let read = |request| read_all(&mut job.stream_with(request, PIECE));
    let mut later = job.stream_with(job.ask("batch").min_version(1).range(7..).checksum(), PIECE);
    assert!(!later.wait_timeout(MOMENT));
    job.together(|| job.offer("batch", len, 1));
    let meta = later.meta().unwrap();
    assert_eq!((later.total_len().unwrap(), meta.size), (len as u64 - 7, len as u64));
    job.check(&read_all(&mut later).unwrap(), 1, 7..len);
    job.check(&read(job.ask("batch").range(5..99).max_len(94)).unwrap(), 1, 5..99);
    assert!(read(Request::new(job.me, "batch")).unwrap() == job.content(len, 1));

    fails(read(job.ask("missing")), ErrorKind::NotFound);
    fails(read(job.ask("batch").range(..=len as u64)), ErrorKind::OutOfRange);
    fails(read(job.ask("batch").max_len(len as u64 - 1)), ErrorKind::TooLarge);
    fails(read(job.ask("batch").generation(!meta.generation)), ErrorKind::Changed);
    fails(job.stream_with(job.ask("batch"), 0).meta(), ErrorKind::InvalidInput);

    // Each piece is quick, but the consumer is not.
    let mut slow = job.stream_with(job.ask("batch").deadline(3 * MOMENT), PIECE);
    thread::sleep(3 * MOMENT);
    fails(read_all(&mut slow), ErrorKind::Timeout);
    fails(slow.next_piece(), ErrorKind::Timeout);
}

pub fn a_stream_runs_a_fixed_distance_ahead_by_itself(job: &mut Job) {
    job.all_offer("batch", 6 * PIECE);
    let before = job.fetched();
    let mut stream = job.stream_with(job.ask("batch"), PIECE);
    for pieces in [4, 5] {
        fetches_exactly(job, before + (pieces * PIECE) as u64);
        stream.next_piece().unwrap();
    }
    job.check(&read_all(&mut stream).unwrap(), 1, 2 * PIECE..6 * PIECE);
    // The hold ended when the last piece was taken.
    job.together(|| job.settle());
}

pub fn a_stream_keeps_its_generation_through_replace_and_remove(job: &mut Job) {
    let len = 12 * PIECE;
    job.all_offer("batch", len);
    let [mut stream, abandoned] = [(); 2].map(|()| job.stream_with(job.ask("batch"), PIECE));
    abandoned.meta().unwrap();
    job.check(&stream.next_piece().unwrap().unwrap(), 1, 0..PIECE);
    job.together(|| job.offer("batch", len, 2));
    job.check(&stream.next_piece().unwrap().unwrap(), 1, PIECE..2 * PIECE);
    job.together(|| job.remove("batch"));
    job.check(&read_all(&mut stream).unwrap(), 1, 2 * PIECE..len);
}

/// Seeks, and gives the next `len` bytes.
fn read_at(stream: &mut Stream, to: SeekFrom, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = stream.seek(to).and_then(|_| stream.take(len as u64).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error: io::Error| error.downcast::<Error>().unwrap())
}

fn from_start(position: usize) -> SeekFrom {
    SeekFrom::Start(position as u64)
}

pub fn a_stream_seeks_anywhere_in_its_range_and_generation(job: &mut Job) {
    let (start, len) = (7, 12 * PIECE + 5);
    job.all_offer("batch", start + len + 3);
    let request = job.ask("batch").range(start as u64..(start + len) as u64);
    let mut stream = job.stream_with(request, PIECE);
    assert_eq!(stream.seek(SeekFrom::End(0)).unwrap(), len as u64);
    job.together(|| job.offer("batch", len, 2));
    let places = [len - 9, 0, PIECE - 1, 9 * PIECE, 8 * PIECE + 1, len, 3, 6 * PIECE, 4];
    for at in places {
        let end = len.min(at + PIECE);
        let bytes = read_at(&mut stream, from_start(at), PIECE).unwrap();
        job.check(&bytes, 1, start + at..start + end);
        assert_eq!(stream.position(), end as u64);
    }
    job.together(|| job.remove("batch"));
    stream.seek(SeekFrom::Current(2 * PIECE as i64)).unwrap();
    let rest_of_piece = start + 3 * PIECE + 4..start + 4 * PIECE;
    job.check(&next_async(&mut stream).unwrap().unwrap(), 1, rest_of_piece);

    fails(read_at(&mut stream, SeekFrom::End(-1 - len as i64), 1), ErrorKind::InvalidInput);
    assert_eq!(stream.stream_position().unwrap(), 4 * PIECE as u64);
    assert!(read_at(&mut stream, SeekFrom::Start(u64::MAX), 1).unwrap().is_empty());
    assert!(stream.next_piece().unwrap().is_none());
    job.check(&read_at(&mut stream, from_start(0), len).unwrap(), 1, start..start + len);
}

pub fn a_seek_fetches_no_piece_that_the_stream_has(job: &mut Job) {
    job.all_offer("batch", 20 * PIECE);
    let before = job.fetched();
    let mut stream = job.stream_with(job.ask("batch"), PIECE);
    let mut read = |at, pieces: usize| {
        assert_eq!(stream.seek(SeekFrom::End(0)).unwrap(), 20 * PIECE as u64);
        job.check(&read_at(&mut stream, from_start(at), 10).unwrap(), 1, at..at + 10);
        fetches_exactly(job, before + (pieces * PIECE) as u64);
    };
    read(PIECE - 10, 5);
    read(0, 5);
    read(PIECE + 9, 6);
    read(5 * PIECE, 10);
}

pub fn a_seek_after_the_last_piece_needs_the_generation_again(job: &mut Job) {
    let len = 3 * PIECE;
    job.all_offer("batch", len);
    let [mut early, mut late] = [(); 2].map(|()| job.stream_with(job.ask("batch"), PIECE));
    for stream in [&mut early, &mut late] {
        assert_eq!(stream.stream_position().unwrap(), 0);
        job.check(&read_all(stream).unwrap(), 1, 0..len);
    }
    job.together(|| job.settle());
    job.check(&read_at(&mut early, from_start(0), 1).unwrap(), 1, 0..1);
    job.together(|| job.offer("batch", len, 2));
    for _ in 0..2 {
        job.check(&read_at(&mut early, from_start(0), len).unwrap(), 1, 0..len);
    }
    drop(early);
    job.together(|| job.settle());
    job.check(&read_at(&mut late, from_start(2 * PIECE), len).unwrap(), 1, 2 * PIECE..len);
    fails(read_at(&mut late, from_start(0), len), ErrorKind::Changed);
    fails(read_at(&mut late, SeekFrom::End(0), 1), ErrorKind::Changed);
}

pub fn every_task_and_thread_that_waits_on_a_layer_is_woken(job: &mut Job) {
    let later = || job.ask("later").min_version(1);
    let stream = job.stream(later());
    let ranges = job.fetch_ranges(later(), [0..1, 1..2]);
    let prefetch = job.prefetch([later()], 1);
    let tasks = [(); 3].map(|()| [(); 3].map(|()| Arc::new(Woken::default())));
    for [first, second, third] in &tasks {
        let poll = |task: &Arc<Woken>, poll: &dyn Fn(&mut Context<'_>) -> Poll<()>| {
            assert!(poll(&mut Context::from_waker(&task.clone().into())).is_pending());
        };
        poll(first, &|context| stream.poll_ready(context));
        poll(second, &|context| ranges.poll_ready(context));
        poll(third, &|context| prefetch.poll_ready(context));
    }
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(stream.wait_timeout(PATIENCE)));
        }
        job.together(|| job.offer("later", 100, 1));
    });
    let woken = || tasks.iter().flatten().filter(|task| task.0.load(Ordering::SeqCst)).count();
    eventually("the tasks woken", woken, 9);
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub fn endless_ranges_or_requests_are_an_error(job: &mut Job) {
    let ranges = job.fetch_ranges(job.ask("batch"), std::iter::repeat(0..1));
    fails(ranges.wait(), ErrorKind::Limit);
    let mut prefetch = job.prefetch(std::iter::repeat(job.ask("batch")), 1);
    fails(prefetch.next().unwrap(), ErrorKind::OutOfMemory);
    assert!(prefetch.next().is_none());
}

pub fn several_ranges_come_in_the_order_asked(job: &mut Job) {
    let len = 200 * KIB;
    let ranges = [90_000..len, 0..10, 5..100_000, 7..7];
    let spans = ranges.clone().map(|range| range.start as u64..range.end as u64);
    let start = || job.fetch_ranges(job.ask("batch").min_version(1).checksum(), spans.clone());
    let (blocking, awaited) = (start(), start());
    assert!(!blocking.wait_timeout(MOMENT) && !blocking.is_ready());
    job.together(|| job.offer("batch", len, 1));
    for parts in [blocking.wait().unwrap(), block_on(awaited).unwrap()] {
        assert_eq!(parts.len(), ranges.len());
        parts.iter().zip(ranges.clone()).for_each(|(part, range)| job.check(part, 1, range));
    }
    let past_the_end = job.fetch_ranges(job.ask("batch"), [0..1, 1..len as u64 + 1]);
    fails(past_the_end.wait(), ErrorKind::OutOfRange);
}

pub fn several_ranges_of_a_changing_batch_are_of_one_generation(job: &mut Job) {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    job.all_offer("moving", 100 * KIB);
    job.race(
        |version| job.offer("moving", 100 * KIB, version),
        || {
            // An open range is a request of its own.
            let short = (0..100).map(|n| (Included(n * 1000), Excluded(n * 1000 + 10)));
            let spans = short.chain([(Included(100 * KIB as u64 - 10), Unbounded)]);
            let parts = job.fetch_ranges(job.ask("moving"), spans).wait().unwrap();
            let version = parts[0].meta().version;
            for (start, part) in (0..100).map(|n| n * 1000).chain([100 * KIB - 10]).zip(&parts) {
                job.check(part, version, start..start + 10);
                assert_eq!(part.as_ptr().addr() % 64, 0);
            }
            Some(version)
        },
    );
}
