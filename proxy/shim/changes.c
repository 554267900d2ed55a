// Tells the agent of each change to a file before it is made, so that a rewind can undo it. The other end is
// `mulligan/undo/requests.py`, which listens from the job's first checkpoint on.
//
// A request is a memfd: the kind of change and its absolute paths, each with its NUL. It stays open
// until the change is made. A checkpoint that falls in between finds it there, and keeps the file for itself
// too.
//
// Signal handlers, allocators and forked children come this way, so this takes no lock, allocates nothing and
// makes its own system calls.
#include "changes.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>

#include "shim.h"

// As in mulligan/criu/copies.py. Of a larger file that only grows, the agent keeps just the length.
enum { LARGEST_COPY = 16 << 20, LINK_SIZE = 48 };
static const char SOCKET_NAME[] = "/files.sock";

// On both of our architectures, libc's `struct stat` is the kernel's.
bool stat_of(int folder, const char *path, int flags, struct stat *status) {
    return syscall(SYS_newfstatat, folder, path, status, flags) == 0;
}

// Writes "/proc/self/fd/N" without a NUL, and returns its end.
static char *name_descriptor(char *link, long file) {
    static const char FOLDER[] = "/proc/self/fd/";
    char *end = (char *)mempcpy(link, FOLDER, sizeof FOLDER - 1) + 1;
    for (long rest = file / 10; rest; rest /= 10)
        end++;
    char *digit = end;
    do
        *--digit = (char)('0' + file % 10);
    while (file /= 10);
    return end;
}

static bool add(long request, const char *bytes, size_t size) {
    return syscall(SYS_write, request, bytes, size) == (long)size;
}

static bool add_target(long request, long file, char buffer[PATH_MAX]) {
    char link[LINK_SIZE];
    *name_descriptor(link, file) = '\0';
    long size = syscall(SYS_readlinkat, AT_FDCWD, link, buffer, PATH_MAX);
    return size > 0 && add(request, buffer, (size_t)size);
}

static bool add_resolved(long request, int folder, const char *path, char buffer[PATH_MAX]) {
    long file = syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC);
    if (file < 0)
        return false;
    bool added = add_target(request, file, buffer);
    syscall(SYS_close, file);
    return added;
}

// The kernel resolves the path, since only here do the working folder and /dev/stdout mean the right thing.
static bool add_path(long request, int folder, const char *path, bool follows) {
    char buffer[PATH_MAX];
    if (follows)
        return add_resolved(request, folder, path, buffer) && add(request, "", 1);
    size_t end = strnlen(path, PATH_MAX);
    if (end == PATH_MAX)
        return false;
    while (end && path[end - 1] == '/')
        end--;
    size_t start = end;
    while (start && path[start - 1] != '/')
        start--;
    *(char *)mempcpy(buffer, path, start) = '\0';
    return start < end && add_resolved(request, folder, start ? buffer : ".", buffer) &&
           add(request, "/", 1) && add(request, path + start, end - start) && add(request, "", 1);
}

static long new_request(change_t change) {
    long first = mulligan_variable("MULLIGAN_JOB_DIR")
                     ? syscall(SYS_memfd_create, "mulligan-change", MFD_CLOEXEC)
                     : -1;
    if (first < 0)
        return NO_CHANGE;
    // The caller's own open() is to get the lowest free number.
    long request = syscall(SYS_fcntl, first, F_DUPFD_CLOEXEC, first + 1);
    syscall(SYS_close, first);
    if (request >= 0)
        add(request, (const char[]){(char)change, '\0'}, 2);
    return request;
}

// A datagram and a pipe, because CRIU can dump those at any moment. After a restore the pipe is at its end.
// Returns the pipe.
static int send_and_wait(long folder, int request) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(name_descriptor(address.sun_path, folder), SOCKET_NAME, sizeof SOCKET_NAME);
    int reply[2];
    if (syscall(SYS_pipe2, reply, O_CLOEXEC))
        return -1;
    int passed[] = {request, reply[1]};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof passed)];
    } control = {.bytes = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof passed), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), passed, sizeof passed);
    char byte = 0;
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_name = &address,
                             .msg_namelen = sizeof address,
                             .msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    long sender = syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), sent;
    do
        sent = syscall(SYS_sendmsg, sender, &message, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    syscall(SYS_close, sender);
    syscall(SYS_close, reply[1]);
    while (sent > 0 && syscall(SYS_read, reply[0], &byte, 1) < 0 && errno == EINTR) {
    }
    return reply[0];
}

// The job folder, if the agent listens there.
static long open_listener(struct stat *socket) {
    const char *path = mulligan_variable("MULLIGAN_JOB_DIR");
    long folder = path ? syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_CLOEXEC) : -1;
    if (folder < 0 || stat_of((int)folder, SOCKET_NAME + 1, 0, socket))
        return folder;
    syscall(SYS_close, folder);
    return -1;
}

// The agent says it with the time of its socket. While there is none, every checkpoint is yet to come.
time_t looks_matter_since(void) {
    struct stat socket;
    time_t now = time(NULL);
    long folder = open_listener(&socket);
    if (folder < 0)
        return now - 1;
    syscall(SYS_close, folder);
    return socket.st_mtim.tv_sec;
}

static int send_request(long request) {
    struct stat socket;
    long folder = open_listener(&socket);
    if (folder < 0)
        return -1;
    int reply = send_and_wait(folder, (int)request);
    syscall(SYS_close, folder);
    return reply;
}

static int submit(long request, bool is_whole) {
    int reply = is_whole ? send_request(request) : -1;
    if (reply >= 0)
        syscall(SYS_close, reply);
    return (int)request;
}

