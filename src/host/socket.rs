//! Abstract Unix sockets that keep message boundaries, and never block or raise a signal.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use crate::nic::Handle;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Enough to keep the sender ahead of the receiver, and little enough to stay in the cache.
const SEND_BUFFER: usize = 512 << 10;
const SPARE_DESCRIPTORS: usize = 8;

/// A NIC's random name. Anyone on the host can list the first half, which names its socket. Only
/// those who were given its address know the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Name(pub [u8; 32]);

impl Name {
    pub fn handle(&self) -> Handle {
        Handle(u64::from_le_bytes(*self.0.first_chunk().expect("long enough")))
    }

    fn address(&self) -> Result<SocketAddrUnix> {
        let public = u128::from_le_bytes(*self.0.first_chunk().expect("long enough"));
        SocketAddrUnix::new_abstract_name(format!("batch-transport.{public:032x}").as_bytes())
    }
}

/// Descriptors set aside, so that peers can still connect after the program has used up its own.
#[derive(Default)]
pub(super) struct Reserve(Vec<OwnedFd>);

impl Reserve {
    pub fn refill(&mut self) {
        while self.0.len() < SPARE_DESCRIPTORS
            && let Ok(spare) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)
        {
            self.0.push(spare);
        }
    }

    /// Runs `open`, with a spare's place if there is no other.
    pub fn open(&mut self, open: impl Fn() -> Result<OwnedFd>) -> Result<OwnedFd> {
        let opened = match open() {
            Err(Errno::MFILE | Errno::NFILE) if self.0.pop().is_some() => open(),
            opened => opened,
        };
        self.refill();
        opened
    }
}

pub(super) fn create() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

pub(super) fn listen(name: &Name) -> Result<OwnedFd> {
    let socket = create()?;
    net::bind(&socket, &name.address()?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(super) fn accept(listener: &OwnedFd) -> Result<OwnedFd> {
    net::accept_with(listener, FLAGS)
}

pub(super) fn connect(socket: &OwnedFd, name: &Name) -> Result<()> {
    net::connect(socket, &name.address()?)
}

/// Readies a connected socket, unless its other end is another user's.
pub(super) fn admit(socket: &OwnedFd) -> Result<()> {
    // rustix's call is unsound for a peer in another pid namespace, whose pid reads as 0.
    let peer = getsockopt(socket, PeerCredentials);
    let peer = peer.map_err(|error| Errno::from_raw_os_error(error as i32))?;
    if peer.uid() != rustix::process::geteuid().as_raw() {
        return Err(Errno::ACCESS);
    }
    sockopt::set_socket_send_buffer_size(socket, SEND_BUFFER)
}

/// Sends one frame, whole or not at all.
pub(super) fn send(
    socket: &OwnedFd,
    kind: u8,
    body: &[u8],
    file: Option<BorrowedFd<'_>>,
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let kind = [kind];
    let parts = [IoSlice::new(&kind), IoSlice::new(body)];
    net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) struct Frame {
    pub kind: u8,
    pub len: usize,
    /// `None` also if one was sent, but this process has no room for it.
    pub file: Option<OwnedFd>,
}

/// Receives one frame, with its body in `body`. The end of the connection is `Errno::PIPE`.
pub(super) fn receive(socket: &OwnedFd, body: &mut [u8]) -> Result<Frame> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut kind = [0];
    let mut parts = [IoSliceMut::new(&mut kind), IoSliceMut::new(body)];
    let received = net::recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(Errno::MSGSIZE);
    }
    Ok(Frame { kind: kind[0], len: received.bytes.checked_sub(1).ok_or(Errno::PIPE)?, file })
}

/// The kind of the next frame, which stays queued.
pub(super) fn peek(socket: &OwnedFd) -> Result<u8> {
    let mut kind = [0];
    net::recv(socket, &mut kind, RecvFlags::PEEK).map(|_| kind[0])
}
