// Two threads compute for long in memory of their own, and now and then look at the other's.
#include "vcpus.h"

enum { PAGES = 64, WORDS = PAGES * PAGE / 8, ROUNDS = 12 };
static uint64_t *memory[2];
static volatile uint64_t glimpses;

static void *compute(void *number) {
    uint64_t *own = memory[(long)number], value = 1;
    const volatile uint64_t *other = memory[1 - (long)number];
    move_to((long)number);
    for (int round = 0; round < ROUNDS; round++) {
        for (long step = 0; step < 4 * HOT_ROUNDS; step++) {
            value = value * 6364136223846793005 + 1442695040888963407;
            own[(value >> 40) % WORDS] += value;
        }
        if (round % 4 == 3) glimpses += other[round * PAGE / 8];
    }
    for (long word = 0; word < WORDS; word++) value ^= own[word];
    return (void *)value;
}

int main(void) {
    for (size_t i = 0; i < COUNT(memory); i++)
        memory[i] = (uint64_t *)map(PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    pthread_t threads[] = {start(compute, 0), start(compute, 1)};
    for (size_t i = 0; i < COUNT(threads); i++) printf("%lx\n", join(threads[i]));
}
