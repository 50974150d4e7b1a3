//! Stream sockets that never block, raise no signal, and stay out of a forked child.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::{io, ptr};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags,
};
use socket2::{Domain, Type};

use crate::fork::Unshared;

const SPARE_DESCRIPTORS: usize = 8;
const SHORT: usize = 256;
const NOW: rustix::time::Timespec = rustix::time::Timespec { tv_sec: 0, tv_nsec: 0 };

pub(super) type Result<T, E = Errno> = std::result::Result<T, E>;
pub(crate) type RawSocket = Unshared<socket2::Socket>;

pub(crate) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub(crate) fn create(domain: Domain) -> Result<RawSocket> {
    Unshared::open(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None).map_err(errno))
}

/// Whose a socket is. The numbers are places in the NIC's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Listener,
    Stranger,
    Outflow,
    Caller(u32),
    Owner(u32),
}

/// Names a socket in an event. A later socket may have the name of one that has closed, so an
/// event is only a reason to try a call.
pub(super) type Name = (Holder, RawFd);

fn pack((holder, descriptor): Name) -> EventData {
    let holder = match holder {
        Holder::Listener => 0,
        Holder::Stranger => 1,
        Holder::Outflow => 2,
        Holder::Caller(at) => 4 + 2 * at,
        Holder::Owner(at) => 5 + 2 * at,
    };
    EventData::new_u64(u64::from(holder) << 32 | descriptor as u64)
}

fn unpack(data: EventData) -> Name {
    let holder = match (data.u64() >> 32) as u32 {
        0 => Holder::Listener,
        1 => Holder::Stranger,
        2 => Holder::Outflow,
        code if code % 2 == 0 => Holder::Caller(code / 2 - 2),
        code => Holder::Owner(code / 2 - 2),
    };
    (holder, data.u64() as RawFd)
}

/// One NIC's sockets, as a set to wait on.
pub(super) struct Sockets {
    epoll: Arc<OwnedFd>,
    /// Set aside, so that peers can still connect after the program has used up its own.
    spares: Vec<OwnedFd>,
}

impl Sockets {
    pub fn new() -> Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let mut sockets = Self { epoll, spares: Vec::new() };
        sockets.refill();
        Ok(sockets)
    }

    /// Readable while any socket is ready.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn len(&self) -> usize {
        Arc::strong_count(&self.epoll) - 1
    }

    pub fn refill(&mut self) {
        while self.spares.len() < SPARE_DESCRIPTORS
            && let Ok(spare) = eventfd(0, EventfdFlags::CLOEXEC)
        {
            self.spares.push(spare);
        }
    }

    /// Runs `open`, with a spare's place if there is no other.
    pub fn open(&mut self, open: impl Fn() -> Result<RawSocket>) -> Result<RawSocket> {
        match open() {
            Err(Errno::MFILE | Errno::NFILE) if self.spares.pop().is_some() => open(),
            opened => opened,
        }
    }

    pub fn add(&self, raw: RawSocket, holder: Holder, events: EventFlags) -> Result<Socket> {
        let socket = Socket { raw, epoll: self.epoll.clone() };
        socket.join(holder, events).map(|()| socket)
    }

    pub fn ready<'a>(
        &self,
        room: &'a mut [MaybeUninit<epoll::Event>],
    ) -> Result<impl ExactSizeIterator<Item = Name> + use<'a>> {
        let events = match epoll::wait(&self.epoll, room, Some(&NOW)) {
            Err(Errno::INTR) => &mut [],
            result => result?.0,
        };
        Ok(events.iter().map(|event| unpack(event.data)))
    }
}

/// A socket of a set. The end of its stream is `Errno::PIPE`.
pub(super) struct Socket {
    pub raw: RawSocket,
    epoll: Arc<OwnedFd>,
}

fn unless_ended(len: usize) -> Result<usize> {
    if len == 0 { Err(Errno::PIPE) } else { Ok(len) }
}

impl Socket {
    pub fn descriptor(&self) -> RawFd {
        self.raw.as_raw_fd()
    }

    pub fn watch(&self, holder: Holder, events: EventFlags) -> Result<()> {
        epoll::modify(&self.epoll, &*self.raw, pack((holder, self.descriptor())), events)
    }

