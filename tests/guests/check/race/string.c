#include "../check.h"

static char names[2][32];

static void *rename_it(void *unused) {
    strcpy(names[0], HIDE((const char *)"a new name")); // related
    return HIDE(unused);
}

static void *measure(void *unused) {
    usleep(50000);
    sink = strlen(names[fixed]); // fault
    return unused;
}

static void run(void) { both(rename_it, measure); }
