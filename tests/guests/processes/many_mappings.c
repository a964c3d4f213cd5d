// Makes 2,000 mappings, and then changes one at a time in many ways.
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, MAPPINGS = 2000, ROUNDS = 20 };
#define CHECK(condition) ((condition) ? (void)0 : abort())

static char *map(size_t pages) {
    char *area = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(area != MAP_FAILED);
    return area;
}

__attribute__((noinline)) static void grow_the_stack(size_t pages) {
    volatile char deep[pages * PAGE];
    deep[0] = 1;
    deep[1] = deep[0];
}

int main(void) {
    // As after posix_spawn, another process has had this address space.
    if (vfork() == 0)
        _exit(0);
    wait(NULL);

    char *guarded = map(MAPPINGS);
    for (int page = 0; page < MAPPINGS; page += 2)
        CHECK(mprotect(guarded + page * PAGE, PAGE, PROT_NONE) == 0);

    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    for (int round = 0; round < ROUNDS; round++) {
        char *area = map(8);
        CHECK(madvise(area + PAGE, PAGE, MADV_DONTDUMP) == 0);
        CHECK(mlock(area + 3 * PAGE, PAGE) == 0 && munlock(area + 3 * PAGE, PAGE) == 0);
        CHECK(mremap(area + 5 * PAGE, PAGE, 2 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
        CHECK(shmdt(shmat(segment, NULL, 0)) == 0);
        CHECK(sbrk(PAGE) != (void *)-1);
        grow_the_stack(64 + round);
    }
    return shmctl(segment, IPC_RMID, NULL);
}
