// Signals land in an inner loop that repeats the same registers; the outer counter is on the heap.
#include "timer.h"

#define INNER_ROUNDS 1000

static volatile uint64_t *outer;

static uint64_t progress(const mcontext_t *machine) {
    return *outer * INNER_ROUNDS - machine->gregs[REG_RCX];
}

int main(void) {
    outer = (uint64_t *)calloc(1 << 20, sizeof *outer) + 54321;
    start_sampling();
    __asm__ volatile("1: addq $1, %0; mov %2, %%ecx\n"
                     "2: dec %%ecx; jnz 2b\n"
                     "cmpb $0, %1; je 1b"
                     : "+m"(*outer)
                     : "m"(done), "i"(INNER_ROUNDS)
                     : "rcx", "cc");
    print_samples();
}
