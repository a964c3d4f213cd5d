// The clock through the vDSO, whose data the kernel changes under the process, and entropy.
#include "exact.h"
#include <sys/random.h>
#include <time.h>

static uint64_t now(clockid_t clock) {
    struct timespec time;
    CHECK(clock_gettime(clock, &time) == 0);
    return time.tv_sec * 1000000000ul + time.tv_nsec;
}

int main(void) {
    uint64_t start = now(CLOCK_MONOTONIC), last = start, reads = 0;
    uint64_t tick = now(CLOCK_MONOTONIC_COARSE);
    while (last - start < 10000000 || now(CLOCK_MONOTONIC_COARSE) == tick) {
        uint64_t next = now(CLOCK_MONOTONIC);
        CHECK(next >= last);
        last = next;
        reads++;
    }
    usleep(5000);
    CHECK(now(CLOCK_MONOTONIC) - last >= 5000000);
    uint64_t entropy;
    CHECK(getrandom(&entropy, sizeof entropy, 0) == sizeof entropy);
    printf("~ %lu reads from %lu, at %lu, %016lx\n", reads, start, now(CLOCK_REALTIME), entropy);
    puts("time only went forward");
}
