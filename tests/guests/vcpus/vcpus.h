// Shared by the programs that test several vCPUs. They print the same on any number of cores.
#pragma once

#include "exact/exact.h"
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

// Moves the calling thread to a CPU, so that threads with different numbers do not share one.
static inline void move_to(long number) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(number % sysconf(_SC_NPROCESSORS_ONLN), &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

static inline pthread_t start(void *(*work)(void *), long number) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, (void *)number) == 0);
    return thread;
}

static inline long join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}
