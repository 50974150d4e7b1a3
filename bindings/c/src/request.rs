//! Keys and requests.

use std::ffi::{CStr, c_char};

use batch_transport::{Key, Request, Result, Selection, Span};

use crate::args::{array, duration, pieces, room_for, slice};
use crate::sized::Input;
use crate::status::invalid;

/// As the end of a range: the end of the batch.
pub const BT_TO_END: u64 = 0xffff_ffff_ffff_ffff;

/// Option: fetch only `range`. A range past the end is BT_OUT_OF_RANGE.
pub const BT_RANGE: u32 = 1;
/// Option: wait until the key exists at `min_version` or later, and take the newest; 0 waits until
/// it exists. The wait lasts as long as the owner is alive and not shutting down. For the bytes of
/// one iteration, use BT_VERSION.
pub const BT_MIN_VERSION: u32 = 2;
/// Option: accept only `generation`. If it is neither published nor held, give BT_CHANGED.
pub const BT_GENERATION: u32 = 4;
/// Option: give BT_TOO_LARGE, before allocating, rather than fetch more than `max_len` bytes.
pub const BT_MAX_LEN: u32 = 8;
/// Option: give BT_TIMEOUT unless the fetch ends within `deadline` seconds, progress or not.
pub const BT_DEADLINE: u32 = 16;
/// Option: both sides hash the bytes, and a mismatch is BT_BAD_CHECKSUM.
pub const BT_CHECKSUM: u32 = 32;
/// Option: fetch no bytes, only the bt_meta, which has the size.
pub const BT_META_ONLY: u32 = 64;
/// Option: like BT_META_ONLY, and keep the generation readable by BT_GENERATION, even if it is
/// replaced or removed, until the future and its batch are freed.
pub const BT_HOLD: u32 = 128;
/// Option: accept exactly `version`, and wait until it is published. Once the key has gone past it
/// or has been removed, give BT_CHANGED, unless the owner keeps it: see bt_publication.
pub const BT_VERSION: u32 = 256;
/// Option: fetch only `ranges`, one after another in the order given. They may overlap. One past
/// the end is BT_OUT_OF_RANGE.
pub const BT_RANGES: u32 = 512;
/// Option: like BT_RANGES, for the pieces of `strided`.
pub const BT_STRIDED: u32 = 1024;
/// Option: like BT_MAX_LEN for `exact_len`, and fewer bytes are BT_INVALID_INPUT.
pub const BT_EXACT_LEN: u32 = 2048;

/// What an owner publishes a batch under: an integer, or a name of up to 255 bytes. The integer 7
/// and the name "7" are different keys.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bt_key {
    /// Any bytes, or NULL for an integer.
    pub name: *const c_char,
    /// The length of the name, or 0 for an integer.
    pub name_len: usize,
    /// The integer.
    pub number: u64,
}

/// Bytes `start` up to, but not including, `end`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bt_range {
    /// The first byte.
    pub start: u64,
    /// One past the last byte, or BT_TO_END.
    pub end: u64,
}

/// `count` pieces of `length` bytes, such as some of the columns of a matrix.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct bt_stride {
    /// The first byte of the first piece.
    pub start: u64,
    /// The bytes in each piece.
    pub length: u64,
    /// The bytes from the start of one piece to the start of the next.
    pub stride: u64,
    /// How many pieces there are.
    pub count: u64,
}

/// A fetch to be made. With the rest left 0, `owner` and `key` ask for the whole batch as it is
/// now. A later field that is not 0 without its option is an error. So is more than one of
/// BT_RANGE, BT_RANGES and BT_STRIDED, or BT_VERSION with BT_MIN_VERSION.
#[repr(C)]
pub struct bt_request {
    /// The rank that has the batch.
    pub owner: u32,
    /// The batch's key.
    pub key: bt_key,
    /// The options in use, such as BT_RANGE | BT_CHECKSUM.
    pub options: u32,
    /// For BT_RANGE.
    pub range: bt_range,
    /// For BT_MIN_VERSION.
    pub min_version: u64,
    /// For BT_GENERATION.
    pub generation: u64,
    /// For BT_MAX_LEN.
    pub max_len: u64,
    /// For BT_DEADLINE.
    pub deadline: f64,
    /// For BT_VERSION.
    pub version: u64,
    /// For BT_RANGES. None may end at BT_TO_END.
    pub ranges: *const bt_range,
    /// For BT_RANGES: how many there are, up to BT_MAX_PIECES.
    pub range_count: usize,
    /// For BT_STRIDED.
    pub strided: bt_stride,
    /// For BT_EXACT_LEN.
    pub exact_len: u64,
}

// SAFETY: it has only numbers and raw pointers.
unsafe impl Input for bt_request {
    const NAME: &str = "request";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, version);
}

/// An integer key.
#[unsafe(no_mangle)]
pub extern "C" fn bt_key_int(number: u64) -> bt_key {
    bt_key { name: std::ptr::null(), name_len: 0, number }
}

/// A key that points to the string `name`. NULL makes a key that every function refuses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_key_name(name: *const c_char) -> bt_key {
    // SAFETY: the contract covers `name`.
    let name_len = if name.is_null() { 1 } else { unsafe { CStr::from_ptr(name) }.count_bytes() };
    bt_key { name, name_len, number: 0 }
}

