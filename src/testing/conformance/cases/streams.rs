//! Streams, and several ranges at once.

use std::io::{BufRead, Read};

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
    // The hold ends with the last piece's arrival, while four are still unread.
    job.together(|| job.settle());
    job.check(&read_all(&mut stream).unwrap(), 1, 2 * PIECE..6 * PIECE);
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
    job.all_offer("moving", 100 * KIB);
    job.race(
        |version| job.offer("moving", 100 * KIB, version),
        || {
            let spans = (0..100).map(|n| n * 1000..n * 1000 + 10);
            let parts = job.fetch_ranges(job.ask("moving"), spans).wait().unwrap();
            let version = parts[0].meta().version;
            for (n, part) in parts.iter().enumerate() {
                job.check(part, version, n * 1000..n * 1000 + 10);
            }
            Some(version)
        },
    );
}
