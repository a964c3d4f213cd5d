// Keeps changing the rights of its mappings, and so never their number or size. Each call changes
// so many that most checkpoints fall in the middle of one.
#include <stddef.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, MAPPINGS = 2000, SHARED = MAP_SHARED | MAP_ANONYMOUS, CALLS = 20 };

int main(void) {
    char *pages = mmap(NULL, MAPPINGS * PAGE, PROT_NONE, SHARED, -1, 0);
    for (int i = 0; i < MAPPINGS; i++) {
        mmap(pages + i * PAGE, PAGE, PROT_NONE, SHARED | MAP_FIXED, -1, 0);
    }
    while (clock() < CLOCKS_PER_SEC / 2) {
        for (int call = 0; call < CALLS; call++) {
            if (mprotect(pages, MAPPINGS * PAGE, call % 2 ? PROT_NONE : PROT_READ) != 0) {
                return 1;
            }
        }
    }
    return 0;
}
