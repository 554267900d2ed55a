// Requests to the agent. Shared with the NVML stand-in.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "shim.h"

int connect_to_agent(void) {
    const char *folder = mulligan_variable("MULLIGAN_JOB_DIR");
    int folder_file = folder ? open(folder, O_PATH | O_CLOEXEC) : -1;
    if (folder_file < 0)
        return -1;
    // Through the descriptor, because the folder's path may be longer than a socket's can be.
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/agent.sock", folder_file);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof address)) {
        close(connection);
        connection = -1;
    }
    close(folder_file);
    return connection;
}

// A request is a list of strings, each with its NUL, and ends with an empty one.
void send_string(int connection, const char *text) {
    for (size_t left = strlen(text) + 1; left;) {
        ssize_t sent = send(connection, text, left, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return; // the agent has gone, which the next read shows
        if (sent > 0) {
            text += sent;
            left -= (size_t)sent;
        }
    }
}

bool tell_agent(const char *const *request, bool waits) {
    int connection = connect_to_agent();
    if (connection < 0)
        return false;
    do
        send_string(connection, *request);
    while (**request++);
    for (char none; waits && read(connection, &none, 1) < 0 && errno == EINTR;) {
    }
    close(connection);
    return true;
}

void report_once(const char *problem, const char *name, const char *detail) {
    if (!tell_agent((const char *[]){"report", problem, name, detail, ""}, false))
        dprintf(STDERR_FILENO, "mulligan: %s\n", detail);
}
