// libc's functions that start a program. The agent hears of each, in case it changes files without libc.
//
// A program whose environment lacks the shim gets libmulligan_files.so, which is the part of the shim that
// follows files. That takes itself out of the environment again, so the program finds what it was given.
//
// The children of vfork() come this way, so exec and spawn take no lock and allocate nothing.
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <paths.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "wrappers.h"

static const char PRELOAD[] = "LD_PRELOAD=", JOB[] = "MULLIGAN_JOB_DIR=", ADDED[] = "MULLIGAN_FOLLOWED_IN=";
static const char SHIM[] = "libmulligan_shim.so", LIBRARY[] = "libmulligan_files.so";
enum { HEADER_SIZE = 256, MOST_SCRIPTS = 4 };

// Both are kept from the start, since a script may empty its own environment.
static char job_entry[sizeof ADDED + PATH_MAX], library[PATH_MAX + sizeof LIBRARY];

static char **find(char *const *environment, const char *name) {
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, strlen(name)))
            return (char **)environment;
    return NULL;
}

static const char *value_of(char *const *environment, const char *name) {
    char **entry = find(environment, name);
    return entry ? *entry + strlen(name) : NULL;
}

const char *job_folder(void) {
    const char *given = value_of(environ, JOB);
    if (given)
        return given;
    return *job_entry ? job_entry + sizeof ADDED - 1 : value_of(environ, ADDED);
}

// In place, because main() gets the same array, and shells have an unsetenv() of their own.
static void remove_entry(char **entry) {
    for (; *entry; entry++)
        entry[0] = entry[1];
}

__attribute__((constructor)) static void keep_job(void) {
    const char *folder = job_folder(), *slash;
    Dl_info self;
    if (!folder || strlen(folder) >= PATH_MAX || !dladdr(library, &self) ||
        !(slash = strrchr(self.dli_fname, '/')) || slash - self.dli_fname >= PATH_MAX)
        return;
    stpcpy(stpcpy(job_entry, ADDED), folder);
    stpcpy(mempcpy(library, self.dli_fname, (size_t)(slash + 1 - self.dli_fname)), LIBRARY);
    char **entry = find(environ, ADDED), *ours;
    if (!entry)
        return;
    remove_entry(entry);
    if (!(entry = find(environ, PRELOAD)) || !(ours = strstr(*entry, library)) || ours[strlen(library)])
        return;
    if (ours[-1] == ':')
        ours[-1] = '\0';
    else
        remove_entry(entry);
}

static bool has_shim(char *const *environment) {
    const char *preloads = value_of(environment, PRELOAD);
    return preloads && strstr(preloads, SHIM);
}

static bool lacks_job(char *const *environment) {
    return *library && !(has_shim(environment) && find(environment, JOB)) &&
           !syscall(SYS_faccessat, AT_FDCWD, library, R_OK);
}

static bool read_at(long file, void *bytes, size_t size, uint64_t offset) {
    return syscall(SYS_pread64, file, bytes, size, offset) > 0;
}

