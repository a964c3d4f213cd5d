// Fills a heap of MIB mebibytes, leaves it alone for MILLISECONDS of other work, and crashes.
#include "slices.h"
#include <time.h>

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    size_t size = (size_t)atoi(arguments[1]) << 20;
    uint8_t *heap = malloc(size), hot[2 * PAGE];
    fill(heap, size, 1);
    puts("the heap is full");
    unsigned round = 0;
    for (long end = milliseconds() + atoi(arguments[2]); milliseconds() < end; usleep(5000)) {
        fill(hot, sizeof hot, ++round);
        show("working", hot, sizeof hot);
    }
    show("the last page", heap + size - PAGE, PAGE);
    *(volatile char *)(uintptr_t)(count - 3) = 0;
}
