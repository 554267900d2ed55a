// How the wrappers of libc tell the agent what the job does with its files.
#pragma once
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/types.h>

// As `Change` in mulligan/undo/recorder.py.
typedef enum {
    CREATE = 'c', // fails if the name is taken
    APPEND = 'a',
    WRITE = 'w',
    TRUNCATE = 't',
    REMOVE = 'r',
    RENAME = 'm',
    LINK = 'l',
    STATUS = 's', // the mode, the owner, the times or an extended attribute
    LOOK = 'o',
    LIST = 'd',
    PROGRAM = 'x',
    CLOSE = 'z', // only in the step of a crash: see exits.c
} change_t;

enum { NO_CHANGE = -1 };

// Each returns when the agent has kept what the change destroys. The result is for end_change(), which
// follows the change itself. None of them alters errno.
int begin_change(change_t change, int folder, const char *path);
int begin_open(int folder, const char *path, int flags);
int begin_move(change_t change, int old_folder, const char *old_path, int new_folder, const char *new_path);
int begin_link(int old_folder, const char *old_path, int new_folder, const char *new_path);
// The descriptor is about to be cut at `offset`, or to write there.
int begin_overwrite(int file, off_t offset);
int begin_seek(int file, off_t offset, int from);
// With the flags of fstatat(). A null or empty path means the descriptor itself.
int begin_status(int folder, const char *path, int flags);
void end_change(int request);

// The agent tells by `reply` being closed that the program has started.
typedef struct {
    int request, reply;
} start_t;
start_t begin_program(int folder, const char *path, char *const words[]);
void end_program(start_t start);

// Returns the `result` of the call that gave this status.
int after_stat(int result, int folder, const char *path, int flags, const struct stat *status);
// `path` may be null.
void after_open(change_t look, int file, const char *path);

// These may alter errno.
int announce(change_t change, int folder, const char *path, bool follows);
int announce_descriptor(change_t change, int file);
bool stat_of(int folder, const char *path, int flags, struct stat *status);
// A file that was last changed before this is of no interest.
time_t looks_matter_since(void);
