#include "../check.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile long counter;

static void *count(void *unused) {
    if (fixed)
        pthread_mutex_lock(&lock);
    counter++; // fault // related
    if (fixed)
        pthread_mutex_unlock(&lock);
    return unused;
}

static void run(void) { both(count, count); }
