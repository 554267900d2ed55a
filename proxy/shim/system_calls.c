// libc's syscall(). The agent hears of a change to a file that is made with it, as of those in files.c.
//
// CRIU cannot dump an io_uring. libuv, under PyTorch's TCPStore, opens one through syscall() whatever its
// settings say, and does without when the kernel has none. So here the kernel has none.
//
// Futexes come this way too, and so do calls from allocators and signal handlers. This therefore makes the
// system call itself: looking up libc's function could allocate or take a lock.
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include "changes.h"
#include "shim.h"

enum { ARGUMENTS = 6, LAST_ERRNO = 4095 };
// Older headers lack these, whose numbers are the same everywhere.
enum { OPENAT2 = 437, FCHMODAT2 = 452 };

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

// changes.c comes back here, but with no call that changes a file with a name.
static int begin_call(long number, const long words[ARGUMENTS]) {
#define NUMBER(index) ((int)words[index])
#define PATH(index) ((const char *)words[index])
    switch (number) {
    case SYS_openat:
        return begin_open(NUMBER(0), PATH(1), NUMBER(2));
    case OPENAT2:
        return PATH(2) ? begin_open(NUMBER(0), PATH(1), (int)*(const uint64_t *)PATH(2)) : NO_CHANGE;
    case SYS_truncate:
        return begin_open(AT_FDCWD, PATH(0), O_WRONLY);
    case SYS_ftruncate:
        return begin_overwrite(NUMBER(0), words[1]);
    case SYS_lseek:
        return begin_seek(NUMBER(0), words[1], NUMBER(2));
    case SYS_fallocate:
        return NUMBER(1) & ~FALLOC_FL_KEEP_SIZE ? begin_overwrite(NUMBER(0), words[2]) : NO_CHANGE;
    case SYS_pwrite64:
    case SYS_pwritev:
    case SYS_pwritev2:
        return begin_overwrite(NUMBER(0), words[3]);
    case SYS_mkdirat:
    case SYS_mknodat:
        return begin_change(CREATE, NUMBER(0), PATH(1));
    case SYS_symlinkat:
        return begin_change(CREATE, NUMBER(1), PATH(2));
    case SYS_linkat:
        return begin_link(NUMBER(0), PATH(1), NUMBER(2), PATH(3));
    case SYS_renameat:
    case SYS_renameat2:
        return begin_move(RENAME, NUMBER(0), PATH(1), NUMBER(2), PATH(3));
    case SYS_unlinkat:
        return begin_change(REMOVE, NUMBER(0), PATH(1));
    case SYS_fchmod:
    case SYS_fchown:
    case SYS_fsetxattr:
    case SYS_fremovexattr:
        return begin_status(NUMBER(0), NULL, 0);
    case SYS_setxattr:
    case SYS_removexattr:
        return begin_status(AT_FDCWD, PATH(0), 0);
    case SYS_lsetxattr:
    case SYS_lremovexattr:
        return begin_status(AT_FDCWD, PATH(0), AT_SYMLINK_NOFOLLOW);
    case SYS_fchmodat:
        return begin_status(NUMBER(0), PATH(1), 0);
    case FCHMODAT2:
    case SYS_utimensat:
        return begin_status(NUMBER(0), PATH(1), NUMBER(3));
    case SYS_fchownat:
        return begin_status(NUMBER(0), PATH(1), NUMBER(4));
#ifdef __x86_64__
    case SYS_open:
        return begin_open(AT_FDCWD, PATH(0), NUMBER(1));
    case SYS_creat:
        return begin_open(AT_FDCWD, PATH(0), O_WRONLY | O_CREAT | O_TRUNC);
    case SYS_mkdir:
    case SYS_mknod:
        return begin_change(CREATE, AT_FDCWD, PATH(0));
    case SYS_symlink:
        return begin_change(CREATE, AT_FDCWD, PATH(1));
    case SYS_link:
        return begin_link(AT_FDCWD, PATH(0), AT_FDCWD, PATH(1));
    case SYS_rename:
        return begin_move(RENAME, AT_FDCWD, PATH(0), AT_FDCWD, PATH(1));
    case SYS_unlink:
    case SYS_rmdir:
        return begin_change(REMOVE, AT_FDCWD, PATH(0));
    case SYS_chmod:
    case SYS_chown:
    case SYS_utime:
    case SYS_utimes:
        return begin_status(AT_FDCWD, PATH(0), 0);
    case SYS_lchown:
        return begin_status(AT_FDCWD, PATH(0), AT_SYMLINK_NOFOLLOW);
    case SYS_futimesat:
        return begin_status(NUMBER(0), PATH(1), 0);
#endif
    default:
        return NO_CHANGE;
    }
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

    int request = begin_call(number, words);
    long result = number == SYS_io_uring_setup ? -ENOSYS : enter_kernel(number, words);
    end_change(request);
    if (result < 0 && result >= -LAST_ERRNO) {
        errno = (int)-result;
        return -1;
    }
    return result;
}
