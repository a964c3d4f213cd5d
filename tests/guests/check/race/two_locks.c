#include "../check.h"

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static volatile int balance;

static void pay(pthread_mutex_t *lock) {
    pthread_mutex_lock(lock);
    balance += 5; // fault // related
    pthread_mutex_unlock(lock);
}

static void *first(void *unused) { return pay(&locks[0]), unused; }
static void *second(void *unused) { return pay(&locks[!fixed]), unused; }
static void run(void) { both(first, second); }
