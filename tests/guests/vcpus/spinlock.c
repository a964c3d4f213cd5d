// Three threads count under a spinlock, and now and then hold it for long.
#include "vcpus.h"

enum { THREADS = 3, ROUNDS = 20000 };
static atomic_flag lock = ATOMIC_FLAG_INIT;
static volatile long counter;

static void *add(void *number) {
    move_to((long)number);
    for (int round = 0; round < ROUNDS; round++) {
        while (atomic_flag_test_and_set(&lock)) __builtin_ia32_pause();
        long seen = counter;
        if (round % 4000 == 0) hot_loop();
        counter = seen + 1;
        atomic_flag_clear(&lock);
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++) threads[i] = start(add, i);
    for (long i = 0; i < THREADS; i++) join(threads[i]);
    printf("counted %ld\n", counter);
    CHECK(counter == THREADS * ROUNDS);
}
