// Shared by the programs whose memory is changed by another hand.
//
// Each prints what it finds there, so a slice that misses the change prints something else.
#pragma once

#include "../exact/exact.h"
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static inline void fill(uint8_t *bytes, size_t size, unsigned seed) {
    for (size_t i = 0; i < size; i++)
        bytes[i] = (seed = seed * 1103515245 + 12345) >> 16;
}

static inline void show(const char *what, const volatile uint8_t *bytes, size_t size) {
    uint32_t hash = 0;
    for (size_t i = 0; i < size; i++)
        hash = hash * 31 + bytes[i];
    printf("%s: %08x\n", what, hash);
    fflush(stdout);
}

// Forks a child under another name, which leaves it outside a slice of its parent.
static inline pid_t fork_outsider(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        prctl(PR_SET_NAME, "outsider");
    return child;
}

static inline void reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}