int announce(change_t change, int folder, const char *path, bool follows) {
    long request = new_request(change);
    return request < 0 ? NO_CHANGE : submit(request, add_path(request, folder, path, follows));
}

int announce_descriptor(change_t change, int file) {
    char link[LINK_SIZE];
    *name_descriptor(link, file) = '\0';
    return announce(change, AT_FDCWD, link, true);
}

static int with_errno(int error, int request) {
    errno = error;
    return request;
}

// A call that is bound to fail, such as a mkdir() of what is there, changes nothing.
int begin_change(change_t change, int folder, const char *path) {
    int error = errno;
    struct stat status;
    bool exists = stat_of(folder, path, AT_SYMLINK_NOFOLLOW, &status);
    bool can_succeed = change == CREATE ? !exists && errno == ENOENT : exists;
    if (change == CREATE && exists)
        after_stat(0, folder, path, AT_SYMLINK_NOFOLLOW, &status);
    return with_errno(error, can_succeed ? announce(change, folder, path, false) : NO_CHANGE);
}

int begin_open(int folder, const char *path, int flags) {
    bool writes = (flags & O_ACCMODE) != O_RDONLY;
    if (flags & O_PATH || !(writes || flags & (O_CREAT | O_TRUNC)))
        return NO_CHANGE;
    if (flags & O_CREAT && flags & O_EXCL)
        return begin_change(CREATE, folder, path);
    change_t change = !writes || (flags & (O_ACCMODE | O_APPEND)) == (O_WRONLY | O_APPEND) ? APPEND : WRITE;
    if (flags & O_TRUNC)
        change = TRUNCATE;
    int error = errno;
    struct stat status;
    bool exists = stat_of(folder, path, flags & O_NOFOLLOW ? AT_SYMLINK_NOFOLLOW : 0, &status);
    bool matters = exists ? S_ISREG(status.st_mode) && status.st_nlink : errno == ENOENT && flags & O_CREAT;
    return with_errno(error, matters ? announce(change, folder, path, exists) : NO_CHANGE);
}

int begin_move(change_t change, int old_folder, const char *old_path, int new_folder, const char *new_path) {
    int error = errno;
    struct stat status;
    if (!stat_of(old_folder, old_path, AT_SYMLINK_NOFOLLOW, &status) ||
        (!stat_of(new_folder, new_path, AT_SYMLINK_NOFOLLOW, &status) && errno != ENOENT))
        return with_errno(error, NO_CHANGE);
    long request = new_request(change);
    if (request >= 0)
        submit(request, add_path(request, old_folder, old_path, false) &&
                            add_path(request, new_folder, new_path, false));
    return with_errno(error, (int)request);
}

int begin_link(int old_folder, const char *old_path, int new_folder, const char *new_path) {
    return old_path && *old_path ? begin_move(LINK, old_folder, old_path, new_folder, new_path)
                                 : begin_change(CREATE, new_folder, new_path);
}

int begin_overwrite(int file, off_t offset) {
    int error = errno;
    struct stat status;
    if ((syscall(SYS_fcntl, file, F_GETFL) & O_ACCMODE) != O_WRONLY ||
        !stat_of(file, "", AT_EMPTY_PATH, &status) || !S_ISREG(status.st_mode) || !status.st_nlink ||
        status.st_size <= LARGEST_COPY || offset >= status.st_size)
        return with_errno(error, NO_CHANGE);
    return with_errno(error, announce_descriptor(WRITE, file));
}

int begin_seek(int file, off_t offset, int from) {
    if (from != SEEK_SET && offset >= 0)
        return NO_CHANGE;
    return begin_overwrite(file, from == SEEK_SET ? offset : 0);
}

int begin_status(int folder, const char *path, int flags) {
    int error = errno;
    struct stat status;
    bool is_descriptor = !path || !*path;
    flags &= AT_SYMLINK_NOFOLLOW;
    if (!stat_of(folder, is_descriptor ? "" : path, flags | AT_EMPTY_PATH, &status) || !status.st_nlink)
        return with_errno(error, NO_CHANGE);
    return with_errno(error, is_descriptor ? announce_descriptor(STATUS, folder)
                                           : announce(STATUS, folder, path, !S_ISLNK(status.st_mode)));
}

// The program, the working folder, and the arguments.
start_t begin_program(int folder, const char *path, char *const words[]) {
    struct stat status;
    long request = path && stat_of(folder, path, AT_EMPTY_PATH, &status) ? new_request(PROGRAM) : NO_CHANGE;
    if (request < 0)
        return (start_t){NO_CHANGE, -1};
    char link[LINK_SIZE] = {0};
    if (!*path)
        name_descriptor(link, folder);
    bool is_whole =
        add_path(request, folder, *path ? path : link, true) && add_path(request, AT_FDCWD, ".", true);
    for (size_t i = 1; is_whole && words && words[0] && words[i]; i++)
        is_whole = add(request, words[i], strlen(words[i]) + 1);
    return (start_t){(int)request, is_whole ? send_request(request) : -1};
}

void end_program(start_t start) {
    int error = errno;
    if (start.reply >= 0)
        syscall(SYS_close, start.reply);
    errno = error;
    end_change(start.request);
}

void end_change(int request) {
    if (request < 0)
        return;
    int error = errno;
    syscall(SYS_ftruncate, request, 0L); // another thread may have forked meanwhile
    syscall(SYS_close, request);
    errno = error;
}

// For hooks/saves.py: a library is about to rename a file to that path by a system call of its own.
EXPORT int mulligan_begin_replace(const char *path) {
    return announce(REMOVE, AT_FDCWD, path, false);
}

EXPORT void mulligan_end_replace(int request) {
    end_change(request);
}
