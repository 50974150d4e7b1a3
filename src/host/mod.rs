//! The NIC for processes on one host. It needs no libfabric.
//!
//! Packets travel over abstract Unix sockets, and a batch that has a sealed memfd travels as its
//! descriptor. Other batches are copied through the socket, by reads that the owner serves.

mod connection;
mod regions;
mod socket;

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use self::connection::{Connection, HELLO, TURN};
use self::regions::Regions;
use self::socket::{Name, Reserve};
use crate::error::{Error, Result};
use crate::limits::MAX_CHUNK_LEN;
use crate::memory::{Chunk, Registrar, Remote};
use crate::nic::{
    AfterLapse, Event, Handle, Nic, PACKET_OVERHEAD, Packet, ReadId, Refusal, Sharing, Sleep,
    Traits,
};

const INLINE: usize = 64 << 10;
/// Links that one poll serves. epoll gives the others their turn next.
const EVENTS: usize = 16;
/// Accepted connections that have yet to say hello.
const MAX_STRANGERS: usize = 64;
const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// How long the listener rests when there is no descriptor to accept with.
const REST: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How many polls in a row skip the system call while there is no connection.
const SKIPS: u8 = 15;

/// What an epoll event is about: one of the two below, or a connection. Never reused.
type Id = u64;
const LISTENER: Id = 0;
const TIMER: Id = 1;

/// A peer that is inserted, connected, or both.
struct KnownName {
    name: Name,
    insertions: usize,
    /// The connection that we send on. Two peers that connect at once each send on their own.
    route: Option<Id>,
}

struct Watched {
    connection: Connection,
    /// Whether this side connected.
    ours: bool,
    awaits_room: bool,
    /// The last poll that found it readable.
    readable_at: u64,
}

