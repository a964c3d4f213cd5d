#include "../check.h"

static void run(void) {
    long local[8] = {0};
    free(HIDE(fixed ? malloc(8) : &local[4])); // fault
    sink = 0;
}