impl bt_key {
    /// # Safety
    /// `name` is null, or has `name_len` bytes.
    pub(crate) unsafe fn read(self) -> Result<Key> {
        if self.name.is_null() && self.name_len == 0 {
            return Ok(Key::Int(self.number));
        }
        // SAFETY: passed on from the caller.
        let name = unsafe { slice(self.name.cast::<u8>(), self.name_len, "the key's name") }?;
        let key = Key::from(name);
        key.check().map(|()| key)
    }
}

impl From<bt_range> for Span {
    fn from(range: bt_range) -> Self {
        Self { start: range.start, end: (range.end != BT_TO_END).then_some(range.end) }
    }
}

impl bt_request {
    fn has(&self, option: u32) -> bool {
        self.options & option != 0
    }

    fn check(&self) -> Result<()> {
        if self.options >= BT_EXACT_LEN << 1 {
            return Err(invalid(format!("the request has unknown options: {:#x}", self.options)));
        }
        for (choices, names) in [
            (BT_RANGE | BT_RANGES | BT_STRIDED, "BT_RANGE, BT_RANGES and BT_STRIDED"),
            (BT_VERSION | BT_MIN_VERSION, "BT_VERSION and BT_MIN_VERSION"),
        ] {
            if (self.options & choices).count_ones() > 1 {
                return Err(invalid(format!("the request has more than one of {names}")));
            }
        }
        let fields = [
            (BT_RANGE, "range", self.range.start != 0 || self.range.end != 0),
            (BT_MIN_VERSION, "min_version", self.min_version != 0),
            (BT_GENERATION, "generation", self.generation != 0),
            (BT_MAX_LEN, "max_len", self.max_len != 0),
            (BT_DEADLINE, "deadline", self.deadline != 0.0),
            (BT_VERSION, "version", self.version != 0),
            (BT_RANGES, "ranges", !self.ranges.is_null() || self.range_count != 0),
            (BT_STRIDED, "strided", self.strided != bt_stride::default()),
            (BT_EXACT_LEN, "exact_len", self.exact_len != 0),
        ];
        match fields.iter().find(|&&(option, _, is_set)| is_set && !self.has(option)) {
            None => Ok(()),
            Some((_, name, _)) => Err(invalid(format!(
                "the request's {name} is set, but its options lack BT_{}",
                name.to_uppercase()
            ))),
        }
    }

    /// # Safety
    /// `ranges` is null, or has `range_count` of them.
    unsafe fn selection(&self) -> Result<Selection> {
        if self.has(BT_RANGES) {
            // SAFETY: passed on from the caller.
            let ranges = unsafe { pieces(self.ranges, self.range_count, "ranges") }?;
            match ranges.iter().position(|range| range.end == BT_TO_END) {
                Some(index) => Err(invalid(format!(
                    "range {index} ends at BT_TO_END, which BT_RANGES does not allow"
                ))),
                None => Ok(Selection::ranges(ranges.iter().map(|range| range.start..range.end))),
            }
        } else if self.has(BT_STRIDED) {
            let bt_stride { start, length, stride, count } = self.strided;
            Ok(Selection::strided(start, length, stride, count))
        } else if self.has(BT_RANGE) {
            Ok(Span::from(self.range).into())
        } else {
            Ok(Selection::default())
        }
    }
}

/// # Safety
/// `request` is null, or has `size` bytes whose pointers follow the contract.
pub(crate) unsafe fn read(request: *const bt_request, size: usize) -> Result<Request> {
    // SAFETY: passed on from the caller.
    let (from, mut request) = unsafe {
        let from = bt_request::known_fields(request, size)?;
        bt_request::check_unknown_fields(request, size)?;
        from.check()?;
        let request = Request::new(from.owner, from.key.read()?).select(from.selection()?);
        (from, request)
    };
    let options = &mut request.options;
    options.version = from.has(BT_VERSION).then_some(from.version);
    options.exact_len = from.has(BT_EXACT_LEN).then_some(from.exact_len);
    options.min_version = from.has(BT_MIN_VERSION).then_some(from.min_version);
    options.generation = from.has(BT_GENERATION).then_some(from.generation);
    options.max_len = from.has(BT_MAX_LEN).then_some(from.max_len);
    options.deadline = from.has(BT_DEADLINE).then_some(duration(from.deadline, "deadline")?);
    options.checksum = from.has(BT_CHECKSUM);
    options.hold = from.has(BT_HOLD);
    Ok(if from.has(BT_META_ONLY | BT_HOLD) { request.meta_only() } else { request })
}

/// # Safety
/// `requests` is null or has `count` requests, each as for [`read`].
pub(crate) unsafe fn read_all(
    requests: *const bt_request,
    count: usize,
    size: usize,
) -> Result<Vec<Request>> {
    array(requests, count, "requests")?;
    let mut all = room_for(count, "requests")?;
    for index in 0..count {
        // SAFETY: passed on from the caller.
        all.push(unsafe { read(requests.byte_add(index * size), size) }?);
    }
    Ok(all)
}
