/* Connections to the machine's services. Each learns of this process's death from the end of a socket. */
#include "sim.h"

#include <errno.h>
#include <signal.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Each open socket plus one, so that a forked child can close them and keep no service waiting. */
static _Atomic int sockets[1024];

static void replace_entry(int old, int new) {
    for (size_t i = 0; i < COUNT(sockets); i++) {
        int expected = old;
        if (atomic_compare_exchange_strong(&sockets[i], &expected, new))
            return;
    }
}

int service_connect(const char *machine_name, const char *service) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.*s-%s", SERVICE_NAME,
                          machine_name, service);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return -1;
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    if (connect(connection, (struct sockaddr *)&address,
                offsetof(struct sockaddr_un, sun_path) + 1 + length) ||
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid()) {
        close(connection);
        return -1;
    }
    replace_entry(0, connection + 1);
    return connection;
}

void service_close(int socket) {
    if (socket >= 0) {
        replace_entry(socket + 1, 0);
        close(socket);
    }
}

void service_forget_all(void) {
    for (size_t i = 0; i < COUNT(sockets); i++)
        if (sockets[i])
            service_close(sockets[i] - 1);
}

bool service_send(int socket, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t sent = send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return false;
        done += sent > 0 ? (size_t)sent : 0;
    }
    return true;
}

bool service_send_file(int socket, int file) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    char byte = 0;
    struct iovec data = {&byte, 1};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof file);
    memcpy(CMSG_DATA(header), &file, sizeof file);
    return sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

bool service_receive(int socket, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = read(socket, (char *)data + done, bytes - done);
        if (got == 0 || (got < 0 && errno != EINTR))
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

/* The process's signals belong to its own threads. */
void start_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(thread, NULL, body, argument)) {
        complain("cannot start a thread");
        abort();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
