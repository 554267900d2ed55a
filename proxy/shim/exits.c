// What only the job's own processes know of a trainer's end: its status, which before Linux 6.15 goes when
// its parent reaps it, and who has sent it a signal. Each is noted first, in a FIFO that the agent keeps for
// that trainer. The other end is mulligan/agent/exit_watcher.py.
//
// Signal handlers come this way, so this takes no lock and allocates nothing.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "wrappers.h"

enum { DIGITS = 10, LISTING_BYTES = 512 };

static bool has_lost_worker;

// Returns where a FIFO's name goes, or NULL outside a job.
static char *write_folder(char path[PATH_MAX]) {
    static const char FOLDER[] = "/exits/";
    const char *job = mulligan_variable("MULLIGAN_JOB_DIR");
    return job && strlen(job) + sizeof FOLDER + DIGITS <= PATH_MAX ? stpcpy(stpcpy(path, job), FOLDER) : NULL;
}

void note_exit(pid_t trainer, mg_exit_kind kind, int value, int64_t detail) {
    char path[PATH_MAX], *digits = write_folder(path);
    if (kind == MG_WORKER_DIED)
        STORE(has_lost_worker, true);
    if (!digits)
        return;
    digits[DIGITS] = '\0';
    for (int at = DIGITS; at--; trainer /= 10)
        digits[at] = (char)('0' + trainer % 10);
    int error = errno;
    long fifo = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_NONBLOCK | O_CLOEXEC); // with no SIGPIPE
    if (fifo >= 0) {
        const mg_exit_note note = {.kind = kind, .value = value, .detail = detail};
        syscall(SYS_write, fifo, &note, sizeof note);
        syscall(SYS_close, fifo);
    }
    errno = error;
}

static void note_sender(pid_t target, int number) {
    note_exit(target, MG_SIGNALLED, number, getpid());
    if (target != getpid() && !LOAD(attachment.channel)) // like pkill, it acts for the script that ran it
        note_exit(target, MG_SIGNALLED, number, getppid());
}

static void note_for_group(pid_t group, int number) {
    char path[PATH_MAX];
    _Alignas(struct dirent64) char listing[LISTING_BYTES];
    int error = errno;
    long folder = write_folder(path) ? syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC) : -1, size;
    while (folder >= 0 && (size = syscall(SYS_getdents64, folder, listing, sizeof listing)) > 0) {
        for (long at = 0; at < size; at += ((struct dirent64 *)(listing + at))->d_reclen) {
            pid_t trainer = (pid_t)strtol(listing + at + offsetof(struct dirent64, d_name), NULL, 10);
            if (trainer && getpgid(trainer) == group)
                note_sender(trainer, number);
        }
    }
    if (folder >= 0)
        syscall(SYS_close, folder);
    errno = error;
}

// `target` is as for kill().
static int note_signal(long target, int number) {
    if (number && target > 0)
        note_sender((pid_t)target, number);
    else if (number)
        note_for_group(target ? (pid_t)-target : getpgrp(), number);
    return NO_CHANGE;
}

// Says that the script has finished a file, in the step in which it crashed before a rewind. An exception
// closes files that it has not finished.
static int begin_close(int file) {
    const mg_channel *channel = LOAD(attachment.channel);
    if (!channel || !channel->crash_step || channel->crash_step != channel->iterations_logged)
        return NO_CHANGE;
    int error = errno, request = NO_CHANGE;
    bool is_written = (syscall(SYS_fcntl, file, F_GETFL) & O_ACCMODE) != O_RDONLY;
    if (is_written && channel->crash_pid == getpid() && !LOAD(has_lost_worker))
        request = announce_descriptor(CLOSE, file);
    errno = error;
    return request;
}

// clang-format off
WRAP(int, close, (int file), (file), begin_close(file))
WRAP(int, kill, (pid_t target, int number), (target, number), note_signal(target, number))
WRAP(int, killpg, (pid_t group, int number), (group, number), note_signal(-(long)group, number))
// clang-format on

FIND_NEXT(wait4)

// Looks at the child before it reaps it, so the agent finds either the child or the note.
EXPORT pid_t wait4(pid_t wanted, int *status, int options, struct rusage *usage) {
    idtype_t type = wanted > 0 ? P_PID : wanted == -1 ? P_ALL : P_PGID;
    id_t id = wanted > 0 ? (id_t)wanted : wanted ? -(id_t)wanted : (id_t)getpgrp();
    for (int error = errno;; errno = error) {
        siginfo_t child = {.si_signo = 0};
        if (waitid(type, id, &child, options | WEXITED | WNOWAIT))
            return -1;
        if (!child.si_pid)
            return 0;
        if (child.si_code == CLD_EXITED)
            note_exit(child.si_pid, MG_REAPED, W_EXITCODE(child.si_status, 0), 0);
        else if (child.si_code == CLD_KILLED || child.si_code == CLD_DUMPED)
            note_exit(child.si_pid, MG_REAPED, W_EXITCODE(0, child.si_status), 0);
        pid_t reaped = NEXT(wait4)(child.si_pid, status, options | WNOHANG, usage);
        if (reaped > 0 || (reaped < 0 && errno != ECHILD)) // or else another thread was quicker
            return reaped;
    }
}

EXPORT pid_t wait3(int *status, int options, struct rusage *usage) {
    return wait4(-1, status, options, usage);
}

EXPORT pid_t waitpid(pid_t wanted, int *status, int options) {
    return wait4(wanted, status, options, NULL);
}

EXPORT pid_t wait(int *status) {
    return wait4(-1, status, 0, NULL);
}
