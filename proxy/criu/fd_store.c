// Lets a CRIU that is not root's inherit thousands of sockets.
//
// CRIU keeps what it inherits in the queue of a Unix socket, one descriptor and one byte to a message, and
// finds each again by peeking at its byte. Only root can make that queue hold more than a few hundred
// messages. So when it is full, we put many descriptors into each message, each still with a byte: its index.
// CRIU holds a lock around both calls.
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { BATCH = 32 };

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(BATCH * sizeof(int))];
} control_t;

static bool is_store(int socket) {
    static const char NAME[] = "\0/criu-fdstore-";
    struct sockaddr_un address = {0};
    socklen_t size = sizeof address;
    return !syscall(SYS_getsockname, socket, &address, &size) && address.sun_family == AF_UNIX &&
           !memcmp(address.sun_path, NAME, sizeof NAME - 1);
}

static void attach(struct msghdr *message, const int *files, size_t count) {
    struct cmsghdr *header = message->msg_control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(count * sizeof *files), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), files, count * sizeof *files);
    message->msg_controllen = header->cmsg_len;
}

// Returns how many descriptors the message has, or 0 with errno.
static size_t take(int store, int flags, int files[BATCH], unsigned char *index) {
    control_t control = {0};
    struct iovec byte = {index, 1};
    struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (syscall(SYS_recvmsg, store, &message, flags | MSG_DONTWAIT) < 0)
        return 0;
    if (message.msg_flags & MSG_CTRUNC || !message.msg_controllen) {
        errno = EMFILE;
        return 0;
    }
    size_t size = control.header.cmsg_len - CMSG_LEN(0);
    memcpy(files, control.bytes + CMSG_LEN(0), size);
    return size / sizeof *files;
}

static bool put(int store, const int *files, size_t count) {
    unsigned char indices[BATCH];
    for (size_t i = 0; i < count; i++)
        indices[i] = (unsigned char)i;
    control_t control = {0};
    struct iovec bytes = {indices, count};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = &control};
    attach(&message, files, count);
    return syscall(SYS_sendmsg, store, &message, 0) >= 0;
}

// A failure fails the restore.
static bool pack(int store) {
    int *files = NULL, *more;
    size_t count = 0, taken = 1;
    for (unsigned char index; taken && (more = realloc(files, (count + BATCH) * sizeof *files));
         count += taken)
        taken = take(store, 0, (files = more) + count, &index);
    bool is_whole = !taken && errno == EAGAIN;
    for (size_t i = 0; is_whole && i < count; i += BATCH)
        is_whole = put(store, files + i, count - i < BATCH ? count - i : BATCH);
    for (size_t i = 0; i < count; i++)
        close(files[i]);
    free(files);
    return is_whole;
}

__attribute__((visibility("default"))) ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
    if (sent < 0 && errno == EAGAIN && is_store(socket) && pack(socket))
        sent = syscall(SYS_sendmsg, socket, message, flags);
    return sent;
}

__attribute__((visibility("default"))) ssize_t recvmsg(int socket, struct msghdr *message, int flags) {
    if (!(flags & MSG_PEEK) || !is_store(socket))
        return syscall(SYS_recvmsg, socket, message, flags);
    int files[BATCH];
    unsigned char index = 0;
    size_t count = take(socket, flags, files, &index);
    // It gets the lowest free number, as it would have.
    if (!count || (count > 1 && dup2(files[index], files[0]) < 0))
        return -1;
    while (--count)
        close(files[count]);
    attach(message, files, 1);
    message->msg_flags = 0;
    return 1;
}
