#include "../check.h"

static void run(void) {
    long *old = HIDE(calloc(8, sizeof *old));
    void *neighbour = HIDE(malloc(64));
    long *moved = realloc(HIDE(old), 5000); // related
    sink = (fixed ? moved : old)[4]; // fault
    free(moved);
    free(neighbour);
}
