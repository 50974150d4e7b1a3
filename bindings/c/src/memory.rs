//! The program's own memory.

use std::ffi::c_void;
use std::ptr::NonNull;

use batch_transport::limits::MAX_BATCH_LEN;
use batch_transport::{Error, ErrorKind, Result};

use crate::args::{array, pieces, required, room_for};
use crate::callback::Release;

/// One of a list of the caller's buffers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bt_segment {
    /// Its first byte, which may be NULL if it has none.
    pub data: *mut c_void,
    /// How many bytes it has.
    pub len: usize,
}

/// The program's memory, for the length of a call or until it is released.
pub(crate) struct Lent {
    bytes: NonNull<[u8]>,
    release: Option<Release>,
}

// SAFETY: the bytes belong to this value until it is dropped.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl Lent {
    /// # Safety
    /// `data` is null or has `len` bytes, which the program leaves alone until the release. They
    /// must be writable if `as_mut` is used.
    pub unsafe fn new(data: *const c_void, len: usize, release: Release) -> Result<Self> {
        let release = required(release.is_given().then_some(release), "release")?;
        Ok(Self { bytes: array(data.cast(), len, "data")?, release: Some(release) })
    }

    /// Segments with no release function.
    ///
    /// # Safety
    /// `segments` is null or has `count` of them, each as for [`Self::new`] while the result lasts.
    pub unsafe fn list(segments: *const bt_segment, count: usize) -> Result<Vec<Self>> {
        // SAFETY: passed on from the caller.
        let segments = unsafe { pieces(segments, count, "segments") }?;
        let (mut list, mut total) = (room_for(count, "segments")?, 0);
        for (index, &bt_segment { data, len }) in segments.iter().enumerate() {
            let bytes = array(data.cast(), len, "data").map_err(|error| {
                Error::new(error.kind(), format!("in segment {index}, {}", error.message()))
            })?;
            total += len as u64;
            if total > MAX_BATCH_LEN {
                let message = "the segments have more than 4 TiB, the size of the largest batch";
                return Err(Error::new(ErrorKind::Limit, message));
            }
            list.push(Self { bytes, release: None });
        }
        Ok(list)
    }

    /// Segments that are released together, when the vector is dropped.
    ///
    /// # Safety
    /// As for [`Self::list`].
    pub unsafe fn list_until(
        segments: *const bt_segment,
        count: usize,
        release: Release,
    ) -> Result<Vec<Self>> {
        // SAFETY: the first has no bytes, and the caller answers for the others.
        let (mut empty, mut list) =
            unsafe { (Self::new(std::ptr::null(), 0, release)?, Self::list(segments, count)?) };
        match list.last_mut() {
            Some(last) => last.release = empty.release.take(),
            None => list.push(empty),
        }
        Ok(list)
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: promised when it was made.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: promised when it was made.
        unsafe { self.bytes.as_mut() }
    }
}
