// So many unmasked SIMD exceptions that a slice's checks fall due at some. Each sets a flag in mxcsr.
#include "exact.h"

enum { FAULTS = 12000, DIVIDE_UNMASKED = 0x1d80, DIVSD_LENGTH = 4 };
static int taken;

static void skip(int signal, siginfo_t *info, void *context) {
    taken += signal == SIGFPE && info->si_code == FPE_FLTDIV;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += DIVSD_LENGTH;
}

int main(void) {
    handle(SIGFPE, skip);
    const unsigned control = DIVIDE_UNMASKED;
    for (int i = 0; i < FAULTS; i++)
        __asm__ volatile("ldmxcsr %0; cvtsi2sd %1, %%xmm0; pxor %%xmm1, %%xmm1; divsd %%xmm1, %%xmm0"
                         :
                         : "m"(control), "r"(i + 1)
                         : "xmm0", "xmm1", "memory");
    printf("%d\n", taken);
}
