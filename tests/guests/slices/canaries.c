// Writes texts that nothing reads, between counters that are in constant use.
#include "slices.h"

#include <signal.h>

#define ROUNDS 96

static volatile struct {
    uint64_t counter;
    char text[24];
} slots[ROUNDS];

static void on_signal(int number) { slots[0].counter += number; }

int main(void) {
    signal(SIGUSR1, on_signal);
    for (int round = 0; round < ROUNDS; round++) {
        // "bdfhjlnprtvxzbdfhjlnprtv", byte by byte, so that no file or register ever holds it.
        for (volatile int i = 0; i < 24; i++)
            slots[round].text[i] = 'b' + 2 * (i % 13);
        for (int i = 0; i < 200; i++)
            slots[i % ROUNDS].counter += i;
        if (round % 8 == 0)
            raise(SIGUSR1);
        if (round % 32 == 0)
            usleep(500);
    }
}
