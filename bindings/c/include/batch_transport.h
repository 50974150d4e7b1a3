// batch-transport: moves large batches between the ranks of a parallel program.
//
// Errors   A function that can fail returns a bt_status, and bt_last_error() has the message.
//          On failure, a handle that it would have given is set to NULL.
// Pointers A NULL argument is BT_INVALID_INPUT unless the function allows it, or its length is 0.
//          The *_free functions and bt_close ignore NULL. Any other pointer must be valid.
//          Keys, requests and strings are copied before the call returns.
// Handles  A function that "takes" a handle frees it, whether it succeeds or not.
// Threads  Many threads may pass one handle as const at the same time. Passing it as non-const
//          needs it to be in use nowhere else.
// Times    Seconds. A wait of 0 or less does not block, and one of BT_FOREVER has no limit.
// Callbacks must return normally: no C++ exception, no longjmp.

#ifndef BATCH_TRANSPORT_H
#define BATCH_TRANSPORT_H

// Generated from bindings/c/src by cbindgen. To update it, run `ci/c --write`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As a time to wait: no limit.
#define BT_FOREVER 1e300

// As the end of a range: the end of the batch.
#define BT_TO_END 18446744073709551615ull

// Option: fetch only `range`. A range past the end is BT_OUT_OF_RANGE.
#define BT_RANGE 1

// Option: wait until the key exists at `min_version` or later; 0 waits until it exists. The wait
// lasts as long as the owner is alive and not shutting down.
#define BT_MIN_VERSION 2

// Option: accept only `generation`. If it is neither published nor held, give BT_CHANGED.
#define BT_GENERATION 4

// Option: give BT_TOO_LARGE, before allocating, rather than fetch more than `max_len` bytes.
#define BT_MAX_LEN 8

// Option: give BT_TIMEOUT unless the fetch ends within `deadline` seconds, progress or not.
#define BT_DEADLINE 16

// Option: both sides hash the bytes, and a mismatch is BT_BAD_CHECKSUM.
#define BT_CHECKSUM 32

// Option: fetch no bytes, only the bt_meta, which has the size.
#define BT_META_ONLY 64

// Option: like BT_META_ONLY, and keep the generation readable by BT_GENERATION, even if it is
// replaced or removed, until the future and its batch are freed.
#define BT_HOLD 128

// bt_stream_seek: from the stream's first byte. The three have the values of <stdio.h>.
#define BT_SEEK_SET 0

// bt_stream_seek: from the next byte that would be read.
#define BT_SEEK_CUR 1

// bt_stream_seek: from the stream's end.
#define BT_SEEK_END 2

// The most NICs that one transport drives.
#define BT_MAX_RAILS 32

// Log level: nothing, which is the default.
#define BT_LOG_OFF 0

// Log level: a transport has stopped working.
#define BT_LOG_ERROR 1

// Log level: trouble that no call reports, such as a lost peer.
#define BT_LOG_WARN 2

// Log level: choices, such as that of the provider.
#define BT_LOG_INFO 3

// Log level: details for finding faults.
#define BT_LOG_DEBUG 4

// Log level: everything.
#define BT_LOG_TRACE 5

// How a call ended. Errors are negative.
typedef enum bt_status {
    // It succeeded.
    BT_OK = 0,
    // The wait ended first. The work goes on.
    BT_PENDING = 1,
    // A stream or a prefetch has given everything.
    BT_END = 2,
    // The owner has no batch under the key. An empty batch is not this.
    BT_NOT_FOUND = -1,
    // Progress stopped, or a request's deadline passed.
    BT_TIMEOUT = -2,
    // The peer has exited, or was replaced by a new process.
    BT_PEER_LOST = -3,
    // No address is known for the rank.
    BT_UNKNOWN_RANK = -4,
    // The generation that was asked for is gone.
    BT_CHANGED = -5,
    // A range ends past the end of the batch.
    BT_OUT_OF_RANGE = -6,
    // The bytes do not fit the caller's memory or the request's max_len.
    BT_TOO_LARGE = -7,
    // The bytes that arrived do not match the owner's checksum.
    BT_BAD_CHECKSUM = -8,
    // This transport or the owner is shutting down.
    BT_CLOSING = -9,
    // A setting, an address or an argument is not valid.
    BT_INVALID_INPUT = -10,
    // A stated limit, such as that on a key's length, was passed.
    BT_LIMIT = -11,
    // Memory could not be allocated or registered.
    BT_OUT_OF_MEMORY = -12,
    // libfabric, or the provider that was asked for, cannot be used on this host.
    BT_UNAVAILABLE = -13,
    // The peer uses another provider or wire version, or cannot be reached from this host.
    BT_INCOMPATIBLE = -14,
    // The ranks could not exchange their addresses.
    BT_BOOTSTRAP = -15,
    // The peer sent an answer that makes no sense.
    BT_PROTOCOL = -16,
    // A call to libfabric or the operating system failed, or the library met a bug of its own.
    BT_FAILED = -17,
} bt_status;

