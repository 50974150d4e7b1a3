// What the C and the C++ tests share.
#ifndef CHECK_H
#define CHECK_H

#include <batch_transport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s is false (last error: %s)\n", __FILE__, __LINE__,           \
                    #condition, bt_last_error());                                                  \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define OK(call) CHECK((call) == BT_OK)

// The call gives this error, with `words` in its message.
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(bt_last_error(), words))

#define EVENTUALLY(condition)                                                                      \
    for (int naps = 0; !(condition); naps++) {                                                     \
        const struct timespec nap = {0, 1000000};                                                  \
        CHECK(naps < 60000 || (condition));                                                        \
        nanosleep(&nap, NULL);                                                                     \
    }

#define RUN(test) (fprintf(stderr, "test %s\n", #test), test())

// Several chunks, and not a whole number of them.
enum { BIG = (3 << 20) + 17 };

// Content that depends on the offset.
static inline unsigned char pattern_at(size_t offset) {
    return (unsigned char)(offset ^ offset >> 8 ^ offset >> 16);
}

static inline void fill_pattern(void *data, size_t len) {
    for (size_t at = 0; at < len; at++)
        ((unsigned char *)data)[at] = pattern_at(at);
}

static inline bool is_pattern(const void *data, size_t start, size_t len) {
    for (size_t at = 0; at < len; at++)
        if (((const unsigned char *)data)[at] != pattern_at(start + at))
            return false;
    return true;
}

static inline const char *provider_setting(void) {
    static char setting[64];
    const char *provider = getenv("BT_TEST_PROVIDER");
    snprintf(setting, sizeof setting, "provider=%s", provider ? provider : "tcp");
    return setting;
}

#endif