// As `loads_no_library` in mulligan/undo/binaries.py. Another loader would fail, or leave our variables in.
static bool can_load_library(int folder, const char *path) {
    union {
        Elf64_Ehdr elf;
        char text[HEADER_SIZE + 1];
    } start;
    long file = -1;
    for (int depth = 0; depth < MOST_SCRIPTS && file < 0; depth++) {
        file = *path ? syscall(SYS_openat, folder, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
                     : syscall(SYS_fcntl, folder, F_DUPFD_CLOEXEC, 0);
        memset(&start, 0, sizeof start);
        if (file < 0)
            return false;
        if (read_at(file, start.text, HEADER_SIZE, 0) && !strncmp(start.text, "#!", 2)) {
            char *word = start.text + 2 + strspn(start.text + 2, " \t");
            word[strcspn(word, " \t\n")] = '\0';
            syscall(SYS_close, file);
            path = word;
            folder = AT_FDCWD;
            file = -1;
        }
    }
    bool can_load = memcmp(start.text, ELFMAG, SELFMAG) != 0; // a shell will run it
    for (size_t i = 0; !can_load && start.text[EI_CLASS] == ELFCLASS64 && i < start.elf.e_phnum; i++) {
        Elf64_Phdr part = {0};
        char loader[HEADER_SIZE + 1] = {0};
        can_load = read_at(file, &part, sizeof part, start.elf.e_phoff + (i * sizeof part)) &&
                   part.p_type == PT_INTERP && read_at(file, loader, HEADER_SIZE, part.p_offset) &&
                   strstr(loader, "ld-linux");
    }
    syscall(SYS_close, file);
    return can_load;
}

// Where execvp() will find it.
static const char *search(const char *name, char found[PATH_MAX]) {
    const char *rest = value_of(environ, "PATH=");
    size_t size = 0;
    for (rest = rest ? rest : _PATH_DEFPATH; !strchr(name, '/'); rest += size + 1) {
        size = strcspn(rest, ":");
        struct stat status;
        if (size + strlen(name) + 2 <= PATH_MAX) {
            stpcpy(stpcpy(mempcpy(found, rest, size), size ? "/" : ""), name);
            if (!syscall(SYS_faccessat, AT_FDCWD, found, X_OK) && stat_of(AT_FDCWD, found, 0, &status) &&
                S_ISREG(status.st_mode))
                return found;
        }
        if (!rest[size])
            break;
    }
    return name;
}

static size_t count_of(char *const *words) {
    size_t count = 0;
    while (words && words[count])
        count++;
    return count;
}

static size_t preload_size(char *const *environment) {
    const char *theirs = value_of(environment, PRELOAD);
    return sizeof PRELOAD + (theirs ? strlen(theirs) : 0) + 1 + strlen(library);
}

// Ours comes last, since a sanitizer has to be the first.
static char *write_preload(char *entry, char *const *environment) {
    const char *theirs = value_of(environment, PRELOAD);
    char *end = stpcpy(stpcpy(entry, PRELOAD), theirs ? theirs : "");
    if (!has_shim(environment))
        stpcpy(stpcpy(end, theirs ? ":" : ""), library);
    return entry;
}

static char *const *with_job(char *const *environment, size_t count, char **entries, char *preload) {
    char **end = entries, **theirs = find(environment, PRELOAD);
    write_preload(preload, environment);
    for (size_t i = 0; i < count; i++)
        *end++ = &environment[i] == theirs ? preload : environment[i];
    if (!theirs)
        *end++ = preload;
    *end++ = job_entry;
    *end = NULL;
    return entries;
}

// `call` starts the program with the environment `followed`.
#define START(name, parameters, folder, program, call)                                                       \
    FIND_NEXT_AS(name, start_##name)                                                                         \
    int start_##name parameters {                                                                            \
        int error = errno;                                                                                   \
        __attribute__((unused)) char found[PATH_MAX];                                                        \
        const char *file = program;                                                                          \
        bool adds = file && lacks_job(environment) && can_load_library(folder, file);                        \
        size_t count = adds ? count_of(environment) : 0;                                                     \
        char *entries[count + 3], preload[adds ? preload_size(environment) : 1];                             \
        char *const *followed = adds ? with_job(environment, count, entries, preload) : environment;         \
        start_t start = begin_program(folder, file, words);                                                  \
        errno = error;                                                                                       \
        int result = NEXT(name) call; /* NOLINT(bugprone-macro-parentheses) */                               \
        end_program(start);                                                                                  \
        return result;                                                                                       \
    }
// By the symbol's name, since libc declares the path never to be null.
#define WRAP_START(name, parameters, folder, program, call)                                                  \
    EXPORT int start_##name parameters __asm__(#name);                                                       \
    START(name, parameters, folder, program, call)
#define WORDS char *const words[], char *const environment[]
#define SPAWN                                                                                                \
    (pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,                               \
     const posix_spawnattr_t *settings, WORDS)

// clang-format off
WRAP_START(execve, (const char *path, WORDS), AT_FDCWD, path, (path, words, followed))
WRAP_START(execvpe, (const char *path, WORDS), AT_FDCWD, search(path, found), (path, words, followed))
WRAP_START(fexecve, (int at, WORDS), at, "", (at, words, followed))
#if __GLIBC_PREREQ(2, 34)
WRAP_START(execveat, (int at, const char *path, WORDS, int flags), at, path, (at, path, words, followed, flags))
#endif
WRAP_START(posix_spawn, SPAWN, AT_FDCWD, path, (pid, path, actions, settings, words, followed))
WRAP_START(posix_spawnp, SPAWN, AT_FDCWD, search(path, found), (pid, path, actions, settings, words, followed))
// clang-format on

EXPORT int execv(const char *path, char *const words[]) {
    return start_execve(path, words, environ);
}

EXPORT int execvp(const char *path, char *const words[]) {
    return start_execvpe(path, words, environ);
}

#define LISTED(name, start, environment)                                                                     \
    EXPORT int name(const char *path, const char *first, ...) {                                              \
        va_list list;                                                                                        \
        size_t count = 1;                                                                                    \
        va_start(list, first);                                                                               \
        while (va_arg(list, char *))                                                                         \
            count++;                                                                                         \
        va_end(list);                                                                                        \
        char *words[count + 1];                                                                              \
        words[0] = (char *)first;                                                                            \
        va_start(list, first);                                                                               \
        for (size_t i = 1; i <= count; i++)                                                                  \
            words[i] = va_arg(list, char *);                                                                 \
        char *const *given = environment;                                                                    \
        va_end(list);                                                                                        \
        return start(path, words, given);                                                                    \
    }

// clang-format off
LISTED(execl, start_execve, environ)
LISTED(execlp, start_execvpe, environ)
LISTED(execle, start_execve, va_arg(list, char *const *))
// clang-format on

static char *quote(char *end, const char *text) {
    for (*end++ = '\''; *text; text++)
        end = *text == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, text, 1);
    return stpcpy(end, "' ");
}