// Immutable bytes, which may outlive their transport. They are 64-byte aligned, unless they are
// a slice or memory that this rank lent.
typedef struct bt_batch bt_batch;

// Zeroed, 64-byte aligned memory to fill in place and then publish.
typedef struct bt_buffer bt_buffer;

// A fetch in flight, and then its result. The bytes move whether or not anyone waits.
typedef struct bt_future bt_future;

// Finds a key's owner: from a table, else from a hash that is the same on every platform and in
// every release. Each rank builds its own, with the same entries.
typedef struct bt_placement bt_placement;

// Many batches in order, with the next ones in flight under a budget of bytes.
typedef struct bt_prefetch bt_prefetch;

// One generation of a batch, as a file in fixed memory. After an error, every call repeats it.
typedef struct bt_stream bt_stream;

// One rank's end of a job: a store of its own batches, and a way to fetch everyone's.
typedef struct bt_transport bt_transport;

// A batch that grows as it is written, for a size that is not known in advance.
typedef struct bt_writer bt_writer;

// Gathers `len` bytes from each rank into `all`, in rank order, as MPI_Allgather does. `len` is
// the same on every rank. It returns 0 on success. It runs several times, on the thread that
// opens, and sets its own time limit.
typedef int (*bt_all_gather_fn)(void *context, const void *mine, void *all, size_t len);

// What an owner publishes a batch under: an integer, or a name of up to 255 bytes. The integer 7
// and the name "7" are different keys.
typedef struct bt_key {
    // Any bytes, or NULL for an integer.
    const char *name;
    // The length of the name, or 0 for an integer.
    size_t name_len;
    // The integer.
    uint64_t number;
} bt_key;

// Says that memory lent to the library is the caller's again. `free` fits, with the memory as
// its context.
//
// It runs once, on the thread that lets go of the memory last: inside the call that lent it, if
// that fails; inside a later call, such as bt_remove or bt_batch_free; or on one of the library's
// helper threads, which bt_shutdown and bt_close wait for. It never runs for memory that a lost
// peer's transfer may still touch.
typedef void (*bt_release_fn)(void *context);

// What the owner says about the batch that some bytes came from.
typedef struct bt_meta {
    // The size of the whole batch, even if only a range was fetched.
    uint64_t size;
    // The version that it was published with.
    uint64_t version;
    // Identifies one publish among all of its owner's.
    uint64_t generation;
} bt_meta;

// Bytes `start` up to, but not including, `end`.
typedef struct bt_range {
    // The first byte.
    uint64_t start;
    // One past the last byte, or BT_TO_END.
    uint64_t end;
} bt_range;

// A fetch to be made. With the rest left 0, `owner` and `key` ask for the whole batch as it is
// now. A later field that is not 0 without its option is an error.
typedef struct bt_request {
    // The rank that has the batch.
    uint32_t owner;
    // The batch's key.
    struct bt_key key;
    // The options in use, such as BT_RANGE | BT_CHECKSUM.
    uint32_t options;
    // For BT_RANGE.
    struct bt_range range;
    // For BT_MIN_VERSION.
    uint64_t min_version;
    // For BT_GENERATION.
    uint64_t generation;
    // For BT_MAX_LEN.
    uint64_t max_len;
    // For BT_DEADLINE.
    double deadline;
} bt_request;

