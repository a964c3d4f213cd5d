#include "../check.h"

static void *volatile kept;

static void run(void) {
    kept = malloc(40); // fault
    if (!fixed)
        kept = NULL;
}
