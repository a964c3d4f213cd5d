// A thread visits each CPU with a secret in its registers, and asks each who it is.
#include "vcpus.h"
#include <cpuid.h>

static void *keep_busy(void *is_over) {
    while (!*(atomic_int *)is_over) {}
    return NULL;
}

int main(void) {
    static atomic_int is_over;
    uint64_t secret[2];
    CHECK(read(0, secret, sizeof secret) == sizeof secret);
    register uint64_t low __asm__("r12") = *secret;
    register uint64_t high __asm__("r13") = *(secret + 1);
    pthread_t busy = start(keep_busy, (long)&is_over);
    for (long cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
        move_to(cpu);
        for (int i = 0; i < 8; i++) {
            hot_loop();
            __asm__ volatile("pause" : "+r"(low), "+r"(high));
        }
        unsigned a, b, c, id;
        __cpuid_count(0xb, 0, a, b, c, id);
        printf("on %d, APIC %u\n", sched_getcpu(), id);
    }
    is_over = 1;
    join(busy);
    fflush(stdout);
    uint64_t copy[3] = {low, high, '\n'};
    CHECK(write(1, copy, sizeof secret + 1) > 0);
}
