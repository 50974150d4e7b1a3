/* Shows the tree of sysfs.c at its place in /sys, to whatever goes through the C library with an
 * absolute path. Unlike a mount, that needs no privilege. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common.h"
#include "sysfs.h"

/* The function that this file's has replaced. */
#define ORIGINAL(name)                                                                             \
    ({                                                                                             \
        static void *_Atomic found;                                                                \
        if (!found)                                                                                \
            found = dlsym(RTLD_NEXT, #name);                                                       \
        (__typeof__(&name))found;                                                                  \
    })

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Whether the tree has the entry of /sys in which `path` goes on after `prefix`. */
static bool tree_has_entry(const char *path, const char *prefix) {
    if (!starts_with(path, prefix))
        return false;
    char entry[PATH_MAX];
    const char *start = path + strlen("/sys"), *end = strchrnul(path + strlen(prefix), '/');
    format_path(entry, "%s%.*s", sysfs_root(), (int)(end - start), start);
    return end > path + strlen(prefix) && access(entry, F_OK) == 0;
}

/* The host's other PCI devices stay visible by name. Its RDMA devices and NUMA nodes do not. */
static const char *redirect(const char *path, char buffer[PATH_MAX]) {
    /* The headers promise that no path is null, but Rust probes for statx with one that is. */
    const char *volatile maybe_null = path;
    if (!maybe_null || !starts_with(path, "/sys/"))
        return path;
    if (!starts_with(path, "/sys/class/infiniband") &&
        !starts_with(path, "/sys/devices/system/node") &&
        !tree_has_entry(path, "/sys/devices/pci") &&
        !tree_has_entry(path, "/sys/bus/pci/devices/") &&
        !tree_has_entry(path, "/sys/bus/pci/drivers/"))
        return path;
    format_path(buffer, "%s%s", sysfs_root(), path + strlen("/sys"));
    return buffer;
}

/* Defines `name`, which calls the original with its parameter `path` redirected. */
#define REDIRECT(type, name, parameters, ...)                                                      \
    EXPORT type name parameters {                                                                  \
        char buffer[PATH_MAX];                                                                     \
        path = redirect(path, buffer);                                                             \
        return ORIGINAL(name)(__VA_ARGS__);                                                        \
    }

/* The mode is passed only with flags that create a file. */
#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;    \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

/* clang-format off */
REDIRECT(int, open, (const char *path, int flags, ...), path, flags, MODE_AFTER(flags))
REDIRECT(int, open64, (const char *path, int flags, ...), path, flags, MODE_AFTER(flags))
REDIRECT(int, openat, (int at, const char *path, int flags, ...), at, path, flags, MODE_AFTER(flags))
REDIRECT(int, openat64, (int at, const char *path, int flags, ...), at, path, flags, MODE_AFTER(flags))
REDIRECT(FILE *, fopen, (const char *path, const char *mode), path, mode)
REDIRECT(FILE *, fopen64, (const char *path, const char *mode), path, mode)
REDIRECT(DIR *, opendir, (const char *path), path)
REDIRECT(int, access, (const char *path, int mode), path, mode)
REDIRECT(int, faccessat, (int at, const char *path, int mode, int flags), at, path, mode, flags)
REDIRECT(ssize_t, readlink, (const char *path, char *out, size_t size), path, out, size)
REDIRECT(int, stat, (const char *path, struct stat *out), path, out)
REDIRECT(int, stat64, (const char *path, struct stat64 *out), path, out)
REDIRECT(int, lstat, (const char *path, struct stat *out), path, out)
REDIRECT(int, lstat64, (const char *path, struct stat64 *out), path, out)
REDIRECT(int, fstatat, (int at, const char *path, struct stat *out, int flags), at, path, out, flags)
REDIRECT(int, fstatat64, (int at, const char *path, struct stat64 *out, int flags), at, path, out, flags)
REDIRECT(int, statx, (int at, const char *path, int flags, unsigned mask, struct statx *out), at, path, flags, mask, out)
/* clang-format on */

EXPORT char *realpath(const char *path, char *out) {
    char buffer[PATH_MAX];
    const char *redirected = redirect(path, buffer);
    char *resolved = ORIGINAL(realpath)(redirected, out);
    if (resolved && redirected != path && starts_with(resolved, sysfs_root())) {
        const char *rest = resolved + strlen(sysfs_root());
        memmove(resolved + strlen("/sys"), rest, strlen(rest) + 1);
        memcpy(resolved, "/sys", strlen("/sys"));
    }
    return resolved;
}

/* What a program built with _FORTIFY_SOURCE calls instead. */
EXPORT char *__realpath_chk(const char *path, char *out, UNUSED size_t size) {
    return realpath(path, out);
}