// Receives the result of a fetch. On BT_OK it owns `batch`, and frees it when it likes. Otherwise
// `batch` is NULL, and bt_last_error() has the message.
//
// It runs on one of the library's helper threads; or inside bt_future_then, if the fetch has
// already ended; or inside the call that closes the transport. Several may run at once. It may
// publish and start fetches, but must not block, since other callbacks may be queued behind it.
typedef void (*bt_done_fn)(void *context, enum bt_status status, struct bt_batch *batch);

// What a transport chose when it opened. The strings are valid until bt_close, and never NULL.
typedef struct bt_info {
    // This rank's number.
    uint32_t rank;
    // The number of ranks in the job, or 0 outside one.
    uint32_t ranks;
    // The backend's name.
    const char *backend;
    // The libfabric provider's full name, or "" if none is open.
    const char *provider;
    // libfabric's version, such as "2.6", or "" if no provider is open.
    const char *libfabric;
    // The provider's interfaces or devices, one for each rail, separated by commas.
    const char *devices;
    // Why this backend and provider are in use.
    const char *reason;
} bt_info;

// Counts for one peer, or for all. Bytes are those of batches, without headers.
typedef struct bt_counters {
    // Fetches that gave bytes.
    uint64_t fetches;
    // Fetches that gave an error.
    uint64_t errors;
    // Triggers sent again, reads that failed, and fetches started over.
    uint64_t retries;
    // One-sided reads posted.
    uint64_t reads;
    // Bytes fetched through the libfabric provider.
    uint64_t fabric_bytes;
    // Bytes fetched with no copy, from this rank or one on this host.
    uint64_t shared_bytes;
    // Bytes fetched from this host by copying.
    uint64_t copied_bytes;
    // Bytes that this rank offered in its replies.
    uint64_t served_bytes;
    // Seconds that callers spent blocked on fetches.
    double blocked;
    // Pins that readers have on this rank's batches now.
    uint64_t pins;
    // The size of the batches behind those pins.
    uint64_t pinned_bytes;
    // Memory that cannot be freed yet, because a read or a send may still use it.
    uint64_t held_bytes;
} bt_counters;

// A snapshot of a transport's work and memory.
typedef struct bt_stats {
    // The sum over all peers, those that have left included.
    struct bt_counters total;
    // Fetches that have not finished.
    uint64_t in_flight;
    // Batches in the store.
    uint64_t batches;
    // Their size.
    uint64_t stored_bytes;
    // Receive buffers waiting in the pool.
    uint64_t pooled_bytes;
    // The number of rails.
    size_t rails;
    // Bytes that each rail's reads have brought, in the order of bt_info's devices.
    uint64_t rail_bytes[BT_MAX_RAILS];
} bt_stats;

// Receives one line of the log, without a newline. It runs on any thread, one call at a time,
// and must not call the library.
typedef void (*bt_log_fn)(void *context, int level, const char *message);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of this thread's latest error, or "". It is valid until the thread's next error.
const char *bt_last_error(void);

// For wrappers that check arguments of their own: makes `message` this thread's latest error, and
// returns BT_INVALID_INPUT.
enum bt_status bt_refuse(const char *message);

// The library's version, such as "0.1.0".
const char *bt_version(void);

// Joins the job of `mpirun` (Open MPI) or `srun --mpi=pmix`. With no launcher, the process is a
// job of one. Every rank calls it, and it returns when all have.
//
// `settings` is NULL, or a NULL-terminated array of strings such as "provider=tcp". They apply on
// top of the BATCH_TRANSPORT_* variables. A bad setting on one rank fails every rank's call.
enum bt_status bt_open(const char *const *settings, struct bt_transport **out);

// Like bt_open, through the program's own all-gather. batch_transport_mpi.h has MPI's.
enum bt_status bt_open_all_gather(const char *const *settings,
                                  uint32_t rank,
                                  uint32_t ranks,
                                  bt_all_gather_fn all_gather,
                                  void *context,
                                  struct bt_transport **out);

