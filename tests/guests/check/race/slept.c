#include "../check.h"

static volatile int result;

static void *work(void *unused) {
    result = 42; // related
    puts("the lock of stdout orders nothing");
    return unused;
}

static void run(void) {
    pthread_t worker = start(work, NULL);
    usleep(100000);
    puts("nor does a sleep");
    if (fixed)
        pthread_join(worker, NULL);
    sink = result; // fault
    if (!fixed)
        pthread_join(worker, NULL);
}
