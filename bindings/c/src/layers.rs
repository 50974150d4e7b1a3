//! Ranges, streams, prefetch and placement.

use std::ffi::{c_int, c_void};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Bound;
use std::sync::{PoisonError, RwLock};

use batch_transport::{Placement, Prefetch, Span, Stream};

use crate::args::{array, duration, handles, required, slice};
use crate::batch::{bt_batch, bt_meta};
use crate::fork::between_forks;
use crate::request::{bt_key, bt_range, bt_request, read, read_all};
use crate::sized::put_sized;
use crate::status::bt_status::{BT_END, BT_OK, BT_PENDING};
use crate::status::{bt_status, free, from_io, give, give_or, guard, invalid, put};
use crate::transport::{User, bt_transport, inner};

/// bt_stream_seek: from the stream's first byte. The three have the values of <stdio.h>.
pub const BT_SEEK_SET: c_int = 0;
/// bt_stream_seek: from the next byte that would be read.
pub const BT_SEEK_CUR: c_int = 1;
/// bt_stream_seek: from the stream's end.
pub const BT_SEEK_END: c_int = 2;

/// One generation of a batch, as a file in fixed memory. After an error, every call repeats it.
pub struct bt_stream(Stream, #[expect(dead_code, reason = "held for its destructor")] User);

/// Many batches in order, with the next ones in flight under a budget of bytes.
pub struct bt_prefetch(Prefetch, #[expect(dead_code, reason = "held for its destructor")] User);

/// Finds a key's owner: from a table, else from a hash that is the same on every platform and in
/// every release. Each rank builds its own, with the same entries.
pub struct bt_placement {
    table: RwLock<Placement>,
    ranks: u32,
}

impl bt_placement {
    fn read<R>(&self, read: impl FnOnce(&Placement) -> R) -> R {
        between_forks(|| read(&self.table.read().unwrap_or_else(PoisonError::into_inner)))
    }

    fn write<R>(&self, write: impl FnOnce(&mut Placement) -> R) -> R {
        between_forks(|| write(&mut self.table.write().unwrap_or_else(PoisonError::into_inner)))
    }
}

/// Fetches `count` ranges, all from one generation, in place of the request's own selection. It
/// blocks, and fills the array `out` with a batch for each. BT_RANGES gives them as one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_get_ranges_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    ranges: *const bt_range,
    count: usize,
    out: *mut *mut bt_batch,
    request_size: usize,
) -> bt_status {
    guard(|| {
        // SAFETY: the contract covers the request and both arrays.
        let (out, request, ranges) = unsafe {
            (handles(out, count)?, read(request, request_size)?, slice(ranges, count, "ranges")?)
        };
        let ranges = ranges.iter().map(|&range| {
            let Span { start, end } = range.into();
            (Bound::Included(start), end.map_or(Bound::Unbounded, Bound::Excluded))
        });
        let parts = inner(transport)?.fetch_ranges(request, ranges).wait()?;
        for (out, part) in out.iter_mut().zip(parts) {
            *out = Box::into_raw(Box::new(bt_batch(part)));
        }
        Ok(())
    })
}

/// Starts streaming a batch, or the request's selection of it. It keeps four pieces of
/// `piece_len` bytes ahead of the consumer; 0 means 4 MiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_stream_new_sized(
    transport: Option<&bt_transport>,
    request: *const bt_request,
    piece_len: usize,
    out: Option<&mut *mut bt_stream>,
    request_size: usize,
) -> bt_status {
    give(out, || {
        // SAFETY: the contract covers `request`.
        let (transport, request) =
            (required(transport, "transport")?, unsafe { read(request, request_size) }?);
        let stream = match piece_len {
            0 => transport.inner.stream(request),
            _ => transport.inner.stream_with(request, piece_len),
        };
        Ok(bt_stream(stream, transport.keep_running()))
    })
}

/// Gives what the owner says about the batch. It blocks until the first piece has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_stream_meta_sized(
    stream: Option<&mut bt_stream>,
    out: *mut bt_meta,
    meta_size: usize,
) -> bt_status {
    // SAFETY: the contract covers `out`.
    unsafe { put_sized(out, meta_size, || required(stream, "stream")?.0.meta().map(bt_meta::from)) }
}

/// Gives how many bytes the stream has from start to end. It blocks as bt_stream_meta does.
#[unsafe(no_mangle)]
pub extern "C" fn bt_stream_len(
    stream: Option<&mut bt_stream>,
    out: Option<&mut u64>,
) -> bt_status {
    put(out, || required(stream, "stream")?.0.total_len())
}

/// Blocks for at most `timeout`. Gives the next piece with no copy, BT_PENDING, BT_END or an error.
#[unsafe(no_mangle)]
pub extern "C" fn bt_stream_next(
    stream: Option<&mut bt_stream>,
    timeout: f64,
    out: Option<&mut *mut bt_batch>,
) -> bt_status {
    give_or(out, || {
        let stream = &mut required(stream, "stream")?.0;
        if !stream.wait_timeout(duration(timeout, "timeout")?) {
            return Ok(Err(BT_PENDING));
        }
        Ok(stream.next_piece()?.map(bt_batch).ok_or(BT_END))
    })
}

