use std::time::{Duration, Instant};

use super::connection::{DATA, MAX_READS, PACKET, READ};
use super::*;
use crate::memory::{
    Attachment, Batch, BatchMut, Exposed, Landed, Landing, Pool, Registrars, Views,
};

const MIB: usize = 1 << 20;

/// A NIC, and the events that it has given.
struct End {
    nic: HostNic,
    packets: Vec<(Vec<u8>, Option<Attachment>)>,
    reads: Vec<(u64, bool)>,
    broken: Vec<Handle>,
}

impl End {
    fn new() -> Self {
        let nic = HostNic::new(Name(crate::random().unwrap())).unwrap();
        Self { nic, packets: Vec::new(), reads: Vec::new(), broken: Vec::new() }
    }

    fn poll(&mut self) -> bool {
        let mut sink = |event: Event<'_>| match event {
            Event::Packet(packet) => self.packets.push((packet.bytes.to_vec(), packet.shared)),
            Event::Read { id, result } => self.reads.push((id.0, result.is_ok())),
            Event::Broken { peer, .. } => self.broken.push(peer),
        };
        self.nic.poll(&mut sink).unwrap()
    }

    fn send(&mut self, peer: Handle, bytes: &[u8], shared: Option<Batch>) -> Result<(), Refusal> {
        self.nic.send(
            peer,
            &mut Packet { bytes: bytes.to_vec(), shared: shared.map(Box::new), tail: None },
        )
    }

    fn expose(&self, batch: Batch) -> (Remote, Exposed) {
        let exposed = Exposed::new(
            batch,
            &Pool::new(Registrars::new([self.nic.registrar()], Default::default())),
        )
        .unwrap();
        (exposed.remote(0).unwrap(), exposed)
    }

    /// A connection with no NIC behind it.
    fn dial(&self, hello: bool) -> OwnedFd {
        let socket = socket::create().unwrap();
        socket::connect(&socket, &self.nic.name).unwrap();
        if hello {
            let names = [crate::random().unwrap(), self.nic.name.0];
            socket::send(&socket, HELLO, names.as_flattened(), None).unwrap();
        }
        socket
    }
}

/// A reader, an owner, and the reader's handle for the owner.
fn pair() -> (End, End, Handle) {
    let (mut reader, owner) = (End::new(), End::new());
    let handle = reader.nic.insert(owner.nic.name()).unwrap();
    (reader, owner, handle)
}

/// Polls until nothing moves. A Unix socket has nothing in transit, so that is final.
fn settle<const N: usize>(mut ends: [&mut End; N]) {
    let start = Instant::now();
    while ends.iter_mut().map(|end| end.poll()).filter(|&moved| moved).count() > 0 {
        assert!(start.elapsed() < Duration::from_secs(60), "the NIC spins");
    }
}

fn pattern(len: usize) -> Batch {
    let mut batch = BatchMut::allocate(len, true).unwrap();
    fastrand::fill(&mut batch);
    batch.freeze()
}

fn landing(len: usize) -> Landing {
    Landing::allocate(&Pool::new(Registrars::default()), len).unwrap()
}

#[test]
fn an_answer_brings_its_batch_on_the_connection_that_asked() {
    let (mut reader, mut owner, handle) = pair();
    let longest = vec![7; INLINE + PACKET_OVERHEAD];
    reader.send(handle, &longest, None).unwrap();
    settle([&mut owner]);
    assert!(owner.packets[0].0 == longest);

    let (back, batch) = (owner.nic.insert(reader.nic.name()).unwrap(), pattern(MIB + 1));
    owner.send(back, b"whole", Some(batch.clone())).unwrap();
    owner.send(back, b"part", Some(batch.slice(1..))).unwrap();
    settle([&mut reader]);
    let attachment = reader.packets[0].1.take().unwrap();
    assert!(*Views::default().get(attachment, (0, 0), MIB + 1, 0..MIB + 1).unwrap() == *batch);
    assert!(reader.packets[1].0 == b"part" && reader.packets[1].1.is_none());
    assert_eq!((reader.nic.connections.len(), owner.nic.connections.len()), (1, 1));

    reader.nic.remove(handle);
    owner.nic.remove(back);
    settle([&mut owner]);
    assert!(
        [reader, owner]
            .iter()
            .all(|end| end.nic.connections.is_empty() && end.nic.peers.is_empty())
    );
}