// libc gives its shell our own environment, so that shell starts another. Null if there is no need.
static char *followed_command(const char *command) {
    static const char SHELL[] = "exec " _PATH_BSHELL " -c ", NAME[] = "sh";
    if (!command || !lacks_job(environ))
        return NULL;
    char preload[preload_size(environ)];
    char *text = malloc((4 * (sizeof preload + sizeof job_entry + strlen(command))) + sizeof SHELL);
    if (!text)
        return NULL;
    char *end = quote(stpcpy(text, PRELOAD), write_preload(preload, environ) + sizeof PRELOAD - 1);
    end = quote(stpcpy(end, ADDED), job_entry + sizeof ADDED - 1);
    stpcpy(quote(stpcpy(end, SHELL), command), NAME);
    return text;
}

#define WRAP_SHELL(type, name, parameters, ...)                                                              \
    FIND_NEXT(name)                                                                                          \
    EXPORT type name parameters {                                                                            \
        char *followed = followed_command(command);                                                          \
        type result = NEXT(name)(followed ? followed : command, ##__VA_ARGS__);                              \
        free(followed);                                                                                      \
        return result;                                                                                       \
    }

// clang-format off
WRAP_SHELL(int, system, (const char *command))
WRAP_SHELL(FILE *, popen, (const char *command, const char *mode), mode)
// The child opens it from inside libc.
WRAP(int, posix_spawn_file_actions_addopen,
     (posix_spawn_file_actions_t *actions, int file, const char *path, int flags, mode_t mode),
     (actions, file, path, flags, mode), begin_open(AT_FDCWD, path, flags))
// clang-format on
