// A job remembers addresses, such as MASTER_ADDR, after their listeners have moved to another host. The file
// that `mulligan/criu/tcp/reconnect.py` writes says where those are now.
//
// connect() may be called from a signal handler or a forked child, so this takes no lock and allocates
// nothing.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "shim.h"

enum { HOST_SIZE = 16, MAPPED_PREFIX_SIZE = 12, ENTRIES_PER_READ = 32 };

// Hosts are IPv6 addresses, with IPv4 mapped into them. All is in network order.
typedef struct {
    uint8_t old_host[HOST_SIZE], new_host[HOST_SIZE];
    in_port_t port;
} redirect_t;

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address_t;

static const uint8_t MAPPED_PREFIX[MAPPED_PREFIX_SIZE] = {[10] = 0xFF, [11] = 0xFF};

// Unlike the system call, libc's is a cancellation point, and another preloaded library may have its own.
static int (*next_connect)(int, const struct sockaddr *, socklen_t);

__attribute__((constructor)) static void find_next_connect(void) {
    next_connect = dlsym(RTLD_NEXT, "connect");
}

// By system calls, so that a cancelled thread leaves nothing open.
static long open_redirects(void) {
    const char *path = mulligan_variable("MULLIGAN_JOB_DIR");
    long folder = path ? syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_CLOEXEC) : -1;
    if (folder < 0)
        return -1;
    long file = syscall(SYS_openat, folder, "redirects", O_RDONLY | O_CLOEXEC);
    syscall(SYS_close, folder);
    return file;
}

static bool replace_host(uint8_t host[HOST_SIZE], in_port_t port) {
    long file = open_redirects();
    if (file < 0)
        return false;
    redirect_t entries[ENTRIES_PER_READ];
    bool found = false;
    for (long size; !found && (size = syscall(SYS_read, file, entries, sizeof entries)) > 0;) {
        for (size_t i = 0; !found && i < (size_t)size / sizeof *entries; i++) {
            found = entries[i].port == port && !memcmp(entries[i].old_host, host, HOST_SIZE);
            if (found)
                memcpy(host, entries[i].new_host, HOST_SIZE);
        }
    }
    syscall(SYS_close, file);
    return found;
}

static bool redirect(const struct sockaddr *asked, socklen_t size, address_t *moved) {
    if (!asked || size < sizeof moved->v4 || (asked->sa_family != AF_INET && asked->sa_family != AF_INET6))
        return false;
    memcpy(moved, asked, size < sizeof *moved ? size : sizeof *moved);
    if (asked->sa_family == AF_INET6)
        return replace_host(moved->v6.sin6_addr.s6_addr, moved->v6.sin6_port);

    uint8_t host[HOST_SIZE];
    memcpy(host, MAPPED_PREFIX, MAPPED_PREFIX_SIZE);
    memcpy(host + MAPPED_PREFIX_SIZE, &moved->v4.sin_addr, sizeof moved->v4.sin_addr);
    if (!replace_host(host, moved->v4.sin_port) || memcmp(host, MAPPED_PREFIX, MAPPED_PREFIX_SIZE) != 0)
        return false;
    memcpy(&moved->v4.sin_addr, host + MAPPED_PREFIX_SIZE, sizeof moved->v4.sin_addr);
    return true;
}

// libc declares the address as a union of every kind of pointer.
EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    const struct sockaddr *target = address.__sockaddr__;
    address_t moved = {.v6 = {0}};
    int error = errno;
    if (redirect(target, size, &moved)) {
        target = &moved.any;
        size = size < sizeof moved ? size : sizeof moved;
    }
    errno = error;
    // Another library's constructor may come before ours.
    return next_connect ? next_connect(fd, target, size) : (int)syscall(SYS_connect, fd, target, size);
}
