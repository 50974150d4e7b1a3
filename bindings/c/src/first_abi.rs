//! The symbols of programs whose header passed no sizes. They stand for that header's structs.

use std::ffi::c_void;

use crate::sized::Input;
use crate::*;

const REQUEST: usize = bt_request::FIRST_SIZE;
const META: usize = 24;
const INFO: usize = 48;
const COUNTERS: usize = 96;
const STATS: usize = 392;

type Transport<'a> = Option<&'a bt_transport>;
type Out<'a, T> = Option<&'a mut *mut T>;

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) => $sized:ident($($extra:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> bt_status {
            // SAFETY: the contract is the same, and the program's structs have these sizes.
            unsafe { $sized($($argument,)* $($extra),*) }
        }
    )*};
}

forward! {
    bt_get(t: Transport, request: *const bt_request, out: Out<bt_batch>) => bt_get_sized(REQUEST);
    bt_fetch(t: Transport, request: *const bt_request, out: Out<bt_future>)
        => bt_fetch_sized(REQUEST);
    bt_fetch_many(t: Transport, requests: *const bt_request, count: usize, out: *mut *mut bt_future)
        => bt_fetch_many_sized(REQUEST);
    bt_fetch_into(
        t: Transport, request: *const bt_request, data: *mut c_void, capacity: usize,
        release: bt_release_fn, context: *mut c_void, out: Out<bt_future>
    ) => bt_fetch_into_sized(REQUEST);
    bt_get_ranges(
        t: Transport, request: *const bt_request, ranges: *const bt_range, count: usize,
        out: *mut *mut bt_batch
    ) => bt_get_ranges_sized(REQUEST);
    bt_stream_new(t: Transport, request: *const bt_request, piece_len: usize, out: Out<bt_stream>)
        => bt_stream_new_sized(REQUEST);
    bt_prefetch_new(
        t: Transport, requests: *const bt_request, count: usize, budget: u64, out: Out<bt_prefetch>
    ) => bt_prefetch_new_sized(REQUEST);
    bt_stream_meta(stream: Option<&mut bt_stream>, out: *mut bt_meta) => bt_stream_meta_sized(META);
    bt_transport_info(t: Transport, out: *mut bt_info) => bt_transport_info_sized(INFO);
    bt_transport_stats(t: Transport, out: *mut bt_stats)
        => bt_transport_stats_sized(STATS, COUNTERS);
    bt_peer_stats(t: Transport, rank: u32, out: *mut bt_counters) => bt_peer_stats_sized(COUNTERS);
}

#[repr(C)]
struct FirstMeta([u64; META / 8]);

#[unsafe(no_mangle)]
extern "C" fn bt_batch_meta(batch: Option<&bt_batch>) -> FirstMeta {
    let mut meta = FirstMeta([0; META / 8]);
    // SAFETY: it has that size.
    unsafe { bt_batch_meta_sized(batch, (&raw mut meta).cast(), META) };
    meta
}
