#include "../check.h"

static void run(void) {
    char *text = HIDE(calloc(1, 32)); // related
    sink = text[fixed ? 0 : -1]; // fault
    free(text);
}
