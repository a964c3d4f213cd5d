// Keeps changing the rights of one page, and so never the number or the size of its mappings.
#include <stddef.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, CALLS = 1000 };

int main(void) {
    void *page = mmap(NULL, PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    while (clock() < CLOCKS_PER_SEC / 2) {
        for (int call = 0; call < CALLS; call++) {
            if (mprotect(page, PAGE, call % 2 ? PROT_NONE : PROT_READ) != 0) {
                return 1;
            }
        }
    }
    return 0;
}
