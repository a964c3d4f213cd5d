#include "../check.h"

static void run(void) {
    char *text = HIDE(malloc(64)); // related
    memcpy(text, "abc", 3 + fixed);
    BRANCH(strcmp(HIDE(text), HIDE((const char *)"abc"))); // fault
    free(text);
}
