#include "../check.h"

static void *work(void *argument) {
    usleep(50000);
    return (void *)*(volatile long *)argument; // fault
}

static void run(void) {
    volatile long arguments[2] = {1, 0};
    pthread_t worker = start(work, (long *)&arguments[0]);
    arguments[fixed] = 2; // related
    pthread_join(worker, NULL);
}
