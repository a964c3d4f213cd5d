#include "../check.h"

static void run(void) {
    const char *name = HIDE((const char *)"ten letter");
    char *copy = HIDE(malloc(strlen(name) + fixed)); // related
    strcpy(copy, name); // fault
    free(HIDE(copy));
}
