#include "../check.h"
#include <sys/wait.h>

static void run(void) {
    long *inherited = HIDE(calloc(8, sizeof *inherited));
    if (!fixed)
        free(HIDE(inherited)); // related
    if (fork() == 0)
        sink = inherited[4]; // fault
    wait(NULL);
    if (fixed)
        free(inherited);
}
