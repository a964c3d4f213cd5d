#include "../check.h"

static void run(void) {
    for (int i = 0; i < 20; i++) {
        char *name = HIDE(strdup("again and again")); // fault
        if (fixed)
            free(name);
    }
}
