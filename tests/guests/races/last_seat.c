// Check, then act: each step is locked, but not both together.
// cc: -O0
#include "race.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int seats = 1;

static int add_seats(int change) {
    pthread_mutex_lock(&lock);
    int now = seats += change;
    pthread_mutex_unlock(&lock);
    return now;
}

static void *book(void *unused) {
    work(1000);
    if (add_seats(0) > 0) add_seats(-1);
    return unused;
}

int main(void) {
    both(book, book);
    assert(seats == 0);
}
