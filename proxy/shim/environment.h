// The environment that a program of the job is started with.
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef enum {
    TAKES_SHIM,
    FAILS_WITH_SHIM, // its loader would complain, or refuse to start it
    UNKNOWN_LOADER,  // or none: what it is given may still reach its children
} loader_t;

typedef struct {
    const char *library; // to be preloaded first, along with the job's variables; or null
    bool drops_shim;
} edit_t;

enum { MOST_ADDED = 6 }; // entries, with the null

// loaders.c
loader_t loader_of(int folder, const char *path); // an empty path means the descriptor itself

// environment.c
const char *value_of(char *const *environment, const char *name);
edit_t edit_for(char *const *environment, loader_t loader);
size_t preload_size(char *const *environment, edit_t edit);
// Writes the entries that the edit adds or replaces, and a null, whose place it returns.
char **write_edit(char *const *environment, edit_t edit, char **entries, char *preload);
// `entries` has room for MOST_ADDED more than `environment` has.
char *const *edited(char *const *environment, edit_t edit, char **entries, char *preload);
