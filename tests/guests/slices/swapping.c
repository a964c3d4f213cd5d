// Pages go out to the swap disk, their frames are used by another process, and they come back.
#include "slices.h"

#define PAGES 128
#define SIZE (PAGES * PAGE)

static int resident(uint8_t *memory) {
    unsigned char pages[PAGES];
    CHECK(mincore(memory, SIZE, pages) == 0);
    int count = 0;
    for (int i = 0; i < PAGES; i++)
        count += pages[i] & 1;
    return count;
}

int main(void) {
    uint8_t *memory = map(SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    fill(memory, SIZE, 1);
    CHECK(madvise(memory, SIZE, MADV_PAGEOUT) == 0);
    // Pages stay in the swap cache after they are written, until more are reclaimed.
    for (int tries = 0; resident(memory) > PAGES / 2; tries++) {
        CHECK(tries < 100);
        usleep(10000);
        int reclaim = open("/sys/fs/cgroup/memory.reclaim", O_WRONLY);
        CHECK(reclaim >= 0);
        (void)!write(reclaim, "1M", 2);
        close(reclaim);
    }
    pid_t other = fork_outsider();
    if (other == 0) {
        memset(map(4 * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE), 'x', 4 * SIZE);
        _exit(0);
    }
    reap(other);
    show("swapped in", memory, SIZE);
}
