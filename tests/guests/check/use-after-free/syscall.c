#include "../check.h"

static void run(void) {
    int null = open("/dev/null", O_WRONLY);
    char *message = HIDE(calloc(1, 64));
    if (!fixed)
        free(HIDE(message)); // related
    sink = write(null, message, 64); // fault
    if (fixed)
        free(message);
}
