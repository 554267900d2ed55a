// Preloaded into CRIU, this gives it the send buffers of a machine with the usual net.core.wmem_max.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int socket, int level, int option, const void *value, socklen_t size) {
    static const int most = 212992;
    if (level == SOL_SOCKET && option == SO_SNDBUF && *(const int *)value > most)
        value = &most;
    return (int)syscall(SYS_setsockopt, socket, level, option, value, size);
}
