#include "../check.h"

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static volatile int entries;

static void *add(void *unused) {
    fixed ? pthread_rwlock_wrlock(&lock) : pthread_rwlock_rdlock(&lock);
    entries++; // fault // related
    pthread_rwlock_unlock(&lock);
    return unused;
}

static void run(void) { both(add, add); }
