// Preloaded into a CRIU that runs in a user namespace, where the links in /proc/PID/map_files cannot be
// followed.
//
// CRIU would then open each mapped file by its name. That fails for a deleted file, and separates a mapped
// memfd from its descriptor. So mulligan/criu/mappings.py makes a folder with the same links, which lead to
// those files by ways that are open to their owner.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int open_link(int folder, const char *name, int flags) {
    const char *links = getenv("MULLIGAN_MAPPED_FILES");
    char path[PATH_MAX], asked[PATH_MAX] = {0};
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", folder);
    int file = -1;
    if (links && readlink(path, asked, sizeof asked - 1) > 0 &&
        snprintf(path, sizeof path, "%s%s/%s", links, asked, name) < PATH_MAX)
        file = (int)syscall(SYS_openat, AT_FDCWD, path, flags, 0);
    errno = EPERM;
    return file;
}

// By the symbols' names, since libc's headers may turn one into the other.
__attribute__((visibility("default"))) int open_at(int folder, const char *name, int flags,
                                                   ...) __asm__("openat");
__attribute__((visibility("default"), alias("openat"))) int open_at_64(int, const char *, int,
                                                                       ...) __asm__("openat64");

int open_at(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int file = (int)syscall(SYS_openat, folder, name, flags, mode);
    return file < 0 && errno == EPERM ? open_link(folder, name, flags) : file;
}
