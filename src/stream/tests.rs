use std::io::Write;

use proptest::prelude::*;

use super::control::MAX_PACKET;
use super::outflow::{MAX_READS, ask};
use super::strangers::{MOST_WAITING, PATIENCE};
use super::*;
use crate::memory::{Batch, BatchMut, Exposed, Landed, Landing, Pool, Registrars, Views};
use crate::testing::stream::{End, SECRET, check_stream, settle};

const MIB: usize = 1 << 20;

impl End {
    fn send(&mut self, peer: Handle, bytes: &[u8], shared: Option<Batch>) -> Result<(), Refusal> {
        let shared = shared.map(Box::new);
        self.nic.send(peer, &mut Packet { bytes: bytes.to_vec(), shared, tail: None })
    }

    fn expose(&self, batch: Batch) -> (Remote, Exposed) {
        let pool = Pool::new(Registrars::new([self.nic.registrar()], Default::default()));
        let exposed = Exposed::new(batch, &pool).unwrap();
        (exposed.remote(0).unwrap(), exposed)
    }

    fn tick(&mut self, now: Duration) {
        self.nic.tick(now, Duration::ZERO, &mut |event| self.events.note(event));
    }

    fn stop(&mut self, peer: Handle, read: u64) {
        self.nic.stop_reads(peer, &[ReadId(read)], &mut |event| self.events.note(event));
    }

    /// Waits for a child that another test is spawning, which has every descriptor until it execs.
    fn settle_at(&mut self, connections: usize) {
        let began = std::time::Instant::now();
        while self.poll() || self.nic.connections() != connections {
            assert!(began.elapsed().as_secs() < 30, "it has {}", self.nic.connections());
        }
    }
}

/// A reader, an owner, and the reader's handle for the owner, to which it has connected.
fn pair() -> (End, End, Handle) {
    let (mut reader, mut owner) = (End::new(), End::new());
    let handle = reader.nic.insert(&[owner.nic.name(), &SECRET].concat()).unwrap();
    assert_eq!(reader.send(handle, b"too soon", None), Err(Refusal::Busy));
    settle([&mut reader, &mut owner]);
    (reader, owner, handle)
}

fn pattern(len: usize) -> Batch {
    let mut batch = BatchMut::allocate(len, true).unwrap();
    fastrand::fill(&mut batch);
    batch.freeze()
}

fn landing(len: usize) -> Landing {
    Landing::allocate(&Pool::new(Registrars::default()), len).unwrap()
}

fn has(landing: Landing, batch: &[u8]) -> bool {
    matches!(landing.finish(), Some(Landed::Batch(bytes)) if *bytes == *batch)
}

#[test]
fn an_answer_brings_its_batch_on_the_connection_that_asked() {
    let (mut reader, mut owner, handle) = pair();
    let longest = vec![7; MAX_PACKET];
    reader.send(handle, &longest, None).unwrap();
    settle([&mut owner]);
    assert!(owner.events.packets[0].0 == longest);

    let (back, batch) = (owner.nic.insert(reader.nic.name()).unwrap(), pattern(2 * MIB));
    owner.send(back, b"part", Some(batch.slice(1..))).unwrap();
    owner.send(back, b"whole", Some(batch.clone())).unwrap();
    settle([&mut reader]);
    let attachment = reader.events.packets[1].1.take().unwrap();
    assert!(*Views::default().get(attachment, (0, 0), 2 * MIB, 0..2 * MIB).unwrap() == *batch);
    assert!(matches!(&reader.events.packets[0], (bytes, None) if bytes == b"part"));
    assert_eq!((reader.nic.connections(), owner.nic.connections()), (1, 1));

    reader.nic.remove(handle);
    owner.nic.remove(back);
    owner.settle_at(0);
    assert!(
        [reader, owner].iter().all(|end| end.nic.connections() == 0 && end.nic.places.is_empty())
    );
}

#[test]
fn a_bad_key_or_range_fails_only_its_own_read() {
    let (mut reader, mut owner, handle) = pair();
    let batch = pattern(3 * MIB + 12).slice(7..);
    let ((source, _exposed), landing) = (owner.expose(batch.clone()), landing(batch.len()));
    let at = |address| Remote { address, ..source };
    let reads = [
        (source, 0..MIB + 1),
        (Remote { key: !source.key, ..source }, MIB + 1..MIB + 2),
        (at(batch.len() as u64), MIB + 2..MIB + 3),
        (at(u64::MAX), MIB + 3..2 * MIB),
    ];
    for ((source, range), id) in reads.into_iter().zip(0..) {
        reader.nic.read(handle, source, landing.chunk(range, 0), ReadId(id)).unwrap();
    }
    settle([&mut reader, &mut owner]);
    let rest = landing.chunk(MIB + 1..batch.len(), 0);
    reader.nic.read(handle, at(MIB as u64 + 1), rest, ReadId(4)).unwrap();
    settle([&mut reader, &mut owner]);
    assert_eq!(reader.events.reads, [(0, true), (1, false), (2, false), (3, false), (4, true)]);
    assert!(has(landing, &batch));
}

