#include "../check.h"

static void run(void) {
    char *name = HIDE(strdup("a name that is longer than the allocator's own words"));
    if (!fixed)
        free(HIDE(name)); // related
    sink = strlen(name + 20); // fault
    if (fixed)
        free(name);
}