// Like bt_open, through a directory that all ranks can write. It is created if need be.
//
// Ranks join those with the same name, from a setting "job=NAME" or BATCH_TRANSPORT_JOB. Without
// one they join the launcher's ranks, if `rank` and `ranks` are the launcher's, or else only a
// parent, child or sibling process on this host.
enum bt_status bt_open_directory(const char *const *settings,
                                 const char *path,
                                 uint32_t rank,
                                 uint32_t ranks,
                                 struct bt_transport **out);

// Like bt_open_directory, with the rank, the number of ranks and the job's id from the variables
// of torchrun, Open MPI, MPICH or Slurm.
enum bt_status bt_open_directory_from_env(const char *const *settings,
                                          const char *path,
                                          struct bt_transport **out);

// Opens without meeting anyone: pass bt_address to a peer's bt_connect yourself. `ranks` is the
// size of the job, or 0 for a rank in no job, whose bt_shutdown waits only for its readers.
enum bt_status bt_open_manual(const char *const *settings,
                              uint32_t rank,
                              uint32_t ranks,
                              struct bt_transport **out);

// Gives the line of text that a peer passes to bt_connect, valid until bt_close. It contains
// this rank's secret.
enum bt_status bt_address(const struct bt_transport *transport, const char **out);

// Says where `rank` is, without waiting for it. A new address for a known rank, as after a
// restart, fails the fetches from the old one.
enum bt_status bt_connect(const struct bt_transport *transport, uint32_t rank, const char *address);

// Forgets `rank`, and fails the fetches from it.
enum bt_status bt_disconnect(const struct bt_transport *transport, uint32_t rank);

// Fails this rank's unfinished fetches, and keeps serving until every other rank of the job has
// called this too or is lost. Every callback on the library's threads has returned when it does,
// unless it is called from a callback. The handle still needs bt_close.
enum bt_status bt_shutdown(const struct bt_transport *transport);

// Frees the handle. Without bt_shutdown, the rank stops at once, which fails its fetches and its
// readers', and it waits for callbacks as bt_shutdown does. A stream or a prefetch that is not yet
// freed keeps the rank running, and freeing the last of them stops it and waits instead. Other
// handles stay valid, and still need freeing.
void bt_close(struct bt_transport *transport);

// An integer key.
struct bt_key bt_key_int(uint64_t number);

// A key that points to the string `name`. NULL makes a key that every function refuses.
struct bt_key bt_key_name(const char *name);

// Publishes a copy of `data` under `key`. It replaces an older generation, whose readers finish.
// `version` is 0, or a number that requests with BT_MIN_VERSION wait for.
enum bt_status bt_publish_copy(const struct bt_transport *transport,
                               struct bt_key key,
                               uint64_t version,
                               const void *data,
                               size_t len);

// Like bt_publish_copy, with no copy. The memory must stay valid and unchanged until `release`
// is called: on failure, or once the batch is unpublished and no reader or bt_batch uses it.
enum bt_status bt_publish_memory(const struct bt_transport *transport,
                                 struct bt_key key,
                                 uint64_t version,
                                 const void *data,
                                 size_t len,
                                 bt_release_fn release,
                                 void *context);

// Like bt_publish_copy, for a buffer, which it takes and does not copy. The buffer's memory must
// not be touched again.
enum bt_status bt_publish_buffer(const struct bt_transport *transport,
                                 struct bt_key key,
                                 uint64_t version,
                                 struct bt_buffer *buffer);

// Like bt_publish_copy, for what a writer holds. It takes the writer.
enum bt_status bt_publish_writer(const struct bt_transport *transport,
                                 struct bt_key key,
                                 uint64_t version,
                                 struct bt_writer *writer);

// Like bt_publish_copy, for a fetched batch, whose memory it shares. The caller keeps its handle.
enum bt_status bt_publish_batch(const struct bt_transport *transport,
                                struct bt_key key,
                                uint64_t version,
                                const struct bt_batch *batch);

// Unpublishes `key`. Its readers finish. `existed`, unless NULL, is told whether it was there.
enum bt_status bt_remove(const struct bt_transport *transport, struct bt_key key, bool *existed);

