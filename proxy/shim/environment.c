// Keeps the job's programs under Mulligan, whatever environment they are started with.
//
// A program that would lack the shim or one of the job's variables is given them under other names. The shim
// takes these out again as it loads, so the program finds just the environment that it was meant to have.
// With MULLIGAN_SHIM=off it gets libmulligan_files.so instead, which is the part that follows files.
//
// The children of vfork() come this way, so only the constructor allocates.
#include "environment.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

static const char PRELOAD[] = "LD_PRELOAD", ADDED[] = "MULLIGAN_ADDED_", SEPARATORS[] = ": ";
static const char SHIM[] = "/libmulligan_shim.so", FILES[] = "/libmulligan_files.so";
// As in mulligan/agent/environment.py.
static const char *const NAMES[] = {"MULLIGAN_JOB_DIR", "MULLIGAN_GPUS", "MULLIGAN_COPY_BUDGET",
                                    "MULLIGAN_PYTHONPATH"};
enum { NAME_COUNT = sizeof NAMES / sizeof *NAMES };
_Static_assert(NAME_COUNT + 2 == MOST_ADDED, "LD_PRELOAD and the null are the others");

// Kept from the start, since a script may empty its own environment. Each entry begins with ADDED.
static char *kept[NAME_COUNT + 1], *shim_path, *files_path;

static const char *after(const char *text, const char *start) {
    return text && !strncmp(text, start, strlen(start)) ? text + strlen(start) : NULL;
}

static const char *prefixed_value(char *const *environment, const char *prefix, const char *name) {
    const char *value = NULL;
    for (; !value && environment && *environment; environment++)
        value = after(after(after(*environment, prefix), name), "=");
    return value;
}

const char *value_of(char *const *environment, const char *name) {
    return prefixed_value(environment, "", name);
}

// Another library's constructor may come before ours.
const char *mulligan_variable(const char *name) {
    const char *value = value_of(environ, name);
    value = value ? value : prefixed_value(kept, ADDED, name);
    return value ? value : prefixed_value(environ, ADDED, name);
}

static bool is_edited(char *const *environment) {
    return prefixed_value(environment, ADDED, NAMES[0]);
}

// In place, because main() gets the same array, and shells have an unsetenv() of their own.
static void undo_edit(const char *library) {
    char **end = environ, **entry = environ, *theirs;
    for (; *entry; entry++) {
        const char *rest = after(after(after(*entry, PRELOAD), "="), library);
        if (rest && *rest == ':' && asprintf(&theirs, "%s=%s", PRELOAD, rest + 1) > 0)
            *end++ = theirs;
        else if (!after(*entry, ADDED) && (!rest || *rest))
            *end++ = *entry;
    }
    // As unsetenv() leaves it. Go takes anything else that follows the first null for the auxiliary vector.
    while (end < entry)
        *end++ = NULL;
}

__attribute__((constructor)) static void keep_job(void) {
    const char *slash;
    Dl_info self;
    if (!mulligan_variable(NAMES[0]) || !dladdr((void *)kept, &self) ||
        !(slash = strrchr(self.dli_fname, '/')))
        return;
    int folder = (int)(slash - self.dli_fname);
    if (asprintf(&shim_path, "%.*s%s", folder, self.dli_fname, SHIM) < 0 ||
        asprintf(&files_path, "%.*s%s", folder, self.dli_fname, FILES) < 0)
        return;
    char **end = kept, *entry;
    for (size_t i = 0; i < NAME_COUNT; i++) {
        const char *value = mulligan_variable(NAMES[i]);
        if (value && asprintf(&entry, "%s%s=%s", ADDED, NAMES[i], value) > 0)
            *end++ = entry;
    }
    if (is_edited(environ))
        undo_edit(self.dli_fname);
}

// Of any build: a job may start another.
static bool starts_with_shim(const char *preloads) {
    size_t size = strcspn(preloads, SEPARATORS);
    return size >= strlen(SHIM) && after(preloads + size - strlen(SHIM), SHIM);
}

// The shim has to be the first, or a preloaded NCCL or cuBLAS would take its calls.
static bool is_complete(char *const *environment) {
    for (size_t i = 0; i < NAME_COUNT; i++)
        if (prefixed_value(kept, ADDED, NAMES[i]) && !value_of(environment, NAMES[i]))
            return false;
    const char *preloads = value_of(environment, PRELOAD);
    return preloads && starts_with_shim(preloads);
}

// AddressSanitizer insists on being the first too, but only needs to come before other allocators.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
EXPORT const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

edit_t edit_for(char *const *environment, loader_t loader) {
    if (!*kept || is_edited(environment))
        return (edit_t){0};
    const char *setting = value_of(environment, "MULLIGAN_SHIM"), *preloads = value_of(environment, PRELOAD);
    bool is_off = setting && !strcmp(setting, "off");
    const char *library = is_off ? files_path : shim_path;
    if (syscall(SYS_faccessat, AT_FDCWD, library, R_OK)) // as in a container
        loader = FAILS_WITH_SHIM;
    bool adds = loader == TAKES_SHIM && (is_off || !is_complete(environment));
    return (edit_t){adds ? library : NULL,
                    (is_off || loader == FAILS_WITH_SHIM) && preloads && strstr(preloads, SHIM)};
}

size_t preload_size(char *const *environment, edit_t edit) {
    const char *theirs = value_of(environment, PRELOAD);
    return sizeof PRELOAD + (edit.library ? strlen(edit.library) + 1 : 0) + (theirs ? strlen(theirs) : 0) + 1;
}

static void copy_without_shim(char *start, const char *preloads) {
    char *end = start;
    for (size_t size; *(preloads += strspn(preloads, SEPARATORS)); preloads += size) {
        size = strcspn(preloads, SEPARATORS);
        if (!starts_with_shim(preloads))
            end = mempcpy(stpcpy(end, end == start ? "" : ":"), preloads, size);
    }
    *end = '\0';
}

char **write_edit(char *const *environment, edit_t edit, char **entries, char *preload) {
    const char *theirs = value_of(environment, PRELOAD);
    char *end = stpcpy(stpcpy(stpcpy(preload, PRELOAD), "="), edit.library ? edit.library : "");
    end = stpcpy(end, theirs && edit.library ? ":" : "");
    if (theirs && edit.drops_shim)
        copy_without_shim(end, theirs);
    else if (theirs)
        stpcpy(end, theirs);
    *entries++ = preload;
    for (char **entry = kept; edit.library && *entry; entry++)
        *entries++ = *entry;
    *entries = NULL;
    return entries;
}

char *const *edited(char *const *environment, edit_t edit, char **entries, char *preload) {
    char **end = entries;
    bool is_written = false;
    for (char *const *entry = environment; entry && *entry; entry++) {
        if (!after(after(*entry, PRELOAD), "=")) {
            *end++ = *entry;
        } else if (!is_written) {
            end = write_edit(environment, edit, end, preload);
            is_written = true;
        }
    }
    *end = NULL;
    if (!is_written)
        write_edit(environment, edit, end, preload);
    return entries;
}
