#include "../check.h"

static void run(void) {
    char *from = HIDE(calloc(1, 200));
    char *to = HIDE(malloc(98)); // related
    memcpy(to, from, 100 - 2 * fixed); // fault
    free(HIDE(to));
    free(from);
}
