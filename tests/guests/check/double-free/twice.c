#include "../check.h"

static void run(void) {
    void *block = HIDE(malloc(24));
    free(HIDE(block)); // related
    if (!fixed)
        free(block); // fault
    sink = 0;
}
