//! An all-gather through the launcher's PMIx server, with the client library loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;
use std::{ptr, slice, thread};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{Bootstrap, Gather, Options, absent, failure};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::key::Rank;
use crate::lock;

// These constants and layouts are fixed by the PMIx standard's ABI.
const LIBRARY: &str = "libpmix.so.2";
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *mut u8,
    len: usize,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// How long a rank that timed out waits for each other rank's value, to find the one that is missing.
const INQUIRY: Duration = Duration::from_secs(2);

/// One per process, until it exits. MPI shares the library, which counts its users but does not
/// reliably start again once the last has left.
static CLIENT: OnceLock<Result<Client>> = OnceLock::new();

struct Client {
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    me: Proc,
    process: u32,
    /// Each round has a key of its own, since clients cache what they get.
    rounds: AtomicU32,
    /// A call that never returned is still inside the library.
    stuck: AtomicBool,
    /// Whether an `open` has a [`Turn`].
    busy: Mutex<bool>,
    freed: Condvar,
}

/// `None` in a forked child of a rank, which is no rank itself, and lacks the library's thread.
pub(super) fn bootstrap() -> Result<Option<Bootstrap<'static>>> {
    if matches!(CLIENT.get(), Some(Ok(client)) if client.process != std::process::id()) {
        return Ok(None);
    }
    let join = || {
        let client = CLIENT.get_or_init(Client::start).as_ref().map_err(Error::clone)?;
        let size = client.get(RANK_WILDCARD, c"pmix.job.size", UINT32)?;
        let ranks = u32::from_ne_bytes(size.try_into().expect("a number has four bytes"));
        Ok(Job { client, ranks, turn: None })
    };
    // A bad setting is for `open` to report, to every rank.
    let timeout = Config::from_env().unwrap_or_default().bootstrap_timeout;
    let job = within(timeout, join)?.unwrap_or_else(|| Err(unanswered(timeout)))?;
    Ok(Some(Bootstrap::with(Rank(job.client.me.rank), job.ranks, job)))
}

fn unanswered(timeout: Duration) -> Error {
    failure(format!("the launcher did not answer within {timeout:?}"))
}

/// `mpirun` takes a client that exits without finalising for a crash.
extern "C" fn finalize() {
    if let Some(Ok(client)) = CLIENT.get()
        && client.process == std::process::id()
        && !client.stuck.load(Relaxed)
    {
        // SAFETY: this pairs with the one `PMIx_Init` of this process.
        unsafe { (client.finalize)(ptr::null(), 0) };
    }
}

