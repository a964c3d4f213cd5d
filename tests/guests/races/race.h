// Shared by ten programs, each of which has one classic race that seldom shows.
#pragma once

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Some work that touches no shared memory.
static inline void work(long rounds) {
    for (volatile long i = 0; i < rounds; i++) {}
}

// Runs two functions, each in a thread of its own.
static inline void both(void *(*one)(void *), void *(*other)(void *)) {
    pthread_t threads[2];
    pthread_create(&threads[0], NULL, one, (void *)0);
    pthread_create(&threads[1], NULL, other, (void *)1);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
}
