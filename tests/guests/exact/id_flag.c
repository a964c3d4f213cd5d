// The flag that tests for cpuid keeps its value through a hot loop, whichever way it is left.
#include "exact.h"

#define ID (1 << 21)

// popf keeps its page out of KVM, so it has one to itself.
void flip(void);
__asm__(".text; .balign 4096\n"
        "flip: pushf; xorl $1 << 21, (%rsp); popf; ret\n"
        ".balign 4096");

int main(void) {
    uint64_t expected = __builtin_ia32_readeflags_u64() & ID;
    for (int round = 0; round < 4; round++) {
        flip();
        expected ^= ID;
        for (int call = 0; call < 3; call++) {
            hot_loop();
            CHECK((__builtin_ia32_readeflags_u64() & ID) == expected);
            getppid();
        }
    }
    puts("ok");
}
