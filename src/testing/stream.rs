//! A peer that writes a stream NIC's connections byte by byte. The tests and a fuzz target share it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::address::Secret;
use crate::memory::Attachment;
use crate::nic::{Event, Handle, Nic};
use crate::stream::StreamNic;
use crate::stream::control::MAX_PACKET;
use crate::stream::handshake::{Hello, Purpose, VERDICT_LEN, Verdict};

pub(crate) const SECRET: Secret = [7; 16];

/// A same-host NIC, and the events that it has given.
pub(crate) struct End {
    pub nic: StreamNic,
    pub events: Events,
}

#[derive(Default)]
pub(crate) struct Events {
    pub packets: Vec<(Vec<u8>, Option<Attachment>)>,
    pub reads: Vec<(u64, bool)>,
    pub broken: Vec<Handle>,
    pub progress: usize,
}

impl Events {
    pub fn note(&mut self, event: Event<'_>) {
        match event {
            Event::Packet(packet) => self.packets.push((packet.bytes.to_vec(), packet.shared)),
            Event::Read { id, result } => self.reads.push((id.0, result.is_ok())),
            Event::Broken { peer, .. } => self.broken.push(peer),
            Event::Reading(_) | Event::Receiving(_) => self.progress += 1,
        }
    }
}

impl End {
    pub fn new() -> Self {
        Self { nic: crate::host::open(SECRET).unwrap(), events: Events::default() }
    }

    pub fn poll(&mut self) -> bool {
        self.nic.arm(&mut Vec::new());
        let is_active = self.nic.poll(&mut |event| self.events.note(event)).unwrap();
        if let Some(mut copy) = self.nic.next_copy() {
            copy.run();
            self.nic.finish_copy(copy, &mut |event| self.events.note(event));
        }
        is_active
    }

    /// A connection with no NIC behind it.
    pub fn dial(&self) -> UnixStream {
        let socket =
            socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
        socket.connect(&crate::host::address(self.nic.name().try_into().unwrap())).unwrap();
        socket.into()
    }

    pub fn hello(&self, purpose: Purpose) -> Hello {
        Hello {
            purpose,
            owner: self.nic.name().try_into().unwrap(),
            caller: [1; 16],
            nonce: [2; 16],
        }
    }

    /// One that has said hello, and the proof that it must now give.
    pub fn greet(&mut self, purpose: Purpose) -> (UnixStream, [u8; 16]) {
        let (mut socket, hello, mut verdict) = (self.dial(), self.hello(purpose), [0; VERDICT_LEN]);
        socket.write_all(&hello.encode()).unwrap();
        settle([self]);
        socket.read_exact(&mut verdict).unwrap();
        let Some(Verdict::Welcome { nonce, proof }) = Verdict::decode(&verdict) else {
            panic!("unwelcome")
        };
        (socket, hello.answer(&SECRET, nonce, proof).unwrap())
    }

    /// One that has shown the secret.
    pub fn join(&mut self, purpose: Purpose) -> UnixStream {
        let (mut socket, proof) = self.greet(purpose);
        socket.write_all(&proof).unwrap();
        settle([self]);
        socket
    }
}

/// Polls until nothing moves. A Unix socket has nothing in transit, so that is final.
pub(crate) fn settle<const N: usize>(mut ends: [&mut End; N]) {
    let moves = |_: &u32| ends.iter_mut().map(|end| end.poll()).filter(|&moved| moved).count() > 0;
    assert!((0..100_000).take_while(moves).count() < 100_000, "the NIC spins");
}

/// The packets of a control connection's bytes, up to the first frame that is wrong or cut short.
fn packets(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut packets = Vec::new();
    while let Some((&[a, b, c, 0 | 1], rest)) = bytes.split_first_chunk()
        && let len @ ..=MAX_PACKET = u32::from_le_bytes([a, b, c, 0]) as usize
        && let Some((packet, rest)) = rest.split_at_checked(len)
    {
        packets.extend((len > 0).then_some(packet));
        bytes = rest;
    }
    packets
}

/// Panics unless a NIC that is sent `input` gives just the packets that it should, and keeps nothing
/// once the connection has closed. The first byte says how far the handshake gets, and the second
/// how the rest is cut up.
pub fn check_stream(input: &[u8]) {
    let [stage, cut, bytes @ ..] = input else { return };
    let mut end = End::new();
    let mut socket = match stage % 4 {
        0 => end.dial(),
        1 => end.greet(Purpose::Control).0,
        2 => end.join(Purpose::Control),
        _ => end.join(Purpose::Lane),
    };
    for part in bytes.chunks(usize::from(*cut).pow(2) + 1) {
        // The NIC may have hung up.
        let _ = rustix::net::send(&mut socket, part, rustix::net::SendFlags::NOSIGNAL);
        settle([&mut end]);
    }
    drop(socket);
    settle([&mut end]);
    let expected = if stage % 4 == 2 { packets(bytes) } else { Vec::new() };
    assert!(end.events.packets.iter().map(|(packet, _)| packet).eq(expected));
    assert_eq!(end.nic.connections(), 0);
}