// Unpublishes every key, and returns pooled memory to the system.
enum bt_status bt_clear(const struct bt_transport *transport);

// Gives a buffer of `len` bytes. From 1 MiB, readers on this host can map it instead of copying.
enum bt_status bt_buffer_new(const struct bt_transport *transport,
                             size_t len,
                             struct bt_buffer **out);

// The buffer's memory, valid until it is resized, published or freed. NULL for NULL.
void *bt_buffer_data(struct bt_buffer *buffer);

// The buffer's length. 0 for NULL.
size_t bt_buffer_len(const struct bt_buffer *buffer);

// Shortens the buffer, or extends it with zeros. Its memory may move.
enum bt_status bt_buffer_resize(struct bt_buffer *buffer, size_t len);

// Frees a buffer that was not published.
void bt_buffer_free(struct bt_buffer *buffer);

// Gives an empty writer.
enum bt_status bt_writer_new(const struct bt_transport *transport, struct bt_writer **out);

// Appends `len` bytes.
enum bt_status bt_writer_write(struct bt_writer *writer, const void *data, size_t len);

// Frees a writer that was not published.
void bt_writer_free(struct bt_writer *writer);

// The bytes, valid until the handle is freed. NULL only for NULL.
const void *bt_batch_data(const struct bt_batch *batch);

// How many bytes there are. 0 for NULL.
size_t bt_batch_len(const struct bt_batch *batch);

// The size, version and generation of the batch that the bytes came from. Zeros for NULL.
struct bt_meta bt_batch_meta(const struct bt_batch *batch);

// Gives another handle to a part of the bytes, or to all of them, with no copy.
enum bt_status bt_batch_slice(const struct bt_batch *batch,
                              struct bt_range range,
                              struct bt_batch **out);

// Frees the handle. The memory goes with the last handle to it.
void bt_batch_free(struct bt_batch *batch);

// Fetches a batch, and blocks until it has arrived.
enum bt_status bt_get(const struct bt_transport *transport,
                      const struct bt_request *request,
                      struct bt_batch **out);

// Starts a fetch. Only a malformed argument fails here; other errors come from the future.
enum bt_status bt_fetch(const struct bt_transport *transport,
                        const struct bt_request *request,
                        struct bt_future **out);

// Starts `count` fetches with few messages, and fills the array `out`. On failure it starts none.
enum bt_status bt_fetch_many(const struct bt_transport *transport,
                             const struct bt_request *requests,
                             size_t count,
                             struct bt_future **out);

// Starts a fetch into the caller's memory. More than `capacity` bytes is BT_TOO_LARGE. The
// future's batch points to the start of `data`.
//
// The memory is lent until `release` is called: when the future and its batches are freed, or
// sooner if the fetch fails. A read cannot be cancelled, so after a failure or a cancellation it
// may also be later.
enum bt_status bt_fetch_into(const struct bt_transport *transport,
                             const struct bt_request *request,
                             void *data,
                             size_t capacity,
                             bt_release_fn release,
                             void *context,
                             struct bt_future **out);

// Tells `out` whether the fetch has ended, without blocking.
enum bt_status bt_future_test(const struct bt_future *future, bool *out);

// Blocks for at most `timeout`. Gives the batch, the fetch's error, or BT_PENDING if the fetch
// goes on. It may be called again, and each BT_OK gives a new handle to the same bytes.
enum bt_status bt_future_wait(struct bt_future *future, double timeout, struct bt_batch **out);

// Takes the future, and calls `done` exactly once when the fetch ends; never, if this call
// fails. The fetch can no longer be cancelled, except by its deadline or by closing.
enum bt_status bt_future_then(struct bt_future *future, bt_done_fn done, void *context);

// Frees the future, and cancels the fetch if it has not ended. It does not block.
void bt_future_free(struct bt_future *future);

// Fetches `count` ranges, all from one generation, in place of the request's own range. It
// blocks, and fills the array `out`.
enum bt_status bt_get_ranges(const struct bt_transport *transport,
                             const struct bt_request *request,
                             const struct bt_range *ranges,
                             size_t count,
                             struct bt_batch **out);

