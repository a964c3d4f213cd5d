// Reads the clock in a loop, which KVM cannot do without an exit.
#include <stdio.h>
#include <time.h>

int main(void) {
    puts("start");
    fflush(stdout);
    unsigned reads = 0;
    for (struct timespec time; reads < 20000000 && clock_gettime(CLOCK_MONOTONIC, &time) == 0;)
        reads++;
    printf("%u\n", reads);
}
