#include "../check.h"

static void run(void) {
    char *large = HIDE(calloc(1, 4 << 20));
    if (!fixed)
        free(HIDE(large)); // related
    sink = large[1 << 20]; // fault
    if (fixed)
        free(large);
}
