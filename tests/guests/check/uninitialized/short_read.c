#include "../check.h"

static void run(void) {
    int ends[2];
    char *buffer = HIDE(malloc(64)); // related
    // Zeros, so that the kernel changes no byte of a fresh heap.
    if (pipe(ends) || write(ends[1], "\0\0\0", 4) != 4 || read(ends[0], buffer, 64) != 4)
        abort();
    BRANCH(buffer[fixed ? 3 : 4]); // fault
    free(buffer);
}
