// Shared by the programs that test exact replay.
//
// A line of output that starts with "~" may differ from run to run. Every other line must be the
// same in a guest as on the host.
#pragma once

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define PAGE 4096
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : (printf("failed: %s\n", #condition), exit(1)))

// Long enough for the recorder to move the program into KVM.
#define HOT_ROUNDS 1500000

static inline void hot_loop(void) {
    unsigned rounds = HOT_ROUNDS;
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds) : : "cc");
}

static inline uint8_t *map(size_t size, int rights, int sharing) {
    void *memory = mmap(NULL, size, rights, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_NODEFER};
    CHECK(sigaction(signal, &action, NULL) == 0);
}
