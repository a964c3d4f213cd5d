#include "../check.h"

static void run(void) {
    char *text = HIDE(calloc(1, 100));
    text = HIDE(realloc(text, 50)); // related
    sink = text[fixed ? 49 : 51]; // fault
    free(text);
}
