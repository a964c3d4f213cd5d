// Two threads read, compute and write one counter, and then make a system call. An update is lost
// only if a thread is preempted between two calls.
#include "exact.h"
#include <pthread.h>

// A thread must outlast its time slice, also on a fast CPU.
enum { ROUNDS = 5000, WORK = 5000, ATTEMPTS = 50 };
static volatile long counter;

static void *add(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        long seen = counter;
        for (volatile int i = 0; i < WORK; i++) {
        }
        counter = seen + 1;
        getppid();
    }
    return unused;
}

int main(void) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        pthread_t thread;
        counter = 0;
        CHECK(pthread_create(&thread, NULL, add, NULL) == 0);
        add(NULL);
        CHECK(pthread_join(thread, NULL) == 0);
        if (counter != 2 * ROUNDS) {
            printf("~ attempt %d\nan update was lost\n", attempt);
            return 0;
        }
    }
    return 1;
}
