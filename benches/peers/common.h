/* What the peers share with each other and with `batch-transport bench`: the contents of a batch,
 * the number of samples, the warm-up and the result line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, #condition))

enum { MAX_SIZES = 32, MAX_WINDOW = 64 };

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Arguments are written NAME=VALUE. These are the ones that every peer takes. */
struct options {
    size_t sizes[MAX_SIZES]; /* sizes=B[,B...], each a multiple of 8 */
    size_t size_count;
    size_t largest;
    size_t iters;  /* iters=N: samples per size; 0 chooses as `bench` does */
    size_t window; /* window=N: concurrent fetches from each owner */
    bool read;     /* read=yes: a sample also reads every byte */
};

struct options read_options(int argc, char **argv);
const char *text_option(const char *name, const char *fallback);
size_t number_option(const char *name, size_t fallback);
/* Whether an option that must be `off` (the default) or `on` is `on`. */
bool choice_option(const char *name, const char *off, const char *on);
/* Fails on an argument that nothing has asked for. */
void finish_options(void);

/* Seconds on the clock that a host's processes share. */
double now(void);

/* Binds this process to the `nth` of the cores that it may use. */
void bind_to_core(int nth);

void *allocate(size_t len, bool huge_pages);
/* As std::vector::resize leaves it: with every page written. */
void *allocate_zeroed(size_t len, bool huge_pages);

/* Each word of a batch depends on its offset and on the seed. */
void fill(uint64_t *batch, size_t len, uint64_t seed);
void verify(const uint64_t *batch, size_t len, uint64_t seed);
/* Changes a word of each page, so that a fetch that leaves the buffer alone fails `verify`. */
void spoil(uint64_t *batch, size_t len);
void read_every_byte(const uint64_t *batch, size_t len);

/* The timed samples of one size. */
struct samples {
    double *seconds;
    size_t count, wanted, warm_ups_left;
    size_t bytes; /* moved by one sample, over all ranks */
    double warm_at;
};

struct samples plan_samples(const struct options *options, size_t bytes);
/* Whether the warm-up, which has a least count and a least time, is over. Ask before each sample.
 */
bool is_warm(struct samples *samples);
/* Sorts `values`, and returns the one `percent` of the way up. */
double percentile(double *values, size_t count, size_t percent);
/* Prints one JSON line, which ends with the formatted members, and frees the samples. */
void report(struct samples *samples, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
