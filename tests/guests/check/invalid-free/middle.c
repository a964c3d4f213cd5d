#include "../check.h"

static void run(void) {
    char *text = HIDE(calloc(1, 64)); // related
    free(text + (fixed ? 0 : 16)); // fault
    sink = 0;
}