    /// Leaves the set, and gives no event until it [joins](Self::join) again.
    pub fn leave(&self) -> Result<()> {
        epoll::delete(&self.epoll, &*self.raw)
    }

    pub fn join(&self, holder: Holder, events: EventFlags) -> Result<()> {
        epoll::add(&self.epoll, &*self.raw, pack((holder, self.descriptor())), events)
    }

    pub fn accept(&self) -> Result<RawSocket> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Unshared::open(|| net::accept_with(&*self.raw, flags).map(Into::into))
    }

    /// Sends a few bytes, for which there must be room.
    pub fn send_all(&self, bytes: &[u8]) -> Result<()> {
        let sent = net::send(&*self.raw, bytes, SendFlags::NOSIGNAL)?;
        if sent == bytes.len() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    /// `file` goes with the first byte.
    #[inline]
    pub fn send(&self, parts: &[IoSlice<'_>], file: Option<BorrowedFd<'_>>) -> Result<usize> {
        // Joining short parts costs less than having the kernel read their list.
        if let (None, len @ ..=SHORT) = (file, parts.iter().map(|part| part.len()).sum()) {
            let mut joined = [0; SHORT];
            let _ = joined.as_mut_slice().write_vectored(parts);
            return net::send(&*self.raw, &joined[..len], SendFlags::NOSIGNAL);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(&*self.raw, parts, &mut control, SendFlags::NOSIGNAL)
    }

    /// Sends a file's pages with no copy. They must never change, since the kernel reads them later.
    pub fn send_pages(&self, file: BorrowedFd<'_>, mut offset: u64, len: usize) -> Result<usize> {
        // This call takes no flags, so SIGPIPE is held back for its length and then thrown away.
        // SAFETY: the sets are plain data, and the thread gets its own mask back.
        unsafe {
            let (mut pipe, mut earlier) = (mem::zeroed(), mem::zeroed());
            libc::sigaddset(&mut pipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut earlier);
            // One that the program itself has held back is its own.
            let mut pending = mem::zeroed();
            let is_awaited = libc::sigismember(&earlier, libc::SIGPIPE) == 1
                && libc::sigpending(&mut pending) == 0
                && libc::sigismember(&pending, libc::SIGPIPE) == 1;
            let sent = rustix::fs::sendfile(self.raw.as_fd(), file, Some(&mut offset), len);
            if !is_awaited && sent != Ok(len) && sent != Err(Errno::AGAIN) {
                libc::sigtimedwait(&pipe, ptr::null_mut(), &mem::zeroed());
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, ptr::null_mut());
            sent
        }
    }

    #[inline]
    pub fn receive(&self, room: &mut [u8]) -> Result<usize> {
        unless_ended(net::recv(&*self.raw, room, RecvFlags::empty())?.0)
    }

    pub fn receive_parts(&self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let mut none = RecvAncillaryBuffer::default();
        unless_ended(net::recvmsg(&*self.raw, parts, &mut none, RecvFlags::empty())?.bytes)
    }

    /// Also says whether a file was sent with the bytes, and gives it if this process had room.
    pub fn receive_with_file(&self, room: &mut [u8]) -> Result<(usize, Option<Option<OwnedFd>>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, parts) =
            (RecvAncillaryBuffer::new(&mut space), &mut [IoSliceMut::new(room)]);
        let received = net::recvmsg(&*self.raw, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let was_sent = file.is_some() || received.flags.contains(ReturnFlags::CTRUNC);
        Ok((unless_ended(received.bytes)?, was_sent.then_some(file)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing alone would leave it in the set while a child that is being spawned has a copy.
        if self.raw.is_open() {
            let _ = self.leave();
        }
    }
}

/// A message of `N` bytes, which may come in parts.
pub(super) struct Partial<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Partial<N> {
    pub fn new() -> Self {
        Self { bytes: [0; N], len: 0 }
    }

    /// Takes no byte past the message. `Errno::AGAIN` means that it is not whole yet.
    pub fn receive(&mut self, socket: &Socket) -> Result<&[u8; N]> {
        while self.len < N {
            self.len += socket.receive(&mut self.bytes[self.len..])?;
        }
        Ok(&self.bytes)
    }
}
