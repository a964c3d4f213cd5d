// Signals land in a loop whose progress is only in a vector register.
#include "timer.h"

static uint64_t progress(const mcontext_t *machine) {
    uint64_t lanes[2];
    memcpy(lanes, &machine->fpregs->_xmm[7], sizeof lanes);
    return lanes[1];
}

int main(void) {
    start_sampling();
    __asm__ volatile("pxor %%xmm7, %%xmm7; pcmpeqd %%xmm6, %%xmm6\n"
                     "1: psubq %%xmm6, %%xmm7; cmpb $0, %0; je 1b"
                     :
                     : "m"(done)
                     : "xmm6", "xmm7", "cc");
    print_samples();
}
