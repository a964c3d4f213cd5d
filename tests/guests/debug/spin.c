// Computes for as many million rounds as it is told, with a system call after each 10,000.
#include <stdlib.h>
#include <unistd.h>

unsigned long table[1 << 17];
// Alone in their pages, but for a neighbour that is written in each round.
unsigned long cold[512] __attribute__((aligned(4096)));
struct {
    volatile unsigned long written, beside;
} hot __attribute__((aligned(4096)));

__attribute__((noinline)) void never(void) {
    cold[0]++;
    hot.beside++;
}

__attribute__((noinline)) unsigned long mix(unsigned long state) {
    for (int round = 0; round < 8; round++) {
        state = state * 6364136223846793005UL + 1442695040888963407UL;
        table[state >> 47] += state;
    }
    return state;
}

int main(int argc, char **argv) {
    unsigned long state = 1, rounds = argc > 1 ? strtoul(argv[1], NULL, 10) * 1000000 : 0;
    for (unsigned long round = 0; round < rounds; round++) {
        hot.written = state = mix(state);
        if (state == 0)
            never();
        if (round % 10000 == 0)
            getppid();
    }
    return 0;
}
