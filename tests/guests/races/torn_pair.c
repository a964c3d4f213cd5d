// A reader sees half of an update to two fields, which only the writer locks.
// cc: -O0
#include "race.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile struct {
    long start, end;
} range = {0, 10};

static void *shift(void *unused) {
    work(1000);
    pthread_mutex_lock(&lock);
    range.start += 100, range.end += 100;
    pthread_mutex_unlock(&lock);
    return unused;
}

static void *measure(void *unused) {
    work(1000);
    assert(range.end - range.start == 10);
    return unused;
}

int main(void) { both(shift, measure); }
