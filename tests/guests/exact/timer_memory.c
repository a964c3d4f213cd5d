// Signals land in a loop whose registers are the same in every round.
#include "timer.h"

static volatile uint64_t counter;

static uint64_t progress(const mcontext_t *machine) {
    (void)machine;
    return counter;
}

int main(void) {
    start_sampling();
    __asm__ volatile("1: addq $1, %0; cmpb $0, %1; je 1b" : "+m"(counter) : "m"(done) : "cc");
    print_samples();
}