/// Has a lane, and posts a read of all of `source`, of which the first bytes have landed.
fn begin_read(
    reader: &mut End,
    owner: &mut End,
    handle: Handle,
    source: Remote,
    len: usize,
) -> Landing {
    reader.nic.read(handle, source, landing(1).chunk(0..1, 0), ReadId(0)).unwrap();
    settle([reader, owner]);
    reader.events.reads.clear();
    let landing = landing(len);
    reader.nic.read(handle, source, landing.chunk(0..len, 0), ReadId(1)).unwrap();
    settle([owner]);
    settle([reader]);
    landing
}

#[test]
fn a_stopped_reader_holds_no_memory_and_one_packet() {
    let (mut reader, mut owner, handle) = pair();
    let batch = pattern(16 * MIB);
    let (weak, (source, exposed)) = (batch.downgrade(), owner.expose(batch));
    let _landing = begin_read(&mut reader, &mut owner, handle, source, 16 * MIB);
    settle([&mut owner]);
    let back = owner.nic.insert(reader.nic.name()).unwrap();
    let taken = (0..1000).take_while(|_| owner.send(back, &[5; 60_000], None).is_ok()).count();
    assert!(taken < 1000 && owner.nic.unsent_bytes(back) < 60_000);

    drop(exposed);
    assert!(weak.upgrade().is_none());
    settle([&mut reader, &mut owner]);
    assert_eq!((reader.events.packets.len(), &reader.events.reads[..]), (taken, &[(1, false)][..]));
    assert!(reader.events.packets.iter().all(|(bytes, _)| *bytes == [5; 60_000]));
}

#[test]
fn a_stopped_read_ends_at_once_and_those_behind_it_go_on() {
    // The rest of the short one is thrown away, and the long one's lane is closed.
    for len in [4 * MIB, 16 * MIB] {
        let (mut reader, mut owner, handle) = pair();
        let batch = pattern(len);
        let (source, _exposed) = owner.expose(batch.clone());
        let (first, second) =
            (begin_read(&mut reader, &mut owner, handle, source, len), landing(len));
        reader.nic.read(handle, source, second.chunk(0..len, 0), ReadId(2)).unwrap();
        reader.stop(handle, 1);
        assert!(reader.events.reads == [(1, false)] && first.finish().is_some());
        settle([&mut reader, &mut owner]);
        assert!(reader.events.reads == [(1, false), (2, true)] && has(second, &batch));
    }
}

#[test]
fn a_read_that_is_half_done_goes_on_where_it_was_on_a_new_lane() {
    let (mut reader, mut owner, handle) = pair();
    let batch = pattern(16 * MIB);
    let (source, _exposed) = owner.expose(batch.clone());
    let first = begin_read(&mut reader, &mut owner, handle, source, 16 * MIB);
    reader.nic.read(handle, source, landing(16 * MIB).chunk(0..16 * MIB, 0), ReadId(2)).unwrap();
    reader.stop(handle, 2);
    settle([&mut reader, &mut owner]);
    assert!(reader.events.reads == [(2, false), (1, true)] && has(first, &batch));
}

#[test]
fn a_read_that_is_stopped_during_a_copy_ends_with_the_copy() {
    let (mut reader, mut owner, handle) = pair();
    let (source, _exposed) = owner.expose(pattern(16 * MIB));
    let landing = begin_read(&mut reader, &mut owner, handle, source, 16 * MIB);
    settle([&mut owner]);
    reader.nic.poll(&mut |_| {}).unwrap();
    let mut copy = reader.nic.next_copy().unwrap();
    reader.stop(handle, 1);
    copy.run();
    assert!(reader.events.reads.is_empty());
    reader.nic.finish_copy(copy, &mut |event| reader.events.note(event));
    assert!(reader.events.reads == [(1, false)] && landing.finish().is_some());
    owner.settle_at(1);
}

#[test]
fn bytes_of_an_unfinished_read_count_as_progress_once() {
    let (mut reader, mut owner, handle) = pair();
    let (source, _exposed) = owner.expose(pattern(16 * MIB));
    let _landing = begin_read(&mut reader, &mut owner, handle, source, 16 * MIB);
    (0..2).for_each(|_| reader.tick(Duration::ZERO));
    assert_eq!((reader.events.progress, reader.events.reads.len()), (1, 0));
}

#[test]
fn a_peer_that_closes_is_heard_out_then_broken_then_gone() {
    let (mut reader, mut owner, handle) = pair();
    let back = owner.nic.insert(reader.nic.name()).unwrap();
    owner.send(back, b"last words", None).unwrap();
    reader.send(handle, b"never read", None).unwrap();
    reader.nic.read(handle, Remote::default(), landing(8).chunk(0..8, 0), ReadId(1)).unwrap();
    drop(owner);
    reader.settle_at(0);
    assert_eq!(reader.events.packets[0].0, b"last words");
    assert_eq!(
        (reader.events.reads.as_slice(), reader.events.broken.as_slice()),
        (&[(1, false)][..], &[handle][..])
    );
    assert_eq!(reader.send(handle, b"again", None), Err(Refusal::Gone));
}

