// What cannot work in an ordinary user's namespace is left to the agent, which is outside it.
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

enum { CLIENT_WORDS = 6 }; // that come before the program's own

// Of the program that has the agent run another: its interpreter, and then its script.
typedef struct {
    char paths[2 * PATH_MAX];
} client_t;

// Whether the program has to run outside. If so, this fills in `client`.
bool runs_outside(const char *program, client_t *client);
// The arguments for `client->paths`. `room` is for CLIENT_WORDS more than `words` has, and a null.
char *const *client_words(client_t *client, const char *program, char *const *words, char **room);
// For a chown that has given this result, with the arguments of fchownat(). Returns the one that counts.
int after_chown(int result, int folder, const char *path, uid_t owner, gid_t group, int flags);
