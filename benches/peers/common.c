#define _GNU_SOURCE
#include "common.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static const size_t PAGE = 4096, HUGE_PAGE = 2 << 20;
static const uint64_t STEP = 0x9E3779B97F4A7C15;
/* The same as in src/bin/batch-transport/bench/plan.rs. */
static const size_t BYTES_PER_SIZE = 1 << 30, MIN_ITERS = 3, MAX_ITERS = 5000;
static const double WARM_UP_SECONDS = 0.15;

/* An argument is set to NULL when it has been used. */
static char **arguments;
static int argument_count;

void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    exit(1);
}

const char *text_option(const char *name, const char *fallback) {
    size_t len = strlen(name);
    for (int i = 0; i < argument_count; i++) {
        const char *argument = arguments[i];
        if (argument && !strncmp(argument, name, len) && argument[len] == '=') {
            arguments[i] = NULL;
            return argument + len + 1;
        }
    }
    return fallback;
}

size_t number_option(const char *name, size_t fallback) {
    const char *text = text_option(name, NULL);
    if (!text)
        return fallback;
    char *end;
    size_t number = strtoull(text, &end, 10);
    if (end == text || *end)
        fail("%s must be a number, not %s", name, text);
    return number;
}

bool choice_option(const char *name, const char *off, const char *on) {
    const char *text = text_option(name, off);
    if (strcmp(text, off) && strcmp(text, on))
        fail("%s must be %s or %s, not %s", name, off, on, text);
    return !strcmp(text, on);
}

struct options read_options(int argc, char **argv) {
    arguments = argv + 1;
    argument_count = argc - 1;
    struct options options = {
        .iters = number_option("iters", 0),
        .window = number_option("window", 1),
        .read = choice_option("read", "no", "yes"),
    };
    if (options.window < 1 || options.window > MAX_WINDOW)
        fail("window must be between 1 and %d", MAX_WINDOW);
    const char *list = text_option("sizes", "");
    char *end;
    do {
        size_t size = strtoull(list, &end, 10);
        if (!size || size % 8 || (*end && *end != ',') || options.size_count == MAX_SIZES)
            fail("sizes must list up to %d multiples of 8, as in sizes=64,4096", MAX_SIZES);
        options.sizes[options.size_count++] = size;
        if (size > options.largest)
            options.largest = size;
        list = end + 1;
    } while (*end);
    return options;
}

void finish_options(void) {
    for (int i = 0; i < argument_count; i++)
        if (arguments[i])
            fail("unknown argument %s; the top of this program's source lists them", arguments[i]);
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void *allocate(size_t len, bool huge_pages) {
    huge_pages = huge_pages && len >= HUGE_PAGE;
    void *memory = huge_pages ? aligned_alloc(HUGE_PAGE, len) : malloc(len);
    REQUIRE(memory);
    if (huge_pages)
        madvise(memory, len, MADV_HUGEPAGE);
    return memory;
}

void *allocate_zeroed(size_t len, bool huge_pages) {
    void *memory = allocate(len, huge_pages);
    explicit_bzero(memory, len); /* the compiler would turn memset into a lazy calloc */
    return memory;
}

void fill(uint64_t *batch, size_t len, uint64_t seed) {
    uint64_t word = seed * STEP;
    for (size_t i = 0; i < len / 8; i++)
        batch[i] = word += STEP;
}

void verify(const uint64_t *batch, size_t len, uint64_t seed) {
    uint64_t word = seed * STEP, wrong = 0;
    for (size_t i = 0; i < len / 8; i++)
        wrong |= batch[i] ^ (word += STEP);
    if (wrong)
        fail("a batch of %zu bytes arrived with wrong bytes", len);
}

void spoil(uint64_t *batch, size_t len) {
    for (size_t i = 0; i < len / 8; i += PAGE / 8)
        batch[i] = ~batch[i];
}

void read_every_byte(const uint64_t *batch, size_t len) {
    uint64_t sum = 0;
    for (size_t i = 0; i < len / 8; i++)
        sum += batch[i];
    __asm__ volatile("" : : "r"(sum)); /* keeps the loop */
}

struct samples plan_samples(const struct options *options, size_t bytes) {
    size_t wanted = BYTES_PER_SIZE / bytes;
    wanted = wanted < MIN_ITERS ? MIN_ITERS : wanted > MAX_ITERS ? MAX_ITERS : wanted;
    if (options->iters)
        wanted = options->iters;
    return (struct samples){
        .seconds = allocate_zeroed(wanted * sizeof(double), false),
        .wanted = wanted,
        .warm_ups_left = wanted / 10 + 1,
        .bytes = bytes,
        .warm_at = now() + WARM_UP_SECONDS,
    };
}

bool is_warm(struct samples *samples) {
    if (!samples->warm_ups_left)
        return now() >= samples->warm_at;
    samples->warm_ups_left--;
    return false;
}

static int by_value(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double percentile(double *values, size_t count, size_t percent) {
    qsort(values, count, sizeof *values, by_value);
    return values[count * percent / 100];
}

void report(struct samples *samples, size_t size, const char *format, ...) {
    double median = percentile(samples->seconds, samples->count, 50);
    double p99 = percentile(samples->seconds, samples->count, 99);
    printf("{\"size\":%zu,\"iters\":%zu,\"median_us\":%.3f,\"p99_us\":%.3f,\"gbps\":%.6f,", size,
           samples->count, median * 1e6, p99 * 1e6, samples->bytes / median / 1e9);
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    puts("}");
    fflush(stdout);
    free(samples->seconds);
}

void bind_to_core(int nth) {
    cpu_set_t allowed, chosen;
    REQUIRE(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) >= 2);
    CPU_ZERO(&chosen);
    for (int core = 0; nth >= 0; core++)
        if (CPU_ISSET(core, &allowed) && nth-- == 0)
            CPU_SET(core, &chosen);
    REQUIRE(!sched_setaffinity(0, sizeof chosen, &chosen));
}
