#include "../check.h"

static void run(void) {
    char *buffer = HIDE(malloc(66)); // related
    memset(buffer, 1, 68 - 2 * fixed); // fault
    free(HIDE(buffer));
}
