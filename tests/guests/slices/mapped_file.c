// Another process rewrites a file under a shared and a private mapping, and then replaces its pages.
#include "slices.h"

#define SIZE (4 * PAGE)

static void rewrite(int file, unsigned seed, int shrink) {
    pid_t writer = fork_outsider();
    if (writer == 0) {
        static uint8_t bytes[SIZE];
        fill(bytes, SIZE, seed);
        _exit((shrink && ftruncate(file, 0)) || pwrite(file, bytes, SIZE, 0) != SIZE);
    }
    reap(writer);
}

int main(void) {
    int file = open("/tmp/mapped", O_RDWR | O_CREAT, 0600);
    rewrite(file, 0, 0);
    uint8_t *shared = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, file, 0);
    uint8_t *private = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    CHECK(shared != MAP_FAILED && private != MAP_FAILED);
    private[PAGE] = 1;
    for (unsigned round = 1; round <= 3; round++) {
        show("shared", shared, SIZE);
        show("private", private, SIZE);
        rewrite(file, round, round == 2);
    }
}
