// Each program here has one fault, of the kind that its folder names, and is its own corrected twin
// when it is given an argument. `// fault` marks the line to report, and `// related` the allocation,
// the release or the other access.
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile bool fixed;
static volatile long sink;

// Hides where a pointer came from, so that the compiler neither sees a fault nor removes it.
#define HIDE(pointer)                                                                              \
    ({                                                                                             \
        __typeof__(pointer) hidden = (pointer);                                                    \
        __asm__ volatile("" : "+r"(hidden) : : "memory");                                          \
        hidden;                                                                                    \
    })

// A branch that no compiler turns into arithmetic.
#define BRANCH(condition)                                                                          \
    do {                                                                                           \
        if (condition)                                                                             \
            sink = getppid();                                                                      \
    } while (0)

static inline pthread_t start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument))
        abort();
    return thread;
}

// Runs two threads, and waits for both.
static inline void both(void *(*first)(void *), void *(*second)(void *)) {
    pthread_t one = start(first, NULL), other = start(second, NULL);
    pthread_join(one, NULL);
    pthread_join(other, NULL);
}

__attribute__((noinline)) static void run(void);

int main(int argc, __attribute__((unused)) char **argv) {
    fixed = argc > 1;
    run();
    return 0;
}
