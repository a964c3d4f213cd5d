#include "../check.h"

static pthread_barrier_t barrier;
static volatile char parts[2];

static void *first(void *unused) {
    parts[0] = 1; // related
    if (fixed)
        pthread_barrier_wait(&barrier);
    return unused;
}

static void *second(void *unused) {
    parts[1] = 1;
    fixed ? pthread_barrier_wait(&barrier) : usleep(50000);
    sink = parts[0]; // fault
    return unused;
}

static void run(void) {
    pthread_barrier_init(&barrier, NULL, 2);
    both(first, second);
}
