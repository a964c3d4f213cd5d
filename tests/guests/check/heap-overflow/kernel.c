#include "../check.h"

static void run(void) {
    int zero = open("/dev/zero", O_RDONLY);
    char *buffer = HIDE(malloc(17)); // related
    sink = read(zero, buffer, fixed ? 17 : 20); // fault
    free(buffer);
}