impl Client {
    fn start() -> Result<Self> {
        let missing = |error: libloading::Error| {
            failure(format!(
                "the launcher offers PMIx, but its library did not load: {error}; install it \
                 (Debian: libpmix2) or add its directory to LD_LIBRARY_PATH"
            ))
        };
        // SAFETY: loading PMIx has no preconditions. Its plugins look its symbols up globally.
        let library = unsafe { Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL) };
        let library = &*Box::leak(Box::new(library.map_err(missing)?));
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the type is the standard's signature, and the library is never unloaded.
                *unsafe { library.get($name) }.map_err(missing)?
            };
        }
        let init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int =
            function!(b"PMIx_Init");
        let mut client = Self {
            finalize: function!(b"PMIx_Finalize"),
            put: function!(b"PMIx_Put"),
            commit: function!(b"PMIx_Commit"),
            fence: function!(b"PMIx_Fence"),
            get: function!(b"PMIx_Get"),
            error_string: function!(b"PMIx_Error_string"),
            me: Proc { namespace: [0; 256], rank: 0 },
            process: std::process::id(),
            rounds: AtomicU32::new(0),
            stuck: AtomicBool::new(false),
            busy: Mutex::new(false),
            freed: Condvar::new(),
        };
        let variables = || std::env::vars_os().map(|(name, _)| name);
        let before: Vec<_> = variables().collect();
        // SAFETY: `me` is writable, and there are no options.
        let status = unsafe { init(&mut client.me, ptr::null_mut(), 0) };
        // The library passes settings to its own start-up in variables, and leaves them set.
        let added = variables().filter(|name| !before.contains(name));
        for name in added.filter(|name| name.as_encoded_bytes().starts_with(b"PMIX_MCA_")) {
            // SAFETY: removing frees nothing that a reader could hold, unlike the library's adding.
            unsafe { std::env::remove_var(name) };
        }
        client.check("reach the launcher", status)?;
        // SAFETY: the handler lives as long as this code does.
        unsafe { libc::atexit(finalize) };
        Ok(client)
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(failure(format!("cannot {action} through PMIx: {cause}")))
    }

    /// Gives `bytes` to the job, and blocks until every rank has given its own.
    fn share(&self, key: &CStr, bytes: &mut [u8]) -> Result<()> {
        let bytes = Bytes { start: bytes.as_mut_ptr(), len: bytes.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the key and the value are valid for the call, which copies them.
        self.check("publish", unsafe { (self.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the library is initialised.
        self.check("publish", unsafe { (self.commit)() })?;

        let value = Value { kind: BOOL, data: Data { flag: true } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        let name = b"pmix.collect";
        collect.key[..name.len()].copy_from_slice(name);
        let everyone = Proc { rank: RANK_WILDCARD, ..self.me };
        // SAFETY: each pointer is to one element, which outlives the call.
        self.check("wait for the other ranks", unsafe { (self.fence)(&everyone, 1, &collect, 1) })
    }

    /// The bytes of a value of type `kind`. Blocks until `rank` has published it.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<Vec<u8>> {
        let (owner, mut value) = (Proc { rank, ..self.me }, ptr::null_mut());
        // SAFETY: the arguments are valid for the call, and there are no options.
        let status = unsafe { (self.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) };
        self.check(&format!("get {key:?}"), status)?;
        // SAFETY: the value is null or ours, its type says which field is set, and the library
        // took both it and its bytes from `malloc`.
        let bytes = unsafe {
            let bytes = value.as_ref().filter(|value| value.kind == kind).map(|value| match kind {
                UINT32 => value.data.number.to_ne_bytes().to_vec(),
                _ if value.data.bytes.start.is_null() => Vec::new(),
                _ => {
                    let Bytes { start, len } = value.data.bytes;
                    let copy = slice::from_raw_parts(start, len).to_vec();
                    libc::free(start.cast());
                    copy
                }
            });
            libc::free(value.cast());
            bytes
        };
        bytes.ok_or_else(|| failure(format!("PMIx gave {key:?} with an unexpected type")))
    }
}

/// Runs `work` on a thread that is left behind if it takes too long, since servers differ in
/// whether they honour PMIx's own time limits.
fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Option<T>> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("bt-pmix".into());
    thread
        .spawn(move || sender.send(work()))
        .map_err(|error| Error::os("start a thread", error))?;
    Ok(receiver.recv_timeout(limit).ok())
}

/// The use of PMIx for all the rounds of one `open`. An interrupted `open` cannot leave its fence,
/// and a retry beside it would be taken for its next round.
struct Turn(&'static Client);

impl Turn {
    fn take(client: &'static Client, timeout: Duration) -> Result<Self> {
        let waited = client.freed.wait_timeout_while(lock(&client.busy), timeout, |busy| *busy);
        let (mut busy, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if std::mem::replace(&mut *busy, true) {
            return Err(failure("an earlier `open` of this process still waits for other ranks"));
        }
        Ok(Self(client))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *lock(&self.0.busy) = false;
        self.0.freed.notify_one();
    }
}

struct Job {
    client: &'static Client,
    ranks: u32,
    turn: Option<Turn>,
}

impl Job {
    /// The lowest rank whose value does not come. Each has the whole time, so that a long list
    /// does not put the blame on whichever rank was being asked about when time ran out.
    fn first_missing(&self, key: &CStr) -> Option<u32> {
        let client = self.client;
        for rank in (0..self.ranks).filter(|&rank| rank != client.me.rank) {
            let key = key.to_owned();
            if within(INQUIRY, move || client.get(rank, &key, BYTE_OBJECT).is_ok()).ok()?
                != Some(true)
            {
                return Some(rank);
            }
        }
        None
    }
}

impl Gather for Job {
    fn gather(&mut self, mine: &[u8], timeout: Duration, _: &Options) -> Result<Vec<Vec<u8>>> {
        let Self { client, ranks, .. } = *self;
        if self.turn.is_none() {
            self.turn = Some(Turn::take(client, timeout)?);
        }
        if client.stuck.load(Relaxed) {
            return Err(failure("an earlier exchange through PMIx never finished"));
        }
        let round = client.rounds.fetch_add(1, Relaxed);
        let key = CString::new(format!("batch-transport.{round}")).expect("has no NUL");
        let (name, mut mine) = (key.clone(), mine.to_vec());
        let gather = move || {
            client.share(&name, &mut mine)?;
            let get = |rank| client.get(rank, &name, BYTE_OBJECT);
            (0..ranks).map(|rank| get(rank).map_err(|error| error.with_peer(Rank(rank)))).collect()
        };
        within(timeout, gather)?.unwrap_or_else(|| {
            client.stuck.store(true, Relaxed);
            Err(match self.first_missing(&key) {
                Some(rank) => absent(&[rank], timeout),
                None => unanswered(timeout),
            })
        })
    }
}
