#include "../check.h"

static long global[8];

static void run(void) {
    free(HIDE(fixed ? NULL : &global[4])); // fault
    sink = 0;
}
