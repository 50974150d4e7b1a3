//! Several pieces in one request, and several buffers to put them in.

use std::ops::Range;

use super::*;
use crate::Selection;
use crate::limits::MAX_PIECES;

const LEN: u64 = 6 * MIB as u64;

fn rows(start: u64, length: u64, stride: u64, count: u64) -> (Selection, Vec<Range<u64>>) {
    let row = |row| start + row * stride..start + row * stride + length;
    (Selection::strided(start, length, stride, count), (0..count).map(row).collect())
}

fn list(ranges: impl IntoIterator<Item = Range<u64>>) -> (Selection, Vec<Range<u64>>) {
    let ranges = Vec::from_iter(ranges);
    (Selection::ranges(ranges.clone()), ranges)
}

/// Selections of every shape, each with the ranges that it stands for.
fn shapes() -> Vec<(Selection, Vec<Range<u64>>)> {
    let scattered = |n: u64| (n * 7919) % (LEN - 300)..(n * 7919) % (LEN - 300) + n % 300;
    vec![
        rows(5, 3, 10, 7),
        rows(1, 64, 1500, 4096),
        rows(384, 384, 1536, 4095),
        rows(9, 700_001, 1_000_003, 5),
        rows(100, 1000, 0, 3),
        rows(100, 1000, 10, 300),
        rows(7, 100, 100, 100),
        rows(LEN, 0, 0, 9),
        rows(0, 9, 9, 0),
        list([]),
        list([LEN - 1..LEN, 0..1, 3..3]),
        list([10..20, 20..2_000_000, 5..9, 7..8, 1..100_000, 100_001..100_002]),
        list((0..20_000).map(scattered)),
    ]
}

fn expected(rank: Rank, ranges: &[Range<u64>]) -> Vec<u8> {
    let whole = pattern::bytes(LEN as usize, seed(rank, 1));
    let pieces = ranges.iter().map(|range| &whole[range.start as usize..range.end as usize]);
    Vec::from_iter(pieces).concat()
}

/// Publishes one batch in memory from `allocate`, and the same bytes in a vector.
fn offer_both(job: &Job) {
    job.publish_version("vector", 1, job.content(LEN as usize, 1)).unwrap();
    job.all_offer("allocated", LEN as usize);
}

pub fn a_selection_gives_its_pieces_in_order_as_one_fetch(job: &mut Job) {
    offer_both(job);
    for (selection, ranges) in shapes() {
        for (owner, key) in [(job.owner, "allocated"), (job.owner, "vector"), (job.me, "vector")] {
            let (request, wanted) =
                (Request::new(owner, key).select(selection.clone()), expected(owner, &ranges));
            for request in [request.clone(), request.checksum()] {
                let before = job.stats().total;
                let batch = job.get(request.clone()).unwrap();
                assert!(*batch == wanted, "wrong bytes for {request:?}");
                assert_eq!((batch.meta().size, batch.as_ptr().addr() % 64), (LEN, 0));
                let after = job.stats().total;
                assert_eq!(after.fetches - before.fetches, 1);
                assert_eq!(after.fetched_bytes() - before.fetched_bytes(), wanted.len() as u64);
            }
        }
    }
}

pub fn a_selection_fills_many_buffers_of_any_lengths(job: &mut Job) {
    offer_both(job);
    let lens = [0, 1, 200 * KIB, 17, 300, MIB + 1, 0, 70 * KIB, 5];
    for (selection, ranges) in shapes() {
        let wanted = expected(job.owner, &ranges);
        for (key, checksum) in [("allocated", false), ("vector", false), ("vector", true)] {
            let (mut left, mut buffers) = (wanted.len(), Vec::new());
            for len in lens.into_iter().chain([usize::MAX]) {
                buffers.push(vec![0xAA; len.min(left)]);
                left -= len.min(left);
            }
            let mut request = job.ask(key).select(selection.clone());
            request.options.checksum = checksum;
            let filled = job.fetch_into_many(request, buffers).wait().unwrap();
            assert_eq!((filled.len, filled.meta.version), (wanted.len(), 1));
            assert!(filled.buffer.concat() == wanted, "wrong bytes for {selection:?} of {key}");
        }
    }
}

