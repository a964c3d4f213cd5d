// A lock-free ring between two threads. The consumer spins without `pause`, so only time ends its turn.
#include "vcpus.h"

enum { SLOTS = 4096, ITEMS = 30000 };
static long slots[SLOTS];
static atomic_long head, tail;

static void *produce(void *number) {
    move_to((long)number);
    for (long item = 0; item < ITEMS; item++) {
        while (item - tail == SLOTS) __builtin_ia32_pause();
        slots[item % SLOTS] = item * item;
        head = item + 1;
    }
    return NULL;
}

int main(void) {
    pthread_t producer = start(produce, 1);
    move_to(0);
    for (long item = 0; item < ITEMS; item++) {
        while (head == item) {}
        CHECK(slots[item % SLOTS] == item * item);
        tail = item + 1;
    }
    join(producer);
    printf("took %ld in order\n", (long)tail);
}
