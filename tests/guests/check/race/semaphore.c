#include "../check.h"
#include <semaphore.h>

static sem_t ready;
static volatile char *message;

static void *produce(void *unused) {
    message[7] = 1; // related
    sem_post(&ready);
    return unused;
}

static void *consume(void *unused) {
    fixed ? sem_wait(&ready) : usleep(50000);
    sink = message[7]; // fault
    return unused;
}

static void run(void) {
    message = calloc(1, 16);
    sem_init(&ready, 0, 0);
    both(produce, consume);
}
