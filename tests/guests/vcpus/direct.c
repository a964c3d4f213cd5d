// A disk writes straight into a buffer that another thread is summing all the while.
#include "vcpus.h"
#include <fcntl.h>

enum { READS = 20, SIZE = 64 * PAGE };
static volatile uint64_t *buffers;
static _Alignas(PAGE) atomic_int is_over;

static void *sum(void *number) {
    move_to((long)number);
    uint64_t total = 0;
    while (!is_over)
        for (size_t i = 0; i < READS * SIZE / 8; i += 64) total = total * 3 + buffers[i];
    return (void *)total;
}

int main(int argc, char **argv) {
    int disk = open(argv[argc - 1], O_RDONLY | O_DIRECT);
    uint8_t *memory = map(READS * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_POPULATE);
    buffers = (uint64_t *)memory;
    pthread_t reader = start(sum, 1);
    move_to(0);
    for (int i = 0; i < READS; i++) {
        usleep(20000);
        CHECK(read(disk, memory + i * SIZE, SIZE) == SIZE);
    }
    is_over = 1;
    printf("%lx\n", join(reader));
}
