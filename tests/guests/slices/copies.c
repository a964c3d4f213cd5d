// Copy-on-write after fork, by each side's stores and by the kernel's.
#include "slices.h"

#define SIZE (64 * PAGE)

int main(void) {
    uint8_t *memory = map(SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    fill(memory, SIZE, 1);
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(read(ends[0], memory + 5 * PAGE, 5) == 5);
        for (size_t i = 0; i < SIZE; i += 2 * PAGE)
            memory[i] ^= 1;
        show("child", memory, SIZE);
        _exit(0);
    }
    for (size_t i = 0; i < SIZE; i += 3 * PAGE)
        memory[i] ^= 2;
    CHECK(write(ends[1], "hello", 5) == 5);
    reap(child);
    show("parent", memory, SIZE);
}
