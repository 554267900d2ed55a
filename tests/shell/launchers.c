// Programs and a library for test_launch_scripts.py.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef LIBRARY
// As a preloaded NCCL does, this has one of the shim's names.
int ncclGroupStart(void) {
    return 99;
}
#else
// With arguments, it runs them without LD_PRELOAD. With none, it writes past a block.
int main(int count, char **words) {
    if (count == 1) {
        volatile char *block = malloc(1);
        block[count] = 0;
        free((void *)block);
        return 0;
    }
    unsetenv("LD_PRELOAD");
    execvp(words[1], words + 1);
    perror(words[1]);
    return 1;
}
#endif
