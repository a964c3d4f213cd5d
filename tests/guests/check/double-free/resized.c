#include "../check.h"

static void run(void) {
    void *old = HIDE(malloc(24)), *neighbour = HIDE(malloc(24));
    void *moved = HIDE(realloc(HIDE(old), 5000)); // related
    if (!fixed)
        free(old); // fault
    free(moved);
    free(neighbour);
}
