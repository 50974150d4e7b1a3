//! The list of a rank's unfinished work.

use std::ffi::{c_char, c_int};
use std::ptr;

use batch_transport::{Key, Pending, PendingKind};

use crate::args::c_string;
use crate::keys::to_c;
use crate::request::bt_key;
use crate::status::{bt_status, field, free, give};
use crate::transport::{bt_transport, inner};

/// Pending work: a fetch of this rank's.
pub const BT_PENDING_FETCH: c_int = 1;
/// Pending work: a barrier that this rank has entered.
pub const BT_PENDING_BARRIER: c_int = 2;
/// Pending work: this rank's bt_shutdown.
pub const BT_PENDING_SHUTDOWN: c_int = 3;
/// Pending work: a peer's fetch from this rank.
pub const BT_PENDING_REQUEST: c_int = 4;

/// One unfinished piece of work. A barrier or a shutdown has one for each rank that it waits for
/// directly. Only the library makes these, and it may add fields at the end.
#[repr(C)]
pub struct bt_pending {
    /// BT_PENDING_FETCH, and so on.
    pub kind: c_int,
    /// The owner of a fetch, the rank that made a request, or the rank that is waited for.
    pub peer: u32,
    /// The key of a fetch or a request.
    pub key: bt_key,
    /// Whether `version` is set.
    pub has_version: bool,
    /// The version or min_version that is wanted, or the number of a barrier, from 1.
    pub version: u64,
    /// What it waits for, in words that may change between releases.
    pub state: *const c_char,
    /// Seconds since it began.
    pub age: f64,
    /// The bytes that a fetch's finished reads have brought.
    pub bytes: u64,
    /// The bytes that it moves in all, while they are being read, or else 0.
    pub len: u64,
    /// All of this in one line.
    pub text: *const c_char,
}

/// What was unfinished at one moment. It may outlive its transport.
pub struct bt_pending_list {
    all: Vec<bt_pending>,
    /// What those point to.
    _texts: Vec<Vec<u8>>,
}

fn convert(pending: &Pending, texts: &mut Vec<Vec<u8>>) -> bt_pending {
    let [state, text] = [&pending.state, &pending.to_string()].map(|text| {
        texts.push(c_string(text).into_bytes_with_nul());
        texts[texts.len() - 1].as_ptr().cast()
    });
    bt_pending {
        kind: match pending.kind {
            PendingKind::Fetch => BT_PENDING_FETCH,
            PendingKind::Barrier => BT_PENDING_BARRIER,
            PendingKind::Shutdown => BT_PENDING_SHUTDOWN,
            _ => BT_PENDING_REQUEST,
        },
        peer: pending.peer.0,
        key: to_c(pending.key.as_ref().unwrap_or(&Key::Int(0)), texts),
        has_version: pending.version.is_some(),
        version: pending.version.unwrap_or(0),
        state,
        age: pending.age.as_secs_f64(),
        bytes: pending.bytes,
        len: pending.len.unwrap_or(0),
        text,
    }
}

/// Gives this rank's unfinished barriers, shutdown and fetches, each oldest first, and then its
/// peers' requests to it.
#[unsafe(no_mangle)]
pub extern "C" fn bt_transport_pending(
    transport: Option<&bt_transport>,
    out: Option<&mut *mut bt_pending_list>,
) -> bt_status {
    give(out, || {
        let mut texts = Vec::new();
        let all = inner(transport)?.pending().iter().map(|it| convert(it, &mut texts)).collect();
        Ok(bt_pending_list { all, _texts: texts })
    })
}

/// The entry at `index`, valid until the list is freed. NULL past the end, and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_pending_list_at(
    list: Option<&bt_pending_list>,
    index: usize,
) -> *const bt_pending {
    field(list, ptr::null(), |list| list.all.get(index).map_or(ptr::null(), ptr::from_ref))
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn bt_pending_list_free(list: Option<Box<bt_pending_list>>) {
    free(list);
}
