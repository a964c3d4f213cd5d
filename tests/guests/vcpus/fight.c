// Two threads compute, and each keeps its result in the same page as the other.
#include "vcpus.h"

static long rounds;
static volatile uint64_t results[2][8];

static void *compute(void *number) {
    volatile uint64_t *result = results[(long)number];
    move_to((long)number);
    for (long round = 0; round < rounds; round++) *result = *result * 3 + round;
    return NULL;
}

int main(int argc, char **argv) {
    rounds = argc > 1 ? atol(argv[1]) : 10000000;
    pthread_t threads[] = {start(compute, 0), start(compute, 1)};
    for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
    printf("%lx %lx\n", results[0][0], results[1][0]);
}
