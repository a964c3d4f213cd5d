// The kernel reads into a buffer that another thread is summing all the while.
#include "vcpus.h"
#include <fcntl.h>

enum { READS = 20 };
static volatile uint64_t buffer[8 * PAGE];
static atomic_int is_over;

static void *sum(void *number) {
    move_to((long)number);
    uint64_t total = 0;
    while (!is_over)
        for (size_t i = 0; i < COUNT(buffer); i += 8) total = total * 3 + buffer[i];
    return (void *)total;
}

int main(void) {
    int random = open("/dev/urandom", O_RDONLY);
    pthread_t reader = start(sum, 1);
    move_to(0);
    for (int i = 0; i < READS; i++) CHECK(read(random, (void *)buffer, sizeof buffer) > 0);
    is_over = 1;
    printf("~ %lx\n", join(reader));
}
