// Writes all over 1 GiB, so that every fingerprint has many pages to hash.
#include <stdint.h>
#include <stdio.h>

#define WORDS (1 << 27)

static uint64_t memory[WORDS];

int main(void) {
    puts("start");
    fflush(stdout);
    uint64_t state = 1, sum = 0;
    for (unsigned i = 0; i < 100000000; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        sum += memory[(state >> 32) % WORDS] += i;
    }
    printf("%lx\n", sum);
}