/// Blocks until it has copied the next `capacity` bytes to `data`, or all that are left. `len` is
/// told how many, even on an error. It returns BT_END if there were none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_stream_read(
    stream: Option<&mut bt_stream>,
    data: *mut c_void,
    capacity: usize,
    len: Option<&mut usize>,
) -> bt_status {
    guard(|| {
        let len = required(len, "len")?;
        *len = 0;
        let stream = &mut required(stream, "stream")?.0;
        // SAFETY: the contract covers `data`.
        let room = unsafe { array(data.cast::<u8>(), capacity, "data")?.as_mut() };
        while *len < capacity {
            match stream.read(&mut room[*len..]).map_err(from_io)? {
                0 if *len == 0 => return Ok(BT_END),
                0 => break,
                more => *len += more,
            }
        }
        Ok(BT_OK)
    })
}

/// Moves to `offset` bytes from `whence`, and tells `position`, unless NULL, how far that is from
/// the stream's start. A position past the end reads nothing, and one before the start is
/// BT_INVALID_INPUT. It blocks until the stream's first piece has arrived.
///
/// The owner then keeps the generation until the stream is freed. Without a seek, it does so only
/// until the last piece is taken, so a first seek after that may lead to BT_CHANGED. An offset of 0
/// from BT_SEEK_CUR only gives the position.
#[unsafe(no_mangle)]
pub extern "C" fn bt_stream_seek(
    stream: Option<&mut bt_stream>,
    offset: i64,
    whence: c_int,
    position: Option<&mut u64>,
) -> bt_status {
    guard(|| {
        let stream = &mut required(stream, "stream")?.0;
        let before_start = |_| invalid("a stream cannot seek to before its start");
        let to = match whence {
            BT_SEEK_SET => SeekFrom::Start(offset.try_into().map_err(before_start)?),
            BT_SEEK_CUR => SeekFrom::Current(offset),
            BT_SEEK_END => SeekFrom::End(offset),
            _ => return Err(invalid(format!("whence is {whence}, which is no BT_SEEK_* value"))),
        };
        let reached = stream.seek(to).map_err(from_io)?;
        if let Some(position) = position {
            *position = reached;
        }
        Ok(())
    })
}

/// Frees the stream, and cancels the rest. After bt_close, it may wait as that does.
#[unsafe(no_mangle)]
pub extern "C" fn bt_stream_free(stream: Option<Box<bt_stream>>) {
    free(stream);
}

/// Starts fetching `count` requests in order, as far ahead as `budget` bytes allow. The budget
/// counts a batch until its handle is freed. A batch larger than the budget goes alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_prefetch_new_sized(
    transport: Option<&bt_transport>,
    requests: *const bt_request,
    count: usize,
    budget: u64,
    out: Option<&mut *mut bt_prefetch>,
    request_size: usize,
) -> bt_status {
    give(out, || {
        let transport = required(transport, "transport")?;
        // SAFETY: the contract covers `requests`.
        let requests = unsafe { read_all(requests, count, request_size) }?;
        Ok(bt_prefetch(transport.inner.prefetch(requests, budget), transport.keep_running()))
    })
}

/// Blocks for at most `timeout`. Gives the next batch, BT_PENDING or BT_END. A request that
/// failed gives its error in its place, and the rest go on.
#[unsafe(no_mangle)]
pub extern "C" fn bt_prefetch_next(
    prefetch: Option<&mut bt_prefetch>,
    timeout: f64,
    out: Option<&mut *mut bt_batch>,
) -> bt_status {
    give_or(out, || {
        let prefetch = &mut required(prefetch, "prefetch")?.0;
        if !prefetch.wait_timeout(duration(timeout, "timeout")?) {
            return Ok(Err(BT_PENDING));
        }
        Ok(prefetch.next().transpose()?.map(bt_batch).ok_or(BT_END))
    })
}

/// Frees the prefetch, and cancels the rest. After bt_close, it may wait as that does.
#[unsafe(no_mangle)]
pub extern "C" fn bt_prefetch_free(prefetch: Option<Box<bt_prefetch>>) {
    free(prefetch);
}

/// Gives a placement that hashes every key over `ranks` ranks.
#[unsafe(no_mangle)]
pub extern "C" fn bt_placement_new(ranks: u32, out: Option<&mut *mut bt_placement>) -> bt_status {
    give(out, || Ok(bt_placement { table: Placement::new(ranks)?.into(), ranks }))
}

/// Enters `owner` in the table for `key`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_placement_assign(
    placement: Option<&bt_placement>,
    key: bt_key,
    owner: u32,
) -> bt_status {
    guard(|| {
        let placement @ bt_placement { ranks, .. } = required(placement, "placement")?;
        // SAFETY: the contract covers `key`.
        let key = unsafe { key.read() }?;
        if owner >= *ranks {
            let message = format!("its owner, {owner}, is not in a job of {ranks} ranks");
            return Err(invalid(message).with_key(key));
        }
        placement.write(|table| table.assign(key, owner));
        Ok(())
    })
}

/// Gives the rank that publishes `key`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_placement_owner(
    placement: Option<&bt_placement>,
    key: bt_key,
    out: Option<&mut u32>,
) -> bt_status {
    put(out, || {
        // SAFETY: the contract covers `key`.
        let (placement, key) = (required(placement, "placement")?, unsafe { key.read() }?);
        Ok(placement.read(|table| table.owner(key)).0)
    })
}

/// Empties the table, so that every key is hashed again.
#[unsafe(no_mangle)]
pub extern "C" fn bt_placement_clear(placement: Option<&bt_placement>) -> bt_status {
    guard(|| required(placement, "placement").map(|placement| placement.write(Placement::clear)))
}

/// Frees the placement.
#[unsafe(no_mangle)]
pub extern "C" fn bt_placement_free(placement: Option<Box<bt_placement>>) {
    free(placement);
}