// Starts streaming a batch, or the request's range of it. It keeps four pieces of `piece_len`
// bytes ahead of the consumer; 0 means 4 MiB.
enum bt_status bt_stream_new(const struct bt_transport *transport,
                             const struct bt_request *request,
                             size_t piece_len,
                             struct bt_stream **out);

// Gives what the owner says about the batch. It blocks until the first piece has arrived.
enum bt_status bt_stream_meta(struct bt_stream *stream, struct bt_meta *out);

// Gives how many bytes the stream has from start to end. It blocks as bt_stream_meta does.
enum bt_status bt_stream_len(struct bt_stream *stream, uint64_t *out);

// Blocks for at most `timeout`. Gives the next piece with no copy, BT_PENDING, BT_END or an error.
enum bt_status bt_stream_next(struct bt_stream *stream, double timeout, struct bt_batch **out);

// Blocks until it has copied the next `capacity` bytes to `data`, or all that are left. `len` is
// told how many, even on an error. It returns BT_END if there were none.
enum bt_status bt_stream_read(struct bt_stream *stream, void *data, size_t capacity, size_t *len);

// Moves to `offset` bytes from `whence`, and tells `position`, unless NULL, how far that is from
// the stream's start. A position past the end reads nothing, and one before the start is
// BT_INVALID_INPUT. It blocks until the stream's first piece has arrived.
//
// The owner then keeps the generation until the stream is freed. Without a seek, it does so only
// until the last piece is taken, so a first seek after that may lead to BT_CHANGED. An offset of 0
// from BT_SEEK_CUR only gives the position.
enum bt_status bt_stream_seek(struct bt_stream *stream,
                              int64_t offset,
                              int whence,
                              uint64_t *position);

// Frees the stream, and cancels the rest. After bt_close, it may wait as that does.
void bt_stream_free(struct bt_stream *stream);

// Starts fetching `count` requests in order, as far ahead as `budget` bytes allow. The budget
// counts a batch until its handle is freed. A batch larger than the budget goes alone.
enum bt_status bt_prefetch_new(const struct bt_transport *transport,
                               const struct bt_request *requests,
                               size_t count,
                               uint64_t budget,
                               struct bt_prefetch **out);

// Blocks for at most `timeout`. Gives the next batch, BT_PENDING or BT_END. A request that
// failed gives its error in its place, and the rest go on.
enum bt_status bt_prefetch_next(struct bt_prefetch *prefetch,
                                double timeout,
                                struct bt_batch **out);

// Frees the prefetch, and cancels the rest. After bt_close, it may wait as that does.
void bt_prefetch_free(struct bt_prefetch *prefetch);

// Gives a placement that hashes every key over `ranks` ranks.
enum bt_status bt_placement_new(uint32_t ranks, struct bt_placement **out);

// Enters `owner` in the table for `key`.
enum bt_status bt_placement_assign(const struct bt_placement *placement,
                                   struct bt_key key,
                                   uint32_t owner);

// Gives the rank that publishes `key`.
enum bt_status bt_placement_owner(const struct bt_placement *placement,
                                  struct bt_key key,
                                  uint32_t *out);

// Empties the table, so that every key is hashed again.
enum bt_status bt_placement_clear(const struct bt_placement *placement);

// Frees the placement.
void bt_placement_free(struct bt_placement *placement);

// Gives this rank's number, and what the transport chose when it opened.
enum bt_status bt_transport_info(const struct bt_transport *transport, struct bt_info *out);

// Gives the work done so far, and the memory in use now.
enum bt_status bt_transport_stats(const struct bt_transport *transport, struct bt_stats *out);

// Gives the counts for `rank`, which are 0 for one that this rank has not dealt with.
enum bt_status bt_peer_stats(const struct bt_transport *transport,
                             uint32_t rank,
                             struct bt_counters *out);

// Sends the whole process's log, up to `level`, to `log`; or to stderr, if that is NULL. When
// this returns, an earlier function is no longer in use.
enum bt_status bt_set_log(int level, bt_log_fn log, void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BATCH_TRANSPORT_H */