#[test]
fn a_bad_key_or_range_fails_only_its_own_read() {
    let (mut reader, mut owner, handle) = pair();
    let batch = pattern(3 * MIB + 5);
    let ((source, _exposed), landing) = (owner.expose(batch.clone()), landing(batch.len()));
    let at = |address| Remote { address, ..source };
    let reads = [
        (source, 0..MIB + 1),
        (Remote { key: !source.key, ..source }, MIB + 1..MIB + 2),
        (at(batch.len() as u64), MIB + 2..MIB + 3),
        (at(u64::MAX), MIB + 3..MIB + 4),
    ];
    for ((source, range), id) in reads.into_iter().zip(0..) {
        reader.nic.read(handle, source, landing.chunk(range, 0), ReadId(id)).unwrap();
    }
    settle([&mut reader, &mut owner]);
    let rest = landing.chunk(MIB + 1..batch.len(), 0);
    reader.nic.read(handle, at(MIB as u64 + 1), rest, ReadId(4)).unwrap();
    settle([&mut reader, &mut owner]);
    assert_eq!(reader.reads, [(0, true), (1, false), (2, false), (3, false), (4, true)]);
    assert!(matches!(landing.finish(), Some(Landed::Batch(bytes)) if *bytes == *batch));
}

#[test]
fn a_stopped_reader_holds_no_memory_and_a_bounded_queue() {
    let (mut reader, mut owner, handle) = pair();
    let batch = pattern(16 * MIB);
    let (weak, (source, exposed)) = (batch.downgrade(), owner.expose(batch.clone()));
    reader.nic.read(handle, source, landing(16 * MIB).chunk(0..16 * MIB, 0), ReadId(9)).unwrap();
    settle([&mut owner]);
    let back = owner.nic.insert(reader.nic.name()).unwrap();
    let taken =
        (0..1000).take_while(|_| owner.send(back, b"x", Some(batch.clone())).is_ok()).count();
    assert!(taken < 1000 && owner.nic.is_sending());

    drop((batch, exposed));
    assert!(weak.upgrade().is_none());
    settle([&mut reader, &mut owner]);
    assert_eq!((reader.packets.len(), &reader.reads[..]), (taken, &[(9, false)][..]));
}

#[test]
fn a_peer_that_closes_is_heard_out_then_broken_then_gone() {
    let (mut reader, mut owner, handle) = pair();
    reader.send(handle, b"hello", None).unwrap();
    settle([&mut owner]);
    let back = owner.nic.insert(reader.nic.name()).unwrap();
    owner.send(back, b"last words", None).unwrap();
    reader.nic.read(handle, Remote::default(), landing(8).chunk(0..8, 0), ReadId(1)).unwrap();
    drop(owner);
    settle([&mut reader]);
    assert_eq!(reader.packets[0].0, b"last words");
    assert_eq!((&reader.reads[..], &reader.broken[..]), (&[(1, false)][..], &[handle][..]));
    assert_eq!(reader.send(handle, b"again", None), Err(Refusal::Gone));
}

#[test]
fn a_connection_that_breaks_the_rules_is_dropped() {
    let mut owner = End::new();
    let too_long = vec![0; INLINE + PACKET_OVERHEAD + 1];
    let frames: [(bool, u8, &[u8]); 6] = [
        (false, PACKET, b"before hello"),
        (false, HELLO, &[0; 64]),
        (true, 99, b""),
        (true, READ, b"short"),
        (true, DATA, b"unasked"),
        (true, PACKET, &too_long),
    ];
    for (hello, kind, body) in frames {
        let socket = owner.dial(hello);
        socket::send(&socket, kind, body, None).unwrap();
        settle([&mut owner]);
        assert!(owner.nic.connections.is_empty() && owner.nic.peers.is_empty(), "kind {kind}");
    }
    assert!(owner.packets.is_empty());

    let (source, _exposed) = owner.expose(pattern(16 * MIB));
    let read = [source.key, 0, 16 << 20].map(u64::to_le_bytes);
    let greedy = owner.dial(true);
    for _ in 0..=MAX_READS {
        socket::send(&greedy, READ, read.as_flattened(), None).unwrap();
        settle([&mut owner]);
    }
    assert!(owner.nic.connections.is_empty());
}

#[test]
fn silent_connections_do_not_pile_up_or_keep_a_peer_out() {
    let (mut reader, mut owner, handle) = pair();
    let _silent: Vec<_> = (0..2 * MAX_STRANGERS).map(|_| owner.dial(false)).collect();
    reader.send(handle, b"hello", None).unwrap();
    settle([&mut owner]);
    assert_eq!((owner.packets.len(), owner.nic.connections.len()), (1, MAX_STRANGERS + 1));
}

#[test]
fn a_kernel_that_refuses_long_frames_gets_short_ones() {
    let (mut reader, mut owner, handle) = pair();
    reader.send(handle, b"hello", None).unwrap();
    settle([&mut owner]);
    let socket = &owner.nic.connections.values().next().unwrap().connection.socket;
    rustix::net::sockopt::set_socket_send_buffer_size(socket, 50_000).unwrap();
    let (source, _exposed) = owner.expose(pattern(MIB));
    reader.nic.read(handle, source, landing(MIB).chunk(0..MIB, 0), ReadId(1)).unwrap();
    settle([&mut reader, &mut owner]);
    assert_eq!(reader.reads, [(1, true)]);
}