impl Watched {
    /// Watches for room in the socket only while there is something to send.
    fn rewatch(&mut self, epoll: &OwnedFd, id: Id) {
        let output = self.connection.has_output();
        let flags = if output { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if output != self.awaits_room
            && epoll::modify(epoll, &self.connection.socket, EventData::new_u64(id), flags).is_ok()
        {
            self.awaits_room = output;
        }
    }
}

struct HostNic {
    traits: Traits,
    name: Name,
    // Declared before the connections, so that a peer that sees one close is refused when it reconnects.
    listener: OwnedFd,
    epoll: OwnedFd,
    timer: OwnedFd,
    reserve: Reserve,
    regions: Regions,
    peers: FxHashMap<Handle, KnownName>,
    connections: FxHashMap<Id, Watched>,
    strangers: VecDeque<Id>,
    last_id: Id,
    polls: u64,
    skips: u8,
    buffer: Box<[u8]>,
}

/// Starts listening under a new random name.
pub(crate) fn open() -> Result<Box<dyn Nic>> {
    let nic = HostNic::new(Name(crate::random()?));
    Ok(Box::new(
        nic.map_err(|error| Error::os("listen on a Unix socket for ranks on this host", error))?,
    ))
}

/// Why this process may not use the NIC called `name`.
pub(crate) enum Barred {
    /// Nothing listens there: it has closed, or is not on this host after all.
    Absent,
    Refused(String),
}

/// Connects and hangs up, which shows whether a sandbox or another user id is in the way. Trouble
/// that may pass, such as a lack of descriptors, does not count.
pub(crate) fn probe(name: &[u8]) -> Result<(), Barred> {
    let Ok(name) = name.try_into().map(Name) else { return Ok(()) };
    let Ok(socket) = socket::create() else { return Ok(()) };
    match socket::connect(&socket, &name).map(|()| socket::admit(&socket)) {
        Err(Errno::CONNREFUSED) => Err(Barred::Absent),
        Err(error @ (Errno::ACCESS | Errno::PERM)) => {
            Err(Barred::Refused(format!("this process may not connect to its socket: {error}")))
        }
        Ok(Err(Errno::ACCESS)) => {
            Err(Barred::Refused("outside their containers, the two run as different users".into()))
        }
        _ => Ok(()),
    }
}

impl HostNic {
    fn new(name: Name) -> Result<Self, Errno> {
        let mut nic = Self {
            traits: Traits {
                provider: "host".into(),
                device: "unix".into(),
                inline: INLINE,
                lends_past: usize::MAX,
                chunk: 1 << 20,
                max_read: MAX_CHUNK_LEN,
                window: 3..=3,
                max_reads: 1024,
                reads_need_polling: false,
                has_equal_rails: false,
                after_lapse: AfterLapse::Free,
                sharing: Sharing::Files,
                has_ports: false,
            },
            name,
            listener: socket::listen(&name)?,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            reserve: Reserve::default(),
            regions: Regions::default(),
            peers: FxHashMap::default(),
            connections: FxHashMap::default(),
            strangers: VecDeque::new(),
            last_id: TIMER,
            polls: 0,
            skips: 0,
            buffer: vec![0; INLINE + PACKET_OVERHEAD].into(),
        };
        nic.reserve.refill();
        epoll::add(&nic.epoll, &nic.listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        epoll::add(&nic.epoll, &nic.timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        Ok(nic)
    }

    fn watch(&mut self, socket: OwnedFd, peer: Option<Name>) -> Result<Id, Errno> {
        self.last_id += 1;
        epoll::add(&self.epoll, &socket, EventData::new_u64(self.last_id), EventFlags::IN)?;
        let connection = Connection::new(socket, peer);
        let watched =
            Watched { connection, ours: peer.is_some(), awaits_room: false, readable_at: 0 };
        self.connections.insert(self.last_id, watched);
        Ok(self.last_id)
    }

    fn unwatch(&mut self, id: Id) -> Option<Connection> {
        let connection = self.connections.remove(&id)?.connection;
        // Closing alone would leave it in the set while a forked child has a copy.
        let _ = epoll::delete(&self.epoll, &connection.socket);
        self.strangers.retain(|&stranger| stranger != id);
        Some(connection)
    }

    /// The entry for `name`, unless another name has its handle.
    fn peer(&mut self, name: Name) -> Option<&mut KnownName> {
        let new = KnownName { name, insertions: 0, route: None };
        Some(self.peers.entry(name.handle()).or_insert(new)).filter(|peer| peer.name == name)
    }

    fn connect(&mut self, name: Name) -> Result<Id, Errno> {
        let socket = self.reserve.open(socket::create)?;
        socket::connect(&socket, &name)?;
        socket::admit(&socket)?;
        socket::send(&socket, HELLO, [self.name.0, name.0].as_flattened(), None)?;
        self.watch(socket, Some(name))
    }

    /// Runs `post` on the connection to a peer, which is opened if there is none.
    fn post(
        &mut self,
        handle: Handle,
        post: impl FnOnce(&mut Connection) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let &KnownName { name, route, .. } = self.peers.get(&handle).ok_or(Refusal::Gone)?;
        let id = match route {
            Some(id) => id,
            None => {
                let id = self.connect(name).map_err(refusal)?;
                self.peers.entry(handle).and_modify(|peer| peer.route = Some(id));
                id
            }
        };
        let watched = self.connections.get_mut(&id).ok_or(Refusal::Unconnected)?;
        let posted = post(&mut watched.connection);
        watched.rewatch(&self.epoll, id);
        posted
    }

    fn accept(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<(), Errno> {
        let socket = match self.reserve.open(|| socket::accept(&self.listener)) {
            Ok(socket) => socket,
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(()),
            Err(error) => {
                crate::log_later!(Debug, "a rank on this host must wait to be accepted: {error}");
                return self.listen(false);
            }
        };
        match socket::admit(&socket).and_then(|()| self.watch(socket, None)) {
            Ok(id) => {
                self.strangers.push_back(id);
                self.serve(id, true, sink);
                if self.strangers.len() > MAX_STRANGERS {
                    self.unwatch(self.strangers[0]);
                }
            }
            Err(error) => crate::log_later!(Debug, "refused a connection on this host: {error}"),
        }
        Ok(())
    }

    /// Watches the listener, or rests it until the timer fires.
    fn listen(&self, on: bool) -> Result<(), Errno> {
        let (flags, it_value) =
            if on { (EventFlags::IN, NOW) } else { (EventFlags::empty(), REST) };
        let timer = Itimerspec { it_interval: NOW, it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &timer)?;
        epoll::modify(&self.epoll, &self.listener, EventData::new_u64(LISTENER), flags)
    }

    fn serve(&mut self, id: Id, readable: bool, sink: &mut dyn FnMut(Event<'_>)) {
        let Some(watched) = self.connections.get_mut(&id) else { return };
        let (was_known, connection) = (watched.connection.peer.is_some(), &mut watched.connection);
        let mut result = Ok(());
        if readable {
            // A lone frame is the common case, and looking for a second would delay its answer.
            let busy = mem::replace(&mut watched.readable_at, self.polls) + 1 == self.polls;
            let frames = if busy || connection.is_reading() { TURN } else { 1 };
            result = (0..frames)
                .try_for_each(|_| connection.receive(&self.name, &mut self.buffer, sink));
        }
        // A reset is reported ahead of the peer's last frames, and the end comes after them.
        if let Ok(()) | Err(Errno::AGAIN | Errno::CONNRESET) = result {
            result = connection.flush(&self.regions);
        }
        let greeted = connection.peer.filter(|_| !was_known);
        watched.rewatch(&self.epoll, id);
        if let Some(name) = greeted {
            self.strangers.retain(|&stranger| stranger != id);
            self.peer(name).map(|peer| peer.route.get_or_insert(id));
        }
        if let Err(error) = result {
            self.close(id, error, sink);
        }
    }

    fn close(&mut self, id: Id, error: Errno, sink: &mut dyn FnMut(Event<'_>)) {
        let Some(mut connection) = self.unwatch(id) else { return };
        let cause = match error {
            Errno::PIPE => "it closed its connection on this host".into(),
            _ => format!("its connection on this host failed: {error}"),
        };
        if let Some(handle) = connection.peer.map(|name| name.handle())
            && let Some(peer) = self.peers.get_mut(&handle)
            && peer.route.take_if(|route| *route == id).is_some()
        {
            match peer.insertions {
                0 => drop(self.peers.remove(&handle)),
                _ => sink(Event::Broken { peer: handle, cause: cause.clone() }),
            }
        }
        connection.fail_reads(&cause, sink);
        drop(connection);
        self.reserve.refill();
    }
}

fn refusal(error: Errno) -> Refusal {
    let fix = match error {
        Errno::CONNREFUSED => return Refusal::Gone,
        // The listener's backlog is full, or it closed the connection at once.
        Errno::AGAIN | Errno::PIPE | Errno::CONNRESET => return Refusal::Unconnected,
        Errno::ACCESS => "; ranks that share pages must run as one user",
        Errno::MFILE => "; raise `ulimit -n`",
        _ => "",
    };
    Refusal::Failed(format!("cannot connect on this host: {error}{fix}"))
}

impl Nic for HostNic {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn name(&self) -> &[u8] {
        &self.name.0
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        Some(Arc::new(self.regions.clone()))
    }

    fn insert(&mut self, name: &[u8]) -> Result<Handle> {
        let peer = name.try_into().ok().and_then(|name| self.peer(Name(name)));
        let peer = peer.ok_or_else(|| Error::invalid("the address has a damaged socket name"))?;
        peer.insertions += 1;
        Ok(peer.name.handle())
    }

    fn remove(&mut self, handle: Handle) {
        let Some(peer) = self.peers.get_mut(&handle) else { return };
        peer.insertions = peer.insertions.saturating_sub(1);
        // A connection that the peer opened, or that is in use, stays until the peer closes it.
        let stays = |id| {
            let Watched { connection, ours, .. } = &self.connections[&id];
            !ours || connection.has_output() || connection.is_reading()
        };
        if peer.insertions == 0 && !peer.route.is_some_and(stays) {
            self.peers.remove(&handle).and_then(|peer| self.unwatch(peer.route?));
        }
    }

    fn send(&mut self, peer: Handle, packet: &mut Packet) -> Result<(), Refusal> {
        self.post(peer, |connection| connection.send(packet))
    }

    fn read(
        &mut self,
        peer: Handle,
        source: Remote,
        chunk: Chunk,
        id: ReadId,
    ) -> Result<(), Refusal> {
        self.post(peer, |connection| connection.read(source, chunk, id))
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let failed = |error| Error::os("poll the sockets of this host", error);
        if self.connections.is_empty() && self.skips > 0 {
            self.skips -= 1;
            return Ok(false);
        }
        (self.polls, self.skips) = (self.polls + 1, SKIPS);
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let ready = match epoll::wait(&self.epoll, &mut events, Some(&NOW)) {
            Err(Errno::INTR) => return Ok(false),
            result => result.map_err(failed)?.0,
        };
        for &epoll::Event { flags, data, .. } in &*ready {
            match data.u64() {
                LISTENER => self.accept(sink).map_err(failed)?,
                TIMER => self.listen(true).map_err(failed)?,
                id => self.serve(id, flags != EventFlags::OUT, sink),
            }
        }
        Ok(!ready.is_empty())
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Sleep {
        self.skips = 0;
        descriptors.push(self.epoll.as_raw_fd());
        Sleep::UntilReadable
    }

    fn unsent_bytes(&self, peer: Handle) -> usize {
        let watched = self.peers.get(&peer).and_then(|peer| self.connections.get(&peer.route?));
        watched.map_or(0, |watched| watched.connection.queued_bytes())
    }

    fn is_sending(&self) -> bool {
        self.connections.values().any(|watched| watched.connection.has_queued())
    }
}

#[cfg(test)]
mod tests;
