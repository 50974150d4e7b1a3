//! The stated limits. Input past one is refused with [`Limit`](crate::ErrorKind::Limit), and a
//! setting with [`InvalidInput`](crate::ErrorKind::InvalidInput).

/// The longest name that a key may have, in bytes.
pub const MAX_KEY_LEN: usize = 255;

/// The largest batch: 4 TiB.
pub const MAX_BATCH_LEN: u64 = 1 << 42;

/// The longest single read: 1 GiB.
pub const MAX_CHUNK_LEN: u64 = 1 << 30;

/// The most unfinished fetches of one transport, queued ones included.
pub const MAX_FETCHES: usize = 1 << 20;

/// The most ranges in a selection, and the most buffers in a destination. A stride may have more.
pub const MAX_PIECES: usize = 1 << 24;

/// The most ranks in a job, and the most requesters that one owner serves at a time.
pub const MAX_PEERS: u32 = 1 << 20;

/// The most NICs that one transport drives.
pub const MAX_RAILS: usize = 32;
