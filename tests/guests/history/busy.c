// Sorts and hashes for as many rounds as its argument says, at about a million instructions each.
// Halfway through it calls `rare`, which writes `once`.
// cc: -O2
#include <stdlib.h>

enum { KEYS = 1024, BUCKETS = 16384 };

struct {
    volatile long rounds, once;
} progress;
static unsigned keys[KEYS], buckets[BUCKETS];

__attribute__((noinline)) void rare(long round) { progress.once = round; }

static int compare(const void *left, const void *right) {
    unsigned a = *(const unsigned *)left, b = *(const unsigned *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    long rounds = argc > 1 ? atol(argv[1]) : 0;
    unsigned state = 1;
    for (long round = 0; round < rounds; round++) {
        for (int i = 0; i < 60 * KEYS; i++) {
            state = state * 1664525 + 1013904223;
            keys[i % KEYS] = state + buckets[state >> 18];
        }
        qsort(keys, KEYS, sizeof *keys, compare);
        for (int i = 0; i < KEYS; i++) {
            buckets[keys[i] % BUCKETS] += i;
        }
        if (round == rounds / 2) {
            rare(round);
        }
        progress.rounds++;
    }
    return 0;
}
