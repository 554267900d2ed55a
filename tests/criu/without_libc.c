// Changes files by system calls of its own. The tests build it as a static program and as a library.
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static long enter(long number, long first, long second, long third, long fourth) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = second;
    register long x2 __asm__("x2") = third, x3 __asm__("x3") = fourth;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#endif
}

void append(const char *path) {
    long file = enter(SYS_openat, AT_FDCWD, (long)path, O_WRONLY | O_CREAT | O_APPEND, 0644);
    enter(SYS_write, file, (long)"new", 3, 0);
    enter(SYS_close, file, 0, 0, 0);
}

// `append PATH` or `remove PATH`. Without a path it does so with each that it reads, and then says so.
int main(int count, char **words) {
    char line[256] = {0};
    while (count == 3 || (count == 2 && read(0, memset(line, 0, sizeof line), sizeof line - 1) > 0)) {
        const char *path = count == 3 ? words[2] : line;
        if (words[1][0] == 'a')
            append(path);
        else
            enter(SYS_unlinkat, AT_FDCWD, (long)path, 0, 0);
        if (count == 3 || write(1, ".", 1) < 0)
            break;
    }
    return 0;
}
