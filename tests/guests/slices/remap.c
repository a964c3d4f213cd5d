// mremap moves pages over others, and madvise and mmap replace them with zeros.
#include "slices.h"

#define SIZE (64 * PAGE)

int main(void) {
    int rights = PROT_READ | PROT_WRITE;
    uint8_t *one = map(SIZE, rights, MAP_PRIVATE), *other = map(2 * SIZE, rights, MAP_PRIVATE);
    fill(one, SIZE, 1);
    fill(other, 2 * SIZE, 2);
    CHECK(mremap(one, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, other) == other);
    show("moved and grown", other, 2 * SIZE);
    CHECK(madvise(other + PAGE, 3 * PAGE, MADV_DONTNEED) == 0);
    show("dropped", other, SIZE);
    fill(other + 2 * PAGE, 100, 3);
    CHECK(mmap(other, PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == other);
    show("replaced", other, SIZE);
}
