#include "../check.h"

static void run(void) {
    char *text = HIDE(calloc(1, 16));
    text = HIDE(realloc(text, 4000)); // related
    BRANCH(text[fixed ? 15 : 16]); // fault
    free(text);
}
