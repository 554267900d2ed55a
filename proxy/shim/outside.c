// The other side is mulligan/agent/outside_server.py. It takes no lock and allocates nothing.
#include "outside.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "changes.h"
#include "shim.h"

// ssh insists that root owns its settings, Kerberos keeps tickets for each namespace, and ACLs name other
// users.
static const char *const BY_NAME[] = {"ssh", "kinit", "klist", "kdestroy", "getfacl", "setfacl"};

// Only an ordinary user's job has this socket.
static int connect_outside(void) {
    const char *folder = mulligan_variable("MULLIGAN_JOB_DIR");
    long at = folder ? syscall(SYS_openat, AT_FDCWD, folder, O_PATH | O_CLOEXEC) : -1;
    if (at < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%ld/outside.sock", at);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection >= 0 && syscall(SYS_connect, connection, &address, sizeof address)) {
        syscall(SYS_close, connection);
        connection = -1;
    }
    syscall(SYS_close, at);
    return connection;
}

// Returns the size of the answer. There is none for a process that is not in the job's own namespace.
static size_t exchange(const struct msghdr *request, void *answer, size_t most) {
    int connection = connect_outside();
    if (connection < 0)
        return 0;
    size_t size = 0;
    for (ssize_t got = sendmsg(connection, request, MSG_NOSIGNAL); got > 0 || (got < 0 && errno == EINTR);) {
        got = recv(connection, (char *)answer + size, most - size, 0);
        size += got > 0 ? (size_t)got : 0;
    }
    syscall(SYS_close, connection);
    return size;
}

// As `gains_rights` in mulligan/criu/rights.py.
static bool gains_rights(const char *program) {
    struct stat status;
    return stat_of(AT_FDCWD, program, 0, &status) && S_ISREG(status.st_mode) &&
           (status.st_mode & (S_ISUID | S_ISGID) ||
            syscall(SYS_getxattr, program, "security.capability", NULL, 0) > 0);
}

static bool is_named(const char *program) {
    const char *slash = strrchr(program, '/');
    for (size_t i = 0; i < sizeof BY_NAME / sizeof *BY_NAME; i++)
        if (!strcmp(slash + 1, BY_NAME[i]))
            return true;
    return false;
}

bool runs_outside(const char *program, client_t *client) {
    // A process that has given up gaining rights may have confined itself, and stays so.
    if (!program || !strchr(program, '/') || !(is_named(program) || gains_rights(program)) ||
        syscall(SYS_faccessat, AT_FDCWD, program, X_OK) || prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0))
        return false;
    struct iovec text = {"?", 1};
    size_t size =
        exchange(&(struct msghdr){.msg_iov = &text, .msg_iovlen = 1}, client->paths, sizeof client->paths);
    return size && size < sizeof client->paths && !client->paths[size - 1];
}

char *const *client_words(client_t *client, const char *program, char *const *words, char **room) {
    char *script = client->paths + strlen(client->paths) + 1, **end = room;
    char *const first[CLIENT_WORDS] = {
        client->paths, "-I", "-S", script, (char *)mulligan_variable("MULLIGAN_JOB_DIR"), (char *)program};
    for (size_t i = 0; i < CLIENT_WORDS; i++)
        *end++ = first[i];
    while (words && *words)
        *end++ = *words++;
    *end = NULL;
    return room;
}

// In the namespace, every user and group but the job's own is invalid.
int after_chown(int result, int folder, const char *path, uid_t owner, gid_t group, int flags) {
    if (!result || errno != EINVAL)
        return result;
    int how = O_PATH | O_CLOEXEC | (flags & AT_SYMLINK_NOFOLLOW ? O_NOFOLLOW : 0), error = EINVAL;
    int file =
        *path || folder == AT_FDCWD ? (int)syscall(SYS_openat, folder, *path ? path : ".", how) : folder;
    unsigned ids[] = {owner, group};
    struct iovec parts[] = {{"c", 1}, {ids, sizeof ids}};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof file)];
    } control = {
        .header = {.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(control.bytes + CMSG_LEN(0), &file, sizeof file);
    struct msghdr request = {
        .msg_iov = parts, .msg_iovlen = 2, .msg_control = &control, .msg_controllen = sizeof control};
    if (file >= 0)
        exchange(&request, &error, sizeof error);
    if (file >= 0 && file != folder)
        syscall(SYS_close, file);
    errno = error;
    return error ? -1 : 0;
}
