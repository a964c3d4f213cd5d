// Changes its mappings at random, and now and then copies /proc/self/maps to standard output,
// followed by a call of getppid() as a mark and by an empty line.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, PAGES = 1024 };

static void show(void) {
    static char text[1 << 16];
    int maps = open("/proc/self/maps", O_RDONLY);
    for (ssize_t length; (length = read(maps, text, sizeof text)) > 0;) {
        if (write(1, text, length) != length) {
            exit(1);
        }
    }
    close(maps);
    getppid();
    if (write(1, "\n", 1) != 1) {
        exit(1);
    }
}

__attribute__((noinline)) static void grow_the_stack(void) {
    volatile char deep[1 << 20];
    deep[0] = 1;
    deep[1] = deep[0];
}

int main(void) {
    show();
    int file = open("/proc/self/exe", O_RDONLY);
    char *area = mmap(NULL, 2 * PAGES * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 1; round <= 600; round++) {
        char *at = area + rand() % PAGES * PAGE;
        size_t length = (1 + rand() % 4) * PAGE;
        int rights = rand() % 8;
        switch (rand() % 10) {
        case 0:
            mmap(at, length, rights, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            break;
        case 1:
            mmap(at, length, PROT_READ, MAP_FIXED | MAP_SHARED, file, rand() % 3 * PAGE);
            break;
        case 2:
            mprotect(at, length, rights);
            break;
        case 3:
            munmap(at, length);
            break;
        case 4:
            mremap(at, PAGE, length, MREMAP_MAYMOVE);
            break;
        case 5:
            mmap(NULL, length, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            break;
        case 6:
            madvise(at, length, rand() % 2 ? MADV_DONTDUMP : MADV_DODUMP);
            break;
        case 7:
            mlock(at, length);
            break;
        case 8:
            mremap(at, PAGE, length, MREMAP_MAYMOVE | MREMAP_FIXED, area + rand() % PAGES * PAGE);
            break;
        default:
            sbrk(rand() % 3 ? 3 * PAGE : -PAGE);
        }
        if (round == 300) {
            grow_the_stack();
        }
        if (round % 100 == 0) {
            show();
        }
    }
    return 0;
}
