#include "../check.h"

static void run(void) {
    int null = open("/dev/null", O_WRONLY);
    char *packet = HIDE(malloc(32)); // related
    strcpy(packet, "short");
    sink = write(null, packet, fixed ? 6 : 32); // fault
    free(packet);
}
