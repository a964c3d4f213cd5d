#include "../check.h"

static void run(void) {
    double *real = HIDE(malloc(sizeof *real)); // related
    if (fixed)
        *real = 1;
    BRANCH(*HIDE(real) * 2.5 > 1.0); // fault
    free(real);
}
