// CRIU cannot dump an io_uring. libuv, under PyTorch's TCPStore, opens one through syscall() whatever its
// settings say, and does without when the kernel has none. So here the kernel has none.
//
// Futexes come this way too, and so do calls from allocators and signal handlers. This therefore makes the
// system call itself: looking up libc's function could allocate or take a lock.
#include <errno.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include "shim.h"

enum { ARGUMENTS = 6, LAST_ERRNO = 4095 };

static inline long enter_kernel(long number, const long words[ARGUMENTS]) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = words[3];
    register long r8 __asm__("r8") = words[4];
    register long r9 __asm__("r9") = words[5];
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(words[0]), "S"(words[1]), "d"(words[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number;
    register long x0 __asm__("x0") = words[0];
    register long x1 __asm__("x1") = words[1];
    register long x2 __asm__("x2") = words[2];
    register long x3 __asm__("x3") = words[3];
    register long x4 __asm__("x4") = words[4];
    register long x5 __asm__("x5") = words[5];
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
#error "CUDA runs only on x86-64 and AArch64"
#endif
}

EXPORT long syscall(long number, ...) {
    // As in libc, all six are taken however many were passed. The kernel ignores the rest.
    va_list list;
    va_start(list, number);
    long words[ARGUMENTS];
#pragma GCC unroll 6
    for (int i = 0; i < ARGUMENTS; i++)
        words[i] = va_arg(list, long);
    va_end(list);

    long result = number == SYS_io_uring_setup ? -ENOSYS : enter_kernel(number, words);
    if (result < 0 && result >= -LAST_ERRNO) {
        errno = (int)-result;
        return -1;
    }
    return result;
}
