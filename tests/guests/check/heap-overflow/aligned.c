#include "../check.h"

static void run(void) {
    void *block;
    if (posix_memalign(&block, 256, 100)) // related
        abort();
    ((volatile char *)HIDE(block))[fixed ? 99 : 100] = 1; // fault
    free(block);
}
