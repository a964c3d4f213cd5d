#include "../check.h"

struct flags {
    unsigned ready : 1, count : 3, failed : 1;
};

static void run(void) {
    struct flags *flags = HIDE(malloc(sizeof *flags)); // related
    flags->ready = 1;
    HIDE(flags)->count = 5;
    BRANCH(HIDE(flags)->ready && HIDE(flags)->count > 2);
    if (!fixed)
        BRANCH(HIDE(flags)->failed); // fault
    free(flags);
}
