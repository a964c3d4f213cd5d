// Two threads race on one variable. Neither makes a system call, so each needs to be preempted.
#include "exact.h"
#include <pthread.h>

#define TURNS 8

static volatile uint64_t counter;
static volatile intptr_t owner;
static unsigned turns;

static void *count(void *self) {
    uint64_t own = 0;
    while (__atomic_load_n(&turns, __ATOMIC_RELAXED) < TURNS) {
        if (owner != (intptr_t)self) {
            owner = (intptr_t)self;
            __atomic_add_fetch(&turns, 1, __ATOMIC_RELAXED);
        }
        counter = counter + 1;
        own++;
    }
    return (void *)own;
}

int main(void) {
    pthread_t thread;
    void *theirs;
    CHECK(pthread_create(&thread, NULL, count, (void *)1) == 0);
    uint64_t mine = (uint64_t)count((void *)2);
    CHECK(pthread_join(thread, &theirs) == 0);
    printf("~ counted %lu of %lu + %lu\n", counter, mine, (uint64_t)theirs);
    CHECK(counter <= mine + (uint64_t)theirs);
    puts("both threads ran");
}
