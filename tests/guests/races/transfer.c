// Lock order: two transfers take the same locks in opposite orders. It hangs.
// cc: -O0
#include "race.h"

static struct account {
    pthread_mutex_t lock;
    long balance;
} accounts[2] = {{PTHREAD_MUTEX_INITIALIZER, 10}, {PTHREAD_MUTEX_INITIALIZER, 10}};

static void *transfer(void *number) {
    struct account *from = &accounts[(long)number], *to = &accounts[1 - (long)number];
    work(1000);
    pthread_mutex_lock(&from->lock);
    pthread_mutex_lock(&to->lock);
    from->balance--, to->balance++;
    pthread_mutex_unlock(&to->lock);
    pthread_mutex_unlock(&from->lock);
    return NULL;
}

int main(void) { both(transfer, transfer); }
