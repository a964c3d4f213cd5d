// Signals land in the middle of a long string instruction.
#include "timer.h"

#define SIZE (2 << 20)

extern const char long_copy[];

static uint64_t progress(const mcontext_t *machine) {
    uint64_t left = machine->gregs[REG_RCX];
    return machine->gregs[REG_RIP] == (greg_t)long_copy && left < SIZE ? left : 0;
}

int main(void) {
    uint8_t *buffer = map(2 * SIZE + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    for (unsigned i = 0; i < SIZE; i += 61)
        buffer[i] = i;
    start_sampling();
    // The two ends cross their pages at different moments.
    __asm__ volatile("1: mov %0, %%rsi; lea %c1+123(%0), %%rdi; mov %1, %%ecx\n"
                     "long_copy: rep movsb\n"
                     "cmpb $0, %2; je 1b"
                     :
                     : "r"(buffer), "i"(SIZE), "m"(done)
                     : "rsi", "rdi", "rcx", "cc", "memory");
    CHECK(memcmp(buffer, buffer + SIZE + 123, SIZE) == 0);
    print_samples();
}