#[test]
fn neither_side_gets_in_without_the_secret() {
    let (mut reader, mut owner) = (End::new(), End::new());
    let handle = reader.nic.insert(&[owner.nic.name(), &[8; 16]].concat()).unwrap();
    assert_eq!(reader.send(handle, b"x", None), Err(Refusal::Busy));
    settle([&mut reader, &mut owner]);
    assert_eq!(reader.send(handle, b"x", None), Err(Refusal::Gone));

    // A proof that was right for an earlier connection with the same hello.
    let overheard = owner.greet(Purpose::Control).1;
    let (mut socket, _) = owner.greet(Purpose::Control);
    socket.write_all(&[&overheard[..], &[1, 0, 0, 0, 9]].concat()).unwrap();
    owner.settle_at(0);
    assert!(owner.events.packets.is_empty());
}

#[test]
fn a_connection_that_breaks_the_rules_is_dropped() {
    let mut owner = End::new();
    let (source, _exposed) = owner.expose(pattern(16 * MIB));
    let cases = [
        (Purpose::Control, (MAX_PACKET as u32 + 1).to_le_bytes().to_vec()),
        (Purpose::Control, vec![0, 0, 0, 2]),
        (Purpose::Lane, ask(source, MAX_CHUNK_LEN as usize + 1).to_vec()),
        (Purpose::Lane, ask(source, 16 * MIB).repeat(MAX_READS + 1)),
    ];
    for (purpose, bytes) in cases {
        let mut socket = owner.join(purpose);
        assert_eq!(owner.nic.connections(), 1);
        socket.write_all(&bytes).unwrap();
        settle([&mut owner]);
        assert!(owner.nic.connections() == 0 && owner.nic.places.is_empty());
    }
}

#[test]
fn silent_connections_are_capped_keep_no_peer_out_and_go_after_a_while() {
    let mut owner = End::new();
    let (mut early, proof) = owner.greet(Purpose::Control);
    let _silent: Vec<_> = (0..2 * MOST_WAITING[0]).map(|_| (owner.dial(), owner.poll())).collect();
    early.write_all(&[&proof[..], &[1, 0, 0, 0, 9]].concat()).unwrap();
    settle([&mut owner]);
    assert_eq!((owner.events.packets.len(), owner.nic.connections()), (1, MOST_WAITING[0] + 1));
    owner.tick(PATIENCE);
    assert_eq!(owner.nic.connections(), 1);
}

#[test]
fn a_connection_that_had_all_the_traffic_still_wakes_a_sleeper() {
    let (mut reader, mut owner, handle) = pair();
    for _ in 0..2 * STREAK {
        reader.send(handle, b"busy", None).unwrap();
        while !owner.nic.poll(&mut |_| {}).unwrap() {}
    }
    assert!(owner.nic.direct.is_some());
    let mut descriptors = Vec::new();
    assert_eq!(owner.nic.arm(&mut descriptors), Sleep::UntilReadable);
    reader.send(handle, b"late", None).unwrap();
    assert_eq!(crate::os::wait_readable(&descriptors, Duration::ZERO), descriptors);
}

#[test]
fn a_lane_that_is_not_used_closes() {
    let (mut reader, mut owner, handle) = pair();
    let (source, _exposed) = owner.expose(pattern(MIB));
    reader.nic.read(handle, source, landing(8).chunk(0..8, 0), ReadId(1)).unwrap();
    settle([&mut reader, &mut owner]);
    assert_eq!(owner.nic.connections(), 2);
    reader.tick(Duration::from_secs(60));
    owner.settle_at(1);
}

#[test]
fn stopped_readers_do_not_keep_all_the_extra_lanes() {
    let mut owner = End::new();
    let _stopped = Vec::from_iter((0..MAX_EXTRA_OUTFLOWS).map(|_| owner.join(Purpose::ExtraLane)));
    let _first = owner.join(Purpose::Lane);
    owner.tick(STILL_OUTFLOW);
    assert_eq!(owner.nic.connections(), MAX_EXTRA_OUTFLOWS + 1);
    owner.tick(2 * STILL_OUTFLOW);
    let _healthy = owner.join(Purpose::ExtraLane);
    assert_eq!((owner.nic.connections(), owner.nic.extra_outflows), (2, 1));
}

proptest! {
    #[test]
    fn frames_are_found_however_the_stream_is_cut(
        start: [u8; 2],
        lens in prop::collection::vec(prop_oneof![0..40_usize, MAX_PACKET - 2..=MAX_PACKET + 1], 0..4),
        rest: Vec<u8>,
    ) {
        let frame = |len: usize| [&(len as u32).to_le_bytes()[..], &crate::testing::pattern::bytes(len, 1)].concat();
        let frames = lens.into_iter().flat_map(frame);
        check_stream(&Vec::from_iter([start[0], start[1] | 8].into_iter().chain(frames).chain(rest)));
    }
}