pub fn a_million_pieces_go_to_a_million_buffers(job: &mut Job) {
    job.all_offer("batch", LEN as usize);
    let (selection, ranges) = list((0..1 << 20).rev().map(|n| n * 5..n * 5 + 2));
    let fetch = job.fetch_into_many(job.ask("batch").select(selection), vec![[0; 2]; 1 << 20]);
    assert!(fetch.wait().unwrap().buffer.concat() == expected(job.owner, &ranges));
}

pub fn a_wrong_selection_or_size_is_an_error_before_anything_is_written(job: &mut Job) {
    use ErrorKind::{InvalidInput, Limit, OutOfRange, TooLarge};
    let len = MIB as u64;
    job.all_offer("batch", MIB);
    for owner in [job.owner, job.me] {
        let batch = || Request::new(owner, "batch");
        for (request, kind) in [
            (batch().strided(0, 100, len - 99, 2), OutOfRange),
            (batch().strided(u64::MAX, 100, u64::MAX, 2), OutOfRange),
            (batch().ranges([0..100, len - 99..len + 1]), OutOfRange),
            (batch().ranges([0..200, len + 1..len + 1]), OutOfRange),
            (batch().ranges([0..200, Range { start: 9, end: 8 }]), OutOfRange),
            (batch().ranges(std::iter::repeat_n(0..0, MAX_PIECES + 1)), Limit),
            (batch().strided(0, 67, 1000, 3), TooLarge),
            (batch(), TooLarge),
            (batch().strided(0, 66, 1000, 3), InvalidInput),
            (batch().range(..199), InvalidInput),
        ] {
            let buffers = vec![vec![7; 100]; 2];
            let unfilled = job.fetch_into_many(request, buffers.clone()).wait().unwrap_err();
            assert_eq!((unfilled.error.kind(), unfilled.buffer), (kind, Some(buffers)));
            assert_eq!(unfilled.error.peer(), Some(owner));
        }
    }
}

pub fn a_cancelled_fetch_gives_its_buffers_back_when_nothing_more_can_land(job: &mut Job) {
    job.all_offer("batch", LEN as usize);
    let requests = (0..12).map(|n| job.ask("batch").strided(0, 256 << n, 512 << n, 8192 >> n));
    for (request, round) in requests.chain([job.ask("never").min_version(0)]).zip(0..) {
        let fetch = job.fetch_into_many(request, vec![vec![0_u8; MIB]; 2]);
        _ = fetch.wait_timeout(Duration::from_micros(round * 50));
        let loan = fetch.cancel();
        assert!(loan.wait_timeout(PATIENCE), "the buffers did not come back");
        let mut buffers = loan.take().unwrap();
        buffers.iter_mut().for_each(|buffer| buffer.fill(1));
        job.check(&job.get(job.ask("batch").range(..MIB as u64)).unwrap(), 1, 0..MIB);
        assert!(buffers == vec![vec![1; MIB]; 2], "bytes landed in buffers that had come back");
    }
}

pub fn streams_and_prefetches_take_selections(job: &mut Job) {
    job.all_offer("batch", LEN as usize);
    for (selection, ranges) in shapes() {
        let (request, wanted) = (job.ask("batch").select(selection), expected(job.owner, &ranges));
        assert!(read_all(&mut job.stream_with(request.clone(), 300_001)).unwrap() == wanted);
        assert!(*job.prefetch([request], MIB as u64).next().unwrap().unwrap() == wanted);
    }
}

pub fn selections_of_a_changing_batch_are_of_one_generation(job: &mut Job) {
    job.all_offer("moving", 2 * MIB);
    job.race(
        |version| job.offer("moving", 2 * MIB, version),
        || {
            let batch = job.get(job.ask("moving").strided(0, 1000, 2000, 1000)).unwrap();
            let version = batch.meta().version;
            for (n, row) in batch.chunks(1000).enumerate() {
                job.check(row, version, n * 2000..n * 2000 + 1000);
            }
            Some(version)
        },
    );
}

pub fn a_list_of_buffers_is_published_as_one_batch(job: &mut Job) {
    let content = job.content(2 * MIB, 1);
    let buffers = [&content[..3], &[], &content[3..MIB], &content[MIB..]];
    job.together(|| job.publish("joined", job.concat(&buffers).unwrap()).unwrap());
    job.check(&job.get(job.ask("joined")).unwrap(), 1, 0..2 * MIB);
}
